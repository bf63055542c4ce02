"""Convolution in one or two dimensions.

    [Mul by a number] -> [Pad with zeros] -> Conv -> epilogue   =>   ConvBiasAct

A norm or a bias before the Conv stays: it would have to reach the padding too.
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators.conv import ConvBiasAct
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


def match_conv(node: ir.Node, allowed: Allowed) -> Match:
    weights = require_constant(node, 1, "weights")
    require_float(ir.DataType.from_numpy(weights.dtype))
    rank = require_rank(weights.ndim, 3, 4)
    group = _graph.attribute(node, "group", 1)
    filters, channels = weights.shape[0], weights.shape[1] * group
    has_bias = _graph.input_at(node, 2) is not None
    bias = require_constant(node, 2, "bias") if has_bias else np.zeros(filters)
    if group < 1 or filters % group or bias.shape != (filters,) or weights.size == 0:
        raise Unsupported("its weights, bias and group do not fit together")
    if max(filters, channels) > LARGEST_ATTRIBUTE:
        raise Unsupported("it has too many channels")
    window = read_window(node, weights.shape[2:])

    x, scale = image_input(node), Affine()
    before: list[ir.Node] = []
    while (producer := x.producer()) and _graph.sole_consumer(x) and allowed(producer):
        if window["auto_pad"] == "NOTSET" and (pads := _zero_padding(producer, rank)):
            window["pads"] = tuple(a + b for a, b in zip(window["pads"], pads, strict=True))
            x = image_input(producer)
        elif scaling := _scaling(producer, rank):
            x, scale = scaling[0], scale.then(scaling[1])
        else:
            break
        before.insert(0, producer)

    start = Affine(scale.scale, bias.astype(np.float64))
    epilogue = Epilogue(node, rank, filters, start, allowed)
    operator = ConvBiasAct(
        channels=channels, filters=filters, group=group, **window, **epilogue.fields()
    )
    constants = [operator.pack(weights), epilogue.table()]
    return Match(
        operator,
        before + epilogue.nodes,
        x,
        constants,
        epilogue.residual,
        _no_gain(operator, weights.itemsize),
    )


def _zero_padding(node: ir.Node, rank: int) -> list[int] | None:
    """The pads of the spatial axes, if the node does nothing but add zeros there."""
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
    if pads[:, :2].any() or pads.min() < 0 or pads.max() > LARGEST_ATTRIBUTE // 2:
        return None
    return [int(pad) for pad in pads[:, 2:].flat]


def _scaling(node: ir.Node, rank: int) -> tuple[ir.Value, Affine] | None:
    """The input and the factor of a node that multiplies all channels by one number."""
    if not _graph.is_standard(node, "Mul", "Div"):
        return None
    for x in _graph.present_inputs(node):
        if _graph.rank(x) == rank and (affine := affine_of(node, x, rank, channels=1)):
            # Beyond this range, sums of unscaled values could overflow where the model's did not.
            return (x, affine) if 2**-12 <= np.abs(affine.scale) <= 2**12 else None
    return None


def _no_gain(conv: ConvBiasAct, element_bytes: int) -> str | None:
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
