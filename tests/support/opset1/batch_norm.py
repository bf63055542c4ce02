import dataclasses

import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.epilogue import WithEpilogue


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNormAct(WithEpilogue):
    """The epilogue alone: the table holds the norm's folded statistics."""

    CONSTANTS = ("table",)

    channels: int

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.finish(body, inputs["x"], inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingBatchNorm(BatchNormAct):
    """The epilogue, of x normalized by the batch's own statistics."""

    epsilon: float

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        axes = [0, *range(2, len(self.x_layout))]
        centred = body.op("Sub", inputs["x"], body.mean(inputs["x"], axes))
        variance = body.mean(body.op("Mul", centred, centred), axes)
        spread = body.op("Sqrt", body.op("Add", variance, self.epsilon))
        return self.finish(body, body.op("Div", centred, spread), inputs)
