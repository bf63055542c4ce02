"""What keeps a region in integers between its convolutions, and what starts and ends it."""

import abc
import dataclasses

import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.epilogue import ACTIVATIONS
from support.opset1.integers import Quantized, dequantized, quantized
from support.opset1.pools import GlobalPool, WindowPool
from support.opset1.window import WithWindow


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedMaxPool(Quantized, WithWindow):
    ceil_mode: int = 0

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return WindowPool(reduction="max", **dataclasses.asdict(self)).compute(body, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Quantized):
    CONSTANTS = ("sample",)

    y_scale: float
    y_zero_point: int
    extra_channels: int = 0

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        x, others = inputs["x"], [0] * (len(self.x_layout) - 2)
        if self.extra_channels:
            x = body.pad(x, [0, 0, *others, 0, self.extra_channels, *others])
        return quantized(body, x, self.y_scale, self.y_zero_point)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(Quantized):
    x_scale: float
    x_zero_point: int

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return dequantized(body, inputs["x"], self.x_scale, self.x_zero_point)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BetweenGrids(Quantized):
    x_scale: float
    x_zero_point: int
    y_scale: float
    y_zero_point: int

    @abc.abstractmethod
    def _in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value: ...

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        x = dequantized(body, inputs["x"], self.x_scale, self.x_zero_point)
        return quantized(
            body, self._in_floats(body, inputs | {"x": x}), self.y_scale, self.y_zero_point
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerPool(_BetweenGrids, WindowPool):
    def _in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return WindowPool.compute(self, body, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerGlobalPool(_BetweenGrids, GlobalPool):
    def _in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return GlobalPool.compute(self, body, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerElementwise(_BetweenGrids):
    operation: str = "none"
    residual_layout: str = "NCHW"
    residual_scale: float = 1.0
    residual_zero_point: int = 0
    activation: str = "identity"
    alpha: float = 0.0
    beta: float = 0.0

    def input_names(self) -> tuple[str, ...]:
        return ("x",) if self.operation == "none" else ("x", "residual")

    def layout_attributes(self) -> dict[int, str]:
        return {0: "x_layout"} | ({} if self.operation == "none" else {1: "residual_layout"})

    def _in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        y = inputs["x"]
        if self.operation != "none":
            other = dequantized(
                body, inputs["residual"], self.residual_scale, self.residual_zero_point
            )
            y = body.op("Add" if self.operation == "add" else "Mul", y, other)
        return ACTIVATIONS[self.activation](body, y, self.alpha, self.beta)
