import dataclasses

import onnx_ir as ir

from convpack._operators.body import Body
from convpack._operators.epilogue import WithEpilogue


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNormAct(WithEpilogue):
    """The epilogue alone: the table holds the norm's folded statistics."""

    CONSTANTS = ("table",)

    channels: int

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.finish(body, inputs["x"], inputs)
