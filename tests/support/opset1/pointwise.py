"""1x1 convolutions that prepare their own input, and the one that has no image at all."""

import dataclasses
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.conv import pad_filters
from support.opset1.epilogue import WithEpilogue, apply_affine


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pointwise(WithEpilogue):
    CONSTANTS: ClassVar[tuple[str, ...]] = ("weights", "table")

    filters: int

    def multiply(self, body: Body, x: ir.Value, inputs: dict[str, ir.Value]) -> ir.Value:
        """For channels that need no padding."""
        sums = body.op("Conv", x, body.reshape(inputs["weights"], 0, 0, 1, 1))
        return self.finish(body, sums, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FullyConnected(Pointwise):
    channels: int

    def standard_weights_shape(self) -> tuple[int, ...]:
        return (self.filters, self.channels)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pad_filters(weights)

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        weights = body.op("Transpose", body.slice(inputs["weights"], 1, 0, self.channels))
        return self.finish(body, body.op("MatMul", inputs["x"], weights), inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedConv(Pointwise):
    channels: int

    def side_inputs(self) -> tuple[str, ...]:
        return ("gate",)

    def side_shapes(self, x: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(x[0], 1, 1, self.channels)]

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.multiply(body, body.op("Mul", inputs["x"], inputs["gate"]), inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithParts(Pointwise):
    parts: tuple[int, ...]

    @property
    def channels(self) -> int:
        """Of x."""
        return self.parts[0]

    def side_inputs(self) -> tuple[str, ...]:
        return tuple(f"x{index}" for index in range(1, len(self.parts)))

    def side_shapes(self, x: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(*x[:3], channels) for channels in self.parts[1:]]

    def joined(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return body.op("Concat", *(inputs[name] for name in ("x", *self.side_inputs())), axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConcatConv(WithParts):
    last_strides: tuple[int, ...] = (1, 1)

    def side_shapes(self, x: tuple[int, ...]) -> list[tuple[int, ...]]:
        down, across = self.last_strides
        last = (x[0], (x[1] - 1) * down + 1, x[2] * across, self.parts[-1])
        return [*super().side_shapes(x)[:-1], last]

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        if self.last_strides != (1, 1):
            last = self.side_inputs()[-1]
            inputs = inputs | {last: body.subsampled(inputs[last], self.last_strides)}
        return self.multiply(body, self.joined(body, inputs), inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConv(WithParts):
    CONSTANTS = ("weights", "table", "norm_table")

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        rows = body.reshape(inputs["norm_table"], 0, 0, 1, 1)
        x = apply_affine(body, self.joined(body, inputs), rows, 0)
        return self.multiply(body, body.op("Relu", x), inputs)
