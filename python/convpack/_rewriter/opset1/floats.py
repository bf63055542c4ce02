"""The operators on floats. Each layer computes in fp32, and rounds once to the operator's type."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convpack._rewriter.opset1.elementwise import activated, affine
from convpack._rewriter.opset1.node import Array
from convpack._rewriter.opset1.packing import Layer
from convpack._rewriter.opset1.shifts import channel_groups, shifted
from convpack._rewriter.opset1.writer import FLOAT, Writer

TYPES = (FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _table(w: Writer, channels: int, prefix: str = "") -> Array:
    rows = 2 if prefix else 2 + 2 * w.old.get("post_affine", 0)
    return w.old.constant(f"{prefix}table", FLOAT, rows, channels)


def _finished(w: Writer, y: ir.Value, table: Array, prefix: str = "") -> ir.Value:
    """The epilogue after the table's first two rows. A layer with a prefix has no residual."""
    residual = "none" if prefix else w.old.get("residual", "none")
    if residual == "before":
        y = w.op("Add", y, w.widened(w.image("residual")))
    y = activated(w, y, prefix)
    if len(table) > 2:
        y = affine(w, y, *table[2:])
    if residual == "after":
        y = w.op("Add", y, w.widened(w.image("residual")))
    return w.rounded(y)


def _convolved(w: Writer, x: ir.Value, layer: Layer, prefix: str = "") -> ir.Value:
    packed = w.old.constant(f"{prefix}weights", w.dtype, *layer.packed_shape())
    operands = w.widened(x), w.widened(w.constant(layer.unpack(packed)))
    table = _table(w, layer.filters, prefix)
    if (table[0] == 1).all():
        y = w.core(layer.op_type, *operands, table[1], group=layer.group, **layer.window)
    else:
        y = w.core(layer.op_type, *operands, group=layer.group, **layer.window)
        y = affine(w, y, *table[:2])
    return _finished(w, y, table, prefix)


def _pointwise(w: Writer, x: ir.Value, channels: int) -> ir.Value:
    return _convolved(w, x, Layer(channels, w.old.number("filters")))


def _depthwise(w: Writer, x: ir.Value, channels: int, prefix: str = "") -> ir.Value:
    return _convolved(w, x, Layer(channels, channels, channels, w.old.window()), prefix)


def _expanded(w: Writer, filters: int) -> ir.Value:
    return _convolved(w, w.image(), Layer(w.old.number("channels"), filters), "expansion_")


def shift_layer(w: Writer) -> Layer:
    channels = sum(map(len, channel_groups(w.old).values()))
    window = {"kernel_shape": [1, 1], "strides": w.old.numbers("strides", 2)}
    return Layer(channels, w.old.number("filters"), window=window)


def pooled(w: Writer, x: ir.Value) -> ir.Value:
    """Over the operator's window, or the whole image if it has none."""
    old = w.old
    kind = "MaxPool" if old.get("reduction", "max") == "max" else "AveragePool"
    if old.get("kernel_shape", None) is None:
        y = w.core(f"Global{kind}", x)
        return w.op("Flatten", y) if old["y_layout"] == "NC" else y
    attributes = old.window() | ({"ceil_mode": 1} if old["ceil_mode"] else {})
    if kind == "AveragePool":
        attributes["count_include_pad"] = old["count_include_pad"]
    return w.core(kind, x, **attributes)


def _fully_connected(w: Writer) -> ir.Value:
    layer = Layer(w.old.number("channels"), w.old.number("filters"))
    weights = w.old.constant("weights", w.dtype, *layer.packed_shape())[:, : layer.channels]
    operands, table = (
        (w.widened(w.image()), w.widened(w.constant(weights))),
        _table(w, len(weights)),
    )
    if (table[0] == 1).all():
        return _finished(w, w.core("Gemm", *operands, table[1], transB=1), table)
    sums = w.core("Gemm", *operands, np.zeros_like(table[1]), transB=1)
    return _finished(w, affine(w, sums, *table[:2]), table)


def _batch_norm(w: Writer) -> ir.Value:
    table = _table(w, w.old.number("channels"))
    statistics = np.zeros_like(table[0]), np.ones_like(table[0])
    x, scale, bias = w.widened(w.image()), *table[:2]
    if w.old.node.op_type == "BatchNormAct":
        y = w.core("BatchNormalization", x, scale, bias, *statistics, epsilon=0.0)
        return _finished(w, y, table)
    w.require_opset(14)
    y = w.core(
        "BatchNormalization", x, scale, bias, *statistics, epsilon=w.old["epsilon"], training_mode=1
    )
    # Training mode must have the outputs for the running statistics.
    w.nodes[-1].resize_outputs(3)
    for output in w.nodes[-1].outputs[1:]:
        output.name = w.value("running").name
    return _finished(w, y, table)


def _magnify(w: Writer) -> ir.Value:
    x, scales = w.widened(w.image()), np.array([1, 1, *w.old.numbers("factors", 2)], np.float32)
    mode = "nearest" if w.old["sampling"] == "nearest" else "linear"
    coordinates = "asymmetric" if mode == "nearest" else w.old["sampling"]
    if coordinates != "asymmetric":
        w.require_opset(11)
    if w.opset < 11:
        return w.rounded(w.core("Upsample" if w.opset < 10 else "Resize", x, scales, mode=mode))
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return w.rounded(w.core("Resize", x, scales[:0], scales, mode=mode, **attributes))


def _joined(w: Writer) -> tuple[ir.Value, int]:
    """The parts, and the number of their channels."""
    channels = w.old.numbers("parts", max(1, len(w.old["parts"])))
    parts = [w.image(), *(w.image(f"x{index}") for index in range(1, len(channels)))]
    if w.old.node.op_type == "ConcatConv":
        parts[-1] = w.subsampled(parts[-1], w.old.numbers("last_strides", 2))
    return w.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0], sum(channels)


def _norm_conv(w: Writer) -> ir.Value:
    x, channels = _joined(w)
    x = affine(w, w.widened(x), *w.old.constant("norm_table", FLOAT, 2, channels))
    return _pointwise(w, w.rounded(w.op("Relu", x)), channels)


def _gated_conv(w: Writer) -> ir.Value:
    x = w.op("Mul", w.widened(w.image()), w.widened(w.image("gate")))
    return _pointwise(w, w.rounded(x), w.old.number("channels"))


def _squeeze_excite(w: Writer) -> ir.Value:
    channels, hidden = map(w.old.number, ("channels", "hidden"))
    means = w.rounded(w.op("GlobalAveragePool", w.widened(w.image())))
    squeezed = _convolved(w, means, Layer(channels, hidden), "squeeze_")
    return _convolved(w, squeezed, Layer(hidden, channels))


def _expanded_depthwise(w: Writer) -> ir.Value:
    filters = w.old.number("filters")
    return _depthwise(w, _expanded(w, filters), filters)


def _separable(w: Writer, x: ir.Value, channels: int) -> ir.Value:
    return _pointwise(w, _depthwise(w, x, channels, "depthwise_"), channels)


def _inverted_residual(w: Writer) -> ir.Value:
    hidden = w.old.number("hidden")
    return _separable(w, _expanded(w, hidden), hidden)


def _conv_max_pool(w: Writer) -> ir.Value:
    old = w.old
    layer = Layer(old.number("channels"), old.number("filters"), window=old.window())
    y = _convolved(w, w.image(), layer)
    shape, strides = old.numbers("pool_shape", 2), old.numbers("pool_strides", 2)
    pads = old.numbers("pool_pads", 4, least=0)
    return w.rounded(w.op("MaxPool", w.widened(y), kernel_shape=shape, strides=strides, pads=pads))


READERS: dict[str, Callable[[Writer], ir.Value]] = {
    **dict.fromkeys(
        ("ConvBiasAct", "VolumeConv", "ConvTransposeBiasAct"),
        lambda w: _convolved(w, w.image(), Layer.of(w.old)),
    ),
    **dict.fromkeys(
        ("WindowPool", "GlobalPool"), lambda w: w.rounded(pooled(w, w.widened(w.image())))
    ),
    **dict.fromkeys(("BatchNormAct", "TrainingBatchNorm"), _batch_norm),
    "Shift": lambda w: w.subsampled(shifted(w, w.image()), w.old["strides"]),
    "ShiftConv": lambda w: _convolved(w, shifted(w, w.image()), shift_layer(w)),
    "Magnify": _magnify,
    "FullyConnected": _fully_connected,
    "ConcatConv": lambda w: _pointwise(w, *_joined(w)),
    "NormConv": _norm_conv,
    "GatedConv": _gated_conv,
    "SqueezeExcite": _squeeze_excite,
    "ExpandedDepthwise": _expanded_depthwise,
    "SeparableConv": lambda w: _separable(w, w.image(), w.old.number("channels")),
    "InvertedResidual": _inverted_residual,
    "ConvMaxPool": _conv_max_pool,
}
