"""Convolutions, and matrix products with constant weights.

    [shift] or [Mul by a number] -> [Pad with zeros] -> Conv, Gemm or MatMul -> epilogue

Norms and constants that follow go into `scale` and `bias`, so that the weights stay bit for bit.
One before a Conv stays: it would have to reach the padding too.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.format.steps import (
    FLOAT,
    LARGEST_SETTING,
    MOST_ELEMENTS,
    Result,
    Step,
    Type,
    copy_step,
)
from convpack._rewriter.layers.affine import Affine, affine_of, along_channels
from convpack._rewriter.layers.factors import translate_product
from convpack._rewriter.layers.grids import Dequantized
from convpack._rewriter.layers.integers import integer_weights
from convpack._rewriter.layers.layer import (
    Layer,
    Unsupported,
    require_constant,
    require_float,
    require_rank,
)
from convpack._rewriter.layers.programs import Program
from convpack._rewriter.layers.shifts import absorb_shift
from convpack._rewriter.layers.siblings import is_gate
from convpack._rewriter.layers.window import read_window

# A transposed convolution launches one kernel for each position within its stride.
_MOST_PHASES = 4096


def translate_conv(layer: Layer, node: ir.Node) -> None:
    weights = _stored_weights(node)
    rank, group = require_rank(weights.ndim, 3, 4, 5), attribute(node, "group", 1)
    is_transposed = node.op_type == "ConvTranspose"
    filters, channels = weights.shape[0], weights.shape[1] * group
    filters, channels = (channels, filters) if is_transposed else (filters, channels)
    bias = np.zeros(filters) if not _graph.input_at(node, 2) else require_constant(node, 2, "bias")
    dims = _graph.static_dims(first_input(node))
    fits = len(dims) == rank and dims[1] in (None, channels) and bias.shape == (filters,)
    if group < 1 or len(weights) % group or not fits:
        raise Unsupported("its input, weights, bias and group do not fit together")
    if max(filters, channels, math.prod(weights.shape[2:])) > LARGEST_SETTING:
        raise Unsupported("it has too many channels")
    settings = {"group": group} | read_window(node, weights.shape[2:])
    if is_transposed:
        settings = _transposed(node, settings, weights.shape[2:])
    start = Affine(bias=along_channels(bias.astype(np.float64), rank))
    _product(layer, "conv_transpose" if is_transposed else "conv", settings, weights, start)


def _transposed(node: ir.Node, window: dict[str, Any], kernel: tuple[int, ...]) -> dict[str, Any]:
    if attribute(node, "output_shape") is not None:
        raise Unsupported("its padding follows from output_shape")
    extra = tuple(attribute(node, "output_padding") or [0] * len(kernel))
    if same := window.pop("same"):
        # Unlike a Conv's, this padding is the same at every size.
        totals = np.add(extra, kernel) - window["strides"]
        before = (totals + (same == "lower")) // 2
        window["pads"] = (*before.tolist(), *(totals - before).tolist())
    if math.prod(window["strides"]) > _MOST_PHASES or min(*extra, *window["pads"]) < 0:
        raise Unsupported("its stride or its padding is out of range")
    return window | {"output_padding": extra}


def translate_matmul(layer: Layer, node: ir.Node) -> None:
    x, w = _graph.present_inputs(node)[:2]
    is_linear = _is_stored(w) and _graph.rank(w) == 2 and _graph.rank(x) != 1
    if not is_linear and len(_graph.present_inputs(node)) == 2:
        translate_product(layer, node)
        return
    weights = _stored_weights(node)
    require_rank(weights.ndim, 2)
    require_rank(_graph.rank(first_input(node)), *range(2, 9))
    transposed = attribute(node, "transB", 0)
    filters = weights.shape[0 if transposed else 1]
    bias = np.zeros(()) if not _graph.input_at(node, 2) else require_constant(node, 2, "bias")
    if attribute(node, "transA"):
        raise Unsupported("its first input is transposed")
    if bias.shape not in ((), (1,), (1, 1), (filters,), (1, filters)):
        raise Unsupported("its bias is not one for each column")
    if max(weights.shape) > LARGEST_SETTING:
        raise Unsupported("it has too many channels")
    beta = attribute(node, "beta", 1.0)  # At 0 even an infinite bias counts for nothing.
    bias = np.resize(bias.astype(np.float64) * beta if beta else 0.0, filters)
    start = Affine(attribute(node, "alpha", 1.0), bias)
    _product(layer, "matmul", {"transposed": 1 if transposed else None}, weights, start)


def _is_stored(value: ir.Value | None) -> bool:
    node = value and value.producer()
    if node and is_standard(node, "DequantizeLinear"):
        value = node.inputs[0]
    return value is not None and _graph.is_constant(value)


def _stored_weights(node: ir.Node) -> Array:
    quantized = Dequantized.of(node.inputs[1])
    weights = quantized.integers if quantized else require_constant(node, 1, "weights")
    require_float(_graph.present_inputs(node)[1])
    if weights.size > MOST_ELEMENTS:
        raise Unsupported("it has too many weights")
    return weights


def _product(
    layer: Layer, kind: str, settings: dict[str, Any], weights: Array, start: Affine
) -> None:
    node, scope = layer.anchor, layer.scope
    y, source = node.outputs[0], _graph.present_inputs(node)[1]
    require_float(y)
    quantized, filters = Dequantized.of(source), np.size(start.bias)
    value, grid = first_input(node), scope.grids.get(first_input(node))
    x = absorb_shift(layer, kind, settings, weights)
    if x is None:
        value, factor = _absorb_before(layer, settings, may_scale=quantized is None)
        x, start = layer.read(value), Affine(factor).then(start)

    program = Program(layer, y, Result(0))
    axis = 1 if kind != "matmul" else len(_graph.static_dims(y)) - 1
    if quantized is None:
        program.pending = start
        program.absorb_affines(axis)
        if x in layer.inputs:
            program.look_past_views(axis)
        start, program.pending = program.pending, Affine()
        operands = {"w": scope.constant(weights, source)}
        scale = np.resize(start.scale, filters)
    else:
        filter_axis = int(
            kind == "conv_transpose" or (kind == "matmul" and not settings["transposed"])
        )
        if grid is None:
            raise Unsupported("its input is not quantized to 4, 8 or 16 bits with one fp32 scale")
        operands, scale = integer_weights(scope, source, quantized, filter_axis, filters, grid)
        x, scale = copy_step(x, grid, layer.name), scale * start.scale
    if not Affine(scale, start.bias).fits_fp32():
        raise Unsupported("its bias or its scale is not finite")
    if quantized or np.any(scale != 1):
        operands["scale"] = scope.floats(scale)
    if np.any(start.bias):
        operands["bias"] = scope.floats(np.reshape(start.bias, -1))
    if quantized or kind != "matmul" or not is_gate(scope, node, program.value):
        program.absorb_epilogue(axis)
    step = program.finish(layer.step(kind, y, x=x, **operands, **settings))
    if quantized is None and _is_half_in_disguise(value, step):
        step.settings["w"] = scope.constant(weights.astype(step.type.dtype.numpy()), source)


def _is_half_in_disguise(x: ir.Value, step: Step) -> bool:
    """Whether x, the weights and the result are all of one half type, but for Casts."""
    cast, weights = x.producer(), step["w"]
    if cast is None or not is_standard(cast, "Cast") or weights.type != Type(FLOAT):
        return False
    dtype = step.type.dtype
    if dtype not in _graph.HALF_TYPES or first_input(cast).dtype != dtype:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(weights.data.astype(dtype.numpy()).astype(np.float32), weights.data)


def _absorb_before(
    layer: Layer, settings: dict[str, Any], may_scale: bool
) -> tuple[ir.Value, float]:
    """Gives what the product then reads, and a factor on it."""
    x, factor = first_input(layer.anchor), 1.0
    may_pad = layer.anchor.op_type == "Conv" and not settings["same"]
    while producer := layer.scope.own_producer(x):
        if may_pad and (pads := _spatial_zeros(producer)):
            total = tuple(a + b for a, b in zip(settings["pads"], pads, strict=True))
            if max(total) > LARGEST_SETTING:
                break
            settings["pads"], x = total, first_input(producer)
        # Beyond this range, sums of unscaled values could overflow where the model's did not.
        elif (
            may_scale
            and (found := _scaling(producer))
            and 2**-12 <= abs(factor * found[1]) <= 2**12
        ):
            x, factor = found[0], factor * found[1]
        else:
            break
        layer.nodes.insert(0, producer)
    return x, factor


def _spatial_zeros(node: ir.Node) -> list[int] | None:
    """The pads, if the node does nothing but add zeros around the image."""
    if not is_standard(node, "Pad") or attribute(node, "mode", "constant") != "constant":
        return None
    rank = _graph.rank(first_input(node))
    given, fill = _graph.operand(node, 1, "pads"), _graph.operand(node, 2, "value", 0.0)
    axes = _graph.operand(node, 3, "axes", range(rank or 0))
    if given is None or fill is None or axes is None or fill.any() or given.size != 2 * axes.size:
        return None
    pads = np.zeros((2, rank or 0), np.int64)
    pads[:, axes] = given.reshape(2, -1)
    return None if pads.min() < 0 or pads[:, :2].any() else [int(pad) for pad in pads[:, 2:].flat]


def _scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The input and the factor of a node that multiplies all channels by one number."""
    for x in _graph.present_inputs(node) if is_standard(node, "Mul", "Div") else ():
        affine = affine_of(node, x)
        if affine is not None and isinstance(affine.scale, float):
            return x, affine.scale
    return None
