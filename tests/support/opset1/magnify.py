import dataclasses

import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import Body


@dataclasses.dataclass(frozen=True, kw_only=True)
class Magnify(Operator):
    factors: tuple[int, ...]
    sampling: str

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        x, scales = inputs["x"], body.floats([1, 1, *self.factors])
        mode = "nearest" if self.sampling == "nearest" else "linear"
        # Before opset 11, coordinates were always asymmetric.
        if body.opset < 11:
            return body.op("Upsample" if body.opset < 10 else "Resize", x, scales, mode=mode)
        return body.op(
            "Resize",
            x,
            body.floats([]),
            scales,
            mode=mode,
            coordinate_transformation_mode="asymmetric" if mode == "nearest" else self.sampling,
            nearest_mode="floor",
        )
