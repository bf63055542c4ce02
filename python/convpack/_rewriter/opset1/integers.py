"""The operators on integers, as layers in fp32 between a DequantizeLinear and a QuantizeLinear."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convpack._rewriter.opset1.elementwise import activated, affine, clipped
from convpack._rewriter.opset1.floats import pooled, shift_layer
from convpack._rewriter.opset1.grids import Grids, can_rescale
from convpack._rewriter.opset1.node import Array
from convpack._rewriter.opset1.packing import Layer
from convpack._rewriter.opset1.shifts import shifted
from convpack._rewriter.opset1.writer import FLOAT, Writer

RANGES = {
    ir.DataType.INT4: (-8, 7),
    ir.DataType.UINT4: (0, 15),
    ir.DataType.INT8: (-128, 127),
    ir.DataType.UINT8: (0, 255),
    ir.DataType.INT16: (-32768, 32767),
    ir.DataType.UINT16: (0, 65535),
}
_OPSET_WITH_AXES, _OPSET_WITH_ALL_WIDTHS = 13, 21


def _grid(w: Writer, scale: float, zero: int) -> tuple[float, Array]:
    w.require_opset(10 if w.dtype.bitwidth == 8 else _OPSET_WITH_ALL_WIDTHS)
    lowest, highest = RANGES[w.dtype]
    w.old.require(lowest <= zero <= highest, f"the zero point {zero} does not fit its type")
    return scale, np.array(zero, w.dtype.numpy())


def _dequantized(w: Writer, name: str = "x", scale: float | None = None) -> ir.Value:
    grid = _grid(w, scale or w.old.scale(f"{name}_scale"), w.old[f"{name}_zero_point"])
    return w.op("DequantizeLinear", w.image(name), *grid)


def _quantized(w: Writer, y: ir.Value, scale: float | None = None) -> ir.Value:
    grid = _grid(w, scale or w.old.scale("y_scale"), w.old["y_zero_point"])
    return w.op("QuantizeLinear", y, *grid)


def _weights_and_bias(w: Writer, layer: Layer) -> tuple[Array, Array, Array]:
    """The packed weights, each filter's zero point, and the bias in units of one product."""
    old, bits, shape = w.old, w.old.get("weight_bits", 8), layer.packed_shape()
    old.require((bits == 16) == (w.dtype.bitwidth == 16), "its weights do not fit its type")
    zeros = np.zeros(layer.filters, np.int8)
    sum_type = ir.DataType.INT64 if bits == 16 else ir.DataType.INT32
    if bits == 4:
        pairs = old.constant("weights", ir.DataType.INT8, 1, (math.prod(shape) + 1) // 2)
        nibbles = np.stack([pairs & 15, pairs >> 4 & 15], axis=-1)
        packed = nibbles.ravel()[: math.prod(shape)].reshape(shape)
        *rows, zeros = old.constant("bias", sum_type, 2, layer.filters)
        old.require(((zeros >= 0) & (zeros < 16)).all(), "a zero point does not fit four bits")
    else:
        weight_type = ir.DataType.INT16 if bits == 16 else ir.DataType.INT8
        packed = old.constant("weights", weight_type, *shape)
        rows = list(old.constant("bias", sum_type, len(layer.split(packed)), layer.filters))
    # Each row lacks its own phase's share of x's zero point, and may have wrapped around.
    sums = [
        phase.sum((1, 2), dtype=np.int64) - phase[0].size * zeros.astype(np.int64)
        for phase in layer.split(packed)
    ]
    biases = (np.array(rows) + old["x_zero_point"] * np.array(sums)).astype(sum_type.numpy())
    old.require((biases == biases[0]).all(), "its phases do not have the same bias")
    return packed, zeros, biases[0]


def _dequantized_weights(w: Writer, weights: Array, zeros: Array, scales: Array) -> ir.Value:
    """`scales` has one number, or one for each index of the filters' axis."""
    if w.old.get("weight_bits", 8) == 4 and w.opset >= _OPSET_WITH_ALL_WIDTHS:
        if (zeros == 8).all():
            weights = (weights - 8).astype(ir.DataType.INT4.numpy())
        else:
            weights, zeros = (a.astype(ir.DataType.UINT4.numpy()) for a in (weights, zeros))
            return w.op("DequantizeLinear", weights, np.resize(scales, len(zeros)), zeros, axis=0)
    elif zeros.any():
        weights = (weights - zeros.reshape(-1, *[1] * (weights.ndim - 1))).astype(np.int8)
    axis = {"axis": int(w.old.node.op_type == "IntegerConvTranspose")} if scales.ndim else {}
    return w.op("DequantizeLinear", weights, scales, np.zeros(scales.shape, weights.dtype), **axis)


def _products(w: Writer, x_scale: float, step: float) -> ir.Value:
    """The table's result, times `step`."""
    x = _dequantized(w, "x", x_scale)
    if w.old.node.op_type == "IntegerShiftConv":
        x, layer = shifted(w, x), shift_layer(w)
    else:
        layer = Layer.of(w.old)
    layer = dataclasses.replace(layer, alignment=8 if w.dtype.bitwidth == 16 else 16)
    packed, zeros, whole = _weights_and_bias(w, layer)
    factors, offsets = w.old.constant("table", FLOAT, 2, layer.filters).astype(np.float64) * step
    bias = (whole * factors + offsets).astype(np.float32)
    scales = (factors / x_scale).astype(np.float32)

    def convolved(scales: Array, *bias: Array) -> ir.Value:
        weights = _dequantized_weights(w, layer.unpack(packed), zeros, scales)
        return w.core(layer.op_type, x, weights, *bias, group=layer.group, **layer.window)

    if (scales == scales[0]).all():
        return convolved(np.array(scales[0]), bias)
    # The groups of a ConvTranspose share one axis of filters, and so their scales.
    groups = scales.reshape(layer.group if layer.op_type == "ConvTranspose" else 1, -1)
    if w.opset >= _OPSET_WITH_AXES and (groups == groups[0]).all():
        return convolved(groups[0], bias)
    return affine(w, convolved(np.ones((), np.float32)), scales, bias)


def _rounded(w: Writer, y: ir.Value, scale: float) -> ir.Value:
    """The rounding that a convolution's own result had, before the model went on."""
    (lowest, highest), low, high = RANGES[w.dtype], w.old["inner_min"], w.old["inner_max"]
    if high - low == highest - lowest:
        grid = _grid(w, scale, lowest - low)
        return w.op("DequantizeLinear", w.op("QuantizeLinear", y, *grid), *grid)
    w.require_opset(11)
    return w.op("Mul", clipped(w, w.op("Round", w.op("Div", y, scale)), low, high), scale)


def _convolution(w: Writer, grids: Grids) -> ir.Value:
    old = w.old
    y_scale = _in_fp32(grids.scale(old.output) if can_rescale(old) else old.scale("y_scale"))
    factor = y_scale / old.scale("y_scale")
    step = _in_fp32(factor * old.scale("inner_scale")) if old["inner_scale"] else factor
    y = _products(w, _in_fp32(grids.scale(old.inputs["x"])), step)
    if old["inner_scale"]:
        y = _rounded(w, y, step)
    if "residual" in old.inputs:
        scale = grids.scale_near(old.inputs["residual"], factor * old.scale("residual_scale"))
        y = w.op("Add", y, _dequantized(w, "residual", scale))
    y = activated(w, y)
    return y if old.node.op_type == "IntegerConvToFloat" else _quantized(w, y, y_scale)


def _in_fp32(number: float) -> float:
    return float(np.float32(number))


def _max_pool(w: Writer, grids: Grids) -> ir.Value:
    x = w.old.inputs["x"]
    grid = _grid(w, grids.scale(x), grids.zero(x))
    return w.op("QuantizeLinear", pooled(w, w.op("DequantizeLinear", w.image(), *grid)), *grid)


def _elementwise(w: Writer, _: Grids) -> ir.Value:
    y = _dequantized(w)
    if "residual" in w.old.inputs:
        y = w.core("Add" if w.old["operation"] == "add" else "Mul", y, _dequantized(w, "residual"))
    return _quantized(w, activated(w, y))


def _quantize(w: Writer, _: Grids) -> ir.Value:
    x, extra = w.image(), w.old.number("extra_channels", least=0)
    return _quantized(w, w.pad(x, w.old.axes + 2, 1, 0, extra) if extra else x)


READERS: dict[str, Callable[[Writer, Grids], ir.Value]] = {
    **dict.fromkeys(("QuantizedConv", "IntegerConv", "IntegerConvToFloat"), _convolution),
    **dict.fromkeys(("IntegerConvTranspose", "IntegerShiftConv"), _convolution),
    **dict.fromkeys(
        ("IntegerPool", "IntegerGlobalPool"), lambda w, _: _quantized(w, pooled(w, _dequantized(w)))
    ),
    "QuantizedMaxPool": _max_pool,
    "IntegerElementwise": _elementwise,
    "Quantize": _quantize,
    "Dequantize": lambda w, _: _dequantized(w),
}
