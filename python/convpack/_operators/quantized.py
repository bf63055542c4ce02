"""Operators on int8 or uint8 tensors. Their functions compute in fp32, as a QDQ model does."""

import dataclasses

import onnx_ir as ir

from convpack._graph import Array
from convpack._operators.body import Body
from convpack._operators.chains import fields_of
from convpack._operators.conv import ConvBiasAct, pad_filters
from convpack._operators.epilogue import ACTIVATIONS, apply_affine
from convpack._operators.pools import WindowPool
from convpack._operators.window import WithWindow

RANGES = {ir.DataType.INT8: (-128, 127), ir.DataType.UINT8: (0, 255)}

MOST_DEPTH = 2**16
"""So many products of two bytes fit 32 bits."""

_FILTER_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantized(WithWindow):
    def in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> dict[str, ir.Value]:
        return inputs | super().in_floats(
            body, {name: x for name, x in inputs.items() if name != "bias"}
        )

    def from_floats(self, body: Body, y: ir.Value, dtype: ir.DataType) -> ir.Value:
        return body.op("Cast", _clamped(body, y, *RANGES[dtype]), to=dtype)

    def most_steps_off(self) -> int:
        """How far a result can move when the rounding of floats tips a tie the other way."""
        return 0


def _clamped(body: Body, x: ir.Value, lowest: int, highest: int) -> ir.Value:
    return body.op("Min", body.op("Max", x, lowest), highest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedMaxPool(Quantized):
    ceil_mode: int = 0

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return WindowPool(reduction="max", **dataclasses.asdict(self)).compute(body, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedConv(Quantized):
    CONSTANTS = ("weights", "table", "bias")

    channels: int
    filters: int
    group: int = 1
    x_zero_point: int = 0
    inner_scale: float = 0.0
    inner_min: int = 0
    inner_max: int = 0
    residual: str = "none"
    residual_layout: str = "NCHW"
    residual_scale: float = 1.0
    residual_zero_point: int = 0
    activation: str = "identity"
    alpha: float = 0.0
    beta: float = 0.0
    y_scale: float = 1.0
    y_zero_point: int = 0

    def plain(self) -> ConvBiasAct:
        """The same convolution in floats."""
        return ConvBiasAct(
            x_layout=self.x_layout,
            y_layout=self.y_layout,
            channels=self.channels,
            filters=self.filters,
            group=self.group,
            **fields_of(self, WithWindow),
        )

    def input_names(self) -> tuple[str, ...]:
        return super().input_names() + (() if self.residual == "none" else ("residual",))

    def layout_attributes(self) -> dict[int, str]:
        return {0: "x_layout"} | ({} if self.residual == "none" else {4: "residual_layout"})

    def needs_channels_last(self) -> set[str]:
        return self.plain().needs_channels_last()

    def pack(self, weights: Array) -> Array:
        packed = self.plain().pack(weights)
        return packed if self.plain().is_depthwise else pad_filters(packed, _FILTER_ALIGNMENT)

    def most_steps_off(self) -> int:
        # No activation is steeper than hard-swish, unless its parameters make it so.
        return 1 + int(
            max(1.5, abs(self.alpha) * (self.activation != "clip"))
            * self.inner_scale
            / self.y_scale
        )

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        conv, per_channel = self.plain(), (1, -1, *[1] * len(self.kernel_shape))
        # The bias has the zero point's share taken out. Centring x instead loses fewer digits.
        totals = body.summed(inputs["weights"], 0 if conv.is_depthwise else 1)
        share = body.op(
            "Cast",
            body.op(
                "Mul", body.op("Cast", totals, to=ir.DataType.INT64), body.ints(self.x_zero_point)
            ),
            to=ir.DataType.INT32,
        )
        bias = body.op("Cast", body.op("Add", inputs["bias"], share), to=ir.DataType.FLOAT)
        x = body.op("Sub", inputs["x"], self.x_zero_point)
        sums = body.op(
            "Add", conv.sums(body, x, inputs["weights"]), body.reshape(bias, *per_channel)
        )

        y = apply_affine(body, sums, body.reshape(inputs["table"], 0, *per_channel[1:]), 0)
        if self.inner_scale:
            y = body.scaled(
                _clamped(body, body.op("Round", y), self.inner_min, self.inner_max),
                self.inner_scale,
            )
        if self.residual != "none":
            addend = body.op("Sub", inputs["residual"], self.residual_zero_point)
            y = body.op("Add", y, body.scaled(addend, self.residual_scale))
        y = ACTIVATIONS[self.activation](body, y, self.alpha, self.beta)
        return body.op("Add", body.op("Round", body.op("Div", y, self.y_scale)), self.y_zero_point)
