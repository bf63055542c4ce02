import dataclasses

import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import Body
from support.opset1.window import WithWindow


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowPool(WithWindow):
    reduction: str
    ceil_mode: int = 0
    count_include_pad: int = 0

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        attributes = self.standard_window() | ({"ceil_mode": 1} if self.ceil_mode else {})
        if self.reduction == "max":
            return body.op("MaxPool", inputs["x"], **attributes)
        return body.op(
            "AveragePool", inputs["x"], count_include_pad=self.count_include_pad, **attributes
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlobalPool(Operator):
    reduction: str

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        y = body.op(
            "GlobalMaxPool" if self.reduction == "max" else "GlobalAveragePool", inputs["x"]
        )
        return body.op("Flatten", y) if self.y_layout == "NC" else y
