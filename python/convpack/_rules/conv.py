"""Convolution in one to three dimensions, and transposed in one or two.

    [Mul by a number] -> [Pad with zeros] -> Conv -> epilogue   =>   ConvBiasAct, or VolumeConv
    ConvTranspose -> epilogue                                   =>   ConvTransposeBiasAct

A norm or a bias before the Conv stays: it would have to reach the padding too.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators.base import channels_first
from convpack._operators.conv import FILTER_ALIGNMENT, ConvBiasAct, VolumeConv, WithFilters
from convpack._operators.conv_transpose import ConvTransposeBiasAct
from convpack._rules.affine import Affine, affine_of
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import (
    LARGEST_ATTRIBUTE,
    Allowed,
    Match,
    Unsupported,
    image_input,
    require_constant,
    require_float,
    require_rank,
)
from convpack._rules.window import read_window

# A layer this narrow takes too little time to be worth ending a region for.
_FEW_CHANNELS = 16

# A transposed convolution launches one kernel for each position within its stride.
_MOST_PHASES, _MOST_PHASES_WORTH_IT = 4096, 16


def _read_filters(node: ir.Node) -> tuple[Array, Array, dict[str, Any]]:
    """The weights, the bias, and the fields that give the channels and the window."""
    weights = require_constant(node, 1, "weights")
    require_float(ir.DataType.from_numpy(weights.dtype))
    require_rank(weights.ndim, 3, 4, *[5] * (node.op_type == "Conv"))
    bias = None if _graph.input_at(node, 2) is None else require_constant(node, 2, "bias")
    fields = filter_fields(node, weights, None if bias is None else bias.shape)
    return weights, np.zeros(fields["filters"]) if bias is None else bias.astype(np.float64), fields


def filter_fields(
    node: ir.Node, weights: Array, bias_shape: tuple[int, ...] | None
) -> dict[str, Any]:
    group = _graph.attribute(node, "group", 1)
    filters, channels = weights.shape[0], weights.shape[1] * group
    if node.op_type == "ConvTranspose":
        filters, channels = channels, filters
    if (
        group < 1
        or len(weights) % group
        or bias_shape not in (None, (filters,))
        or not weights.size
    ):
        raise Unsupported("its weights, bias and group do not fit together")
    if max(filters, channels) > LARGEST_ATTRIBUTE:
        raise Unsupported("it has too many channels")
    fields = {"channels": channels, "filters": filters, "group": group}
    return fields | read_window(node, weights.shape[2:])


def transposed_fields(node: ir.Node, fields: dict[str, Any]) -> dict[str, Any]:
    """Those of `filter_fields`, with explicit pads and the output's padding."""
    if _graph.attribute(node, "output_shape") is not None:
        raise Unsupported("its padding follows from output_shape")
    extra = tuple(_graph.attribute(node, "output_padding") or [0] * len(fields["strides"]))
    if fields["auto_pad"] != "NOTSET":
        # Unlike a Conv's, this padding is the same at every size.
        totals = np.add(extra, fields["kernel_shape"]) - fields["strides"]
        before = (totals + (fields["auto_pad"] == "SAME_LOWER")) // 2
        fields = fields | {
            "auto_pad": "NOTSET",
            "pads": (*before.tolist(), *(totals - before).tolist()),
        }
    if math.prod(fields["strides"]) > _MOST_PHASES or min(extra) < 0 or min(fields["pads"]) < 0:
        raise Unsupported("its stride or its padding is out of range")
    return fields | {"output_padding": extra}


def too_many_phases(fields: dict[str, Any]) -> str | None:
    phases = math.prod(fields["strides"])
    return f"its stride would take {phases} launches" if phases > _MOST_PHASES_WORTH_IT else None


def match_conv_transpose(node: ir.Node, allowed: Allowed) -> Match:
    weights, bias, fields = _read_filters(node)
    epilogue = Epilogue(node, channels_first(weights.ndim), len(bias), Affine(bias=bias), allowed)
    operator = ConvTransposeBiasAct(**transposed_fields(node, fields), **epilogue.fields())
    no_gain = too_many_phases(fields) or _no_gain(operator, weights.itemsize)
    constants = [operator.pack(weights), epilogue.table()]
    return Match(operator, epilogue.nodes, image_input(node), constants, epilogue.residual, no_gain)


def match_conv(node: ir.Node, allowed: Allowed) -> Match:
    weights, bias, fields = _read_filters(node)
    weights, fields["group"] = _with_whole_runs(weights, fields["group"])
    rank = weights.ndim
    x, scale = image_input(node), Affine()
    before: list[ir.Node] = []
    while (producer := x.producer()) and _graph.sole_consumer(x) and allowed(producer):
        if fields["auto_pad"] == "NOTSET" and (pads := _spatial_padding(producer, rank)):
            fields["pads"] = tuple(a + b for a, b in zip(fields["pads"], pads, strict=True))
            x = image_input(producer)
        elif scaling := _scaling(producer, rank):
            x, scale = scaling[0], scale.then(scaling[1])
        else:
            break
        before.insert(0, producer)

    epilogue = Epilogue(node, channels_first(rank), len(bias), Affine(scale.scale, bias), allowed)
    operator = (VolumeConv if rank == 5 else ConvBiasAct)(**fields, **epilogue.fields())
    constants = [operator.pack(weights), epilogue.table()]
    return Match(
        operator,
        before + epilogue.nodes,
        x,
        constants,
        epilogue.residual,
        _no_gain(operator, weights.itemsize),
    )


def _with_whole_runs(weights: Array, group: int) -> tuple[Array, int]:
    """Joins groups of 2 or 4 channels into groups of 8, with zeros between them."""
    channels, filters = weights.shape[1], len(weights) // group
    if channels not in (2, 4) or group % (together := FILTER_ALIGNMENT // channels):
        return weights, group
    joined = np.zeros((len(weights), together, *weights.shape[1:]), weights.dtype)
    rows = np.arange(len(weights))
    joined[rows, rows // filters % together] = weights
    return joined.reshape(len(weights), FILTER_ALIGNMENT, *weights.shape[2:]), group // together


def _spatial_padding(node: ir.Node, rank: int) -> list[int] | None:
    pads = zero_padding(node, rank)
    return None if pads is None or pads[:, :2].any() else [int(pad) for pad in pads[:, 2:].flat]


def zero_padding(node: ir.Node, rank: int) -> Array | None:
    """The pads before and after each axis, if the node does nothing but add zeros."""
    if (
        not _graph.is_standard(node, "Pad")
        or _graph.attribute(node, "mode", "constant") != "constant"
    ):
        return None
    given, fill = _graph.operand(node, 1, "pads"), _graph.operand(node, 2, "value", 0.0)
    axes = _graph.operand(node, 3, "axes", range(rank))
    if given is None or fill is None or axes is None or fill.any() or given.size != 2 * axes.size:
        return None
    pads = np.zeros((2, rank), np.int64)
    pads[:, axes] = given.reshape(2, -1)
    return None if pads.min() < 0 or pads.max() > LARGEST_ATTRIBUTE // 2 else pads


def _scaling(node: ir.Node, rank: int) -> tuple[ir.Value, Affine] | None:
    """The input and the factor of a node that multiplies all channels by one number."""
    if not _graph.is_standard(node, "Mul", "Div"):
        return None
    for x in _graph.present_inputs(node):
        if _graph.rank(x) == rank and (
            affine := affine_of(node, x, channels_first(rank), channels=1)
        ):
            # Beyond this range, sums of unscaled values could overflow where the model's did not.
            return (x, affine) if 2**-12 <= np.abs(affine.scale) <= 2**12 else None
    return None


def _no_gain(conv: WithFilters, element_bytes: int) -> str | None:
    """The kinds on which cuDNN was measured to be faster. docs/performance.md has the figures."""
    group_bytes = conv.channels // conv.group * element_bytes
    if conv.is_depthwise:
        if conv.channels > _FEW_CHANNELS and conv.channels * element_bytes % 16:
            return "cuDNN is faster on depthwise channels that do not fill 16-byte loads"
    elif conv.group > 1 and group_bytes < 16:
        return "cuDNN is faster on such narrow groups"
    elif conv.channels > _FEW_CHANNELS and group_bytes % 4 and set(conv.kernel_shape) != {1}:
        return "cuDNN is faster on an odd number of channels"
    return None
