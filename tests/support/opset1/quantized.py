"""The convolutions on integers."""

import abc
import dataclasses
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.chains import fields_of
from support.opset1.conv import FILTER_ALIGNMENT, ConvBiasAct, pad_filters
from support.opset1.conv_transpose import ConvTransposeBiasAct
from support.opset1.epilogue import ACTIVATIONS, apply_affine
from support.opset1.integers import Quantized, clamped, dequantized, quantized
from support.opset1.shifts import WithShift
from support.opset1.window import WithWindow

MOST_DEPTH = 2**16
"""So many products of two bytes fit 32 bits."""

_BYTE_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requantized(Quantized):
    """With the integer epilogue. Weights here are centred: their zero point is taken out."""

    CONSTANTS = ("weights", "table", "bias")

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

    @property
    def bits(self) -> int:
        """Of a stored weight."""
        return int(getattr(self, "weight_bits", 8))

    @property
    def alignment(self) -> int:
        return FILTER_ALIGNMENT if self.bits == 16 else _BYTE_ALIGNMENT

    def input_names(self) -> tuple[str, ...]:
        return super().input_names() + (() if self.residual == "none" else ("residual",))

    def layout_attributes(self) -> dict[int, str]:
        return {0: "x_layout"} | ({} if self.residual == "none" else {4: "residual_layout"})

    def stored(
        self, weights: np.ndarray, bias: np.ndarray, zeros: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The inputs `weights` and `bias`, from those of a standard node. `zeros` serves 4 bits."""
        packed, sums = self._pack(weights.astype(np.int64))
        rows = bias - self.x_zero_point * sums
        if self.bits == 16:
            return packed.astype(np.int16), rows.astype(np.int64)
        if self.bits == 4:
            nibbles = (packed + (zeros if self._is_depthwise() else zeros[:, None])).ravel()
            pairs = np.pad(nibbles, (0, nibbles.size % 2)).reshape(1, -1, 2)
            packed, rows = pairs @ [1, 16], np.vstack([rows, zeros])
        return packed.astype(np.int8), rows.astype(np.int64).astype(np.int32)

    def _is_depthwise(self) -> bool:
        return False

    @abc.abstractmethod
    def _pack(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the sum of each filter's weights, in a row for each phase."""

    @abc.abstractmethod
    def _sums(self, body: Body, x: ir.Value, packed: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Of the products, and the packed weights whose share the bias's first row lacks."""

    def _weights(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return inputs["weights"]

    def _in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        # The bias has the zero point's share taken out. Centring x instead loses fewer digits.
        x = body.op("Sub", inputs["x"], self.x_zero_point)
        sums, weights = self._sums(body, x, self._weights(body, inputs))
        totals = body.summed(
            body.op("Cast", weights, to=ir.DataType.INT64), 0 if self._is_depthwise() else 1
        )
        share = body.op("Mul", totals, body.ints(self.x_zero_point))
        share = share if self.bits == 16 else body.op("Cast", share, to=ir.DataType.INT32)
        bias = body.op(
            "Cast", body.op("Add", body.slice(inputs["bias"], 0, 0, 1), share), to=ir.DataType.FLOAT
        )
        per_channel = (-1, *[1] * (len(self.y_layout) - 2))
        sums = body.op("Add", sums, body.reshape(bias, 1, *per_channel))

        y = apply_affine(body, sums, body.reshape(inputs["table"], 0, *per_channel), 0)
        if self.inner_scale:
            y = body.scaled(
                clamped(body, body.op("Round", y), self.inner_min, self.inner_max), self.inner_scale
            )
        if self.residual != "none":
            y = body.op(
                "Add",
                y,
                dequantized(
                    body, inputs["residual"], self.residual_scale, self.residual_zero_point
                ),
            )
        return ACTIVATIONS[self.activation](body, y, self.alpha, self.beta)

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return quantized(body, self._in_floats(body, inputs), self.y_scale, self.y_zero_point)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithChannels(WithWindow):
    channels: int
    filters: int
    group: int = 1

    def _plain_fields(self) -> dict[str, Any]:
        return {"x_layout": self.x_layout, "y_layout": self.y_layout} | fields_of(
            self, _WithChannels
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedConv(Requantized, _WithChannels):
    def plain(self) -> ConvBiasAct:
        """The same convolution in floats."""
        return ConvBiasAct(**self._plain_fields())

    def _is_depthwise(self) -> bool:
        return self.plain().is_depthwise

    def _pack(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        packed, sums = self.plain().pack(weights), weights.reshape(1, len(weights), -1).sum(2)
        return packed if self._is_depthwise() else pad_filters(packed, self.alignment), sums

    def _sums(self, body: Body, x: ir.Value, packed: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.plain().sums(body, x, packed), packed


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerConv(QuantizedConv):
    weight_bits: int

    def _weights(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        if self.bits != 4:
            return inputs["weights"]

        def split(x: ir.Value, unit: int) -> tuple[ir.Value, ir.Value]:
            upper = body.op("Floor", body.op("Div", x, unit))
            return body.op("Sub", x, body.scaled(upper, unit)), upper

        length = self.plain().packed_length(math.prod(self.kernel_shape), self.alignment)
        unsigned = split(body.reshape(inputs["weights"], -1, 1), 256)[0]
        nibbles = body.reshape(body.op("Concat", *split(unsigned, 16), axis=1), -1)
        nibbles = body.slice(nibbles, 0, 0, length * self.filters)
        zeros = body.op("Cast", body.slice(inputs["bias"], 0, 1, 2), to=ir.DataType.FLOAT)
        if self._is_depthwise():
            return body.op("Sub", body.reshape(nibbles, length, self.filters), zeros)
        return body.op(
            "Sub", body.reshape(nibbles, self.filters, length), body.op("Transpose", zeros)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerConvToFloat(IntegerConv):
    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self._in_floats(body, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerConvTranspose(Requantized, _WithChannels):
    output_padding: tuple[int, ...]
    weight_bits: int

    def plain(self) -> ConvTransposeBiasAct:
        return ConvTransposeBiasAct(output_padding=self.output_padding, **self._plain_fields())

    def _is_depthwise(self) -> bool:
        return self.plain().is_depthwise

    def _pack(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = np.array([phase.sum(1) for phase in self.plain().split(weights)])
        return self.plain().pack(weights, self.alignment), sums

    def _sums(self, body: Body, x: ir.Value, packed: ir.Value) -> tuple[ir.Value, ir.Value]:
        plain = self.plain()
        first = plain.packed_length(len(plain.phases()[0]), self.alignment)
        return plain.sums(body, x, packed, self.alignment), body.slice(
            packed, 0 if plain.is_depthwise else 1, 0, first
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IntegerShiftConv(Requantized, WithShift):
    filters: int

    def _pack(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = weights.reshape(self.filters, self.channels)
        return pad_filters(rows, self.alignment), rows.sum(1)[None]

    def _sums(self, body: Body, x: ir.Value, packed: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.products(body, x, packed), packed
