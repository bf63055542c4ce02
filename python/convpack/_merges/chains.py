"""Layers in a row, whose intermediate tensors then stay on the chip.

Conv of up to 4 channels -> max-pool     =>   ConvMaxPool
global average -> 1x1 -> 1x1             =>   SqueezeExcite
1x1 -> depthwise -> 1x1                  =>   InvertedResidual
depthwise -> 1x1                         =>   SeparableConv
1x1 -> depthwise                         =>   ExpandedDepthwise
"""

from typing import Any

from convpack._merges.layer import Layer
from convpack._operators.base import Operator
from convpack._operators.chains import (
    ConvMaxPool,
    ExpandedDepthwise,
    InvertedResidual,
    SeparableConv,
    SqueezeExcite,
    WithExpansion,
    WithProjection,
    fields_of,
)
from convpack._operators.conv import ConvBiasAct
from convpack._operators.pools import GlobalPool, WindowPool
from convpack._operators.window import WithWindow
from convpack._rules.match import Allowed, Match

# Each image reads all of a gate's weights again. With more, two matrix products are faster.
_MOST_GATE_WEIGHTS = 2**17


def _match(kind: type[Operator], layers: list[Layer], **fields: Any) -> Match:
    first = layers[0]
    operator = kind(x_layout=first.operator.x_layout, **fields)
    constants = [array for layer in layers for array in layer.constants()]
    return Match(
        operator, [layer.node for layer in layers], first.x, constants, layers[-1].residual
    )


def stem_with_pool(last: Layer, allowed: Allowed) -> Match | None:
    pool, stem = last.operator, last.before(allowed)
    if not isinstance(pool, WindowPool) or stem is None or stem.residual is not None:
        return None
    conv = stem.operator
    if not isinstance(conv, ConvBiasAct) or conv.group > 1 or not stem.writes_runs():
        return None
    is_simple = (pool.reduction, pool.auto_pad, pool.ceil_mode) == ("max", "NOTSET", 0)
    largest = max(conv.channels, *conv.strides, *pool.strides, *pool.kernel_shape)
    if not is_simple or pool.dilations != (1, 1) or pool.y_layout != "NHWC":
        return None
    if largest > 4 or max(conv.spans()) > 8:
        return None
    fields = stem.as_last() | fields_of(conv, WithWindow) | {"channels": conv.channels}
    fields |= {
        "pool_shape": pool.kernel_shape,
        "pool_strides": pool.strides,
        "pool_pads": pool.pads,
    }
    return _match(ConvMaxPool, [stem, last], **fields)


def squeeze_excite(last: Layer, allowed: Allowed) -> Match | None:
    middle = last.before(allowed)
    first = middle and middle.before(allowed)
    if middle is None or first is None or not (middle.is_plain() and last.is_plain()):
        return None
    pool, squeeze, excite = first.operator, middle.pointwise(), last.pointwise()
    if not isinstance(pool, GlobalPool) or (pool.reduction, pool.x_layout) != ("average", "NHWC"):
        return None
    if squeeze is None or excite is None or not middle.reads_runs():
        return None
    channels, hidden = squeeze.channels, squeeze.filters
    if excite.filters != channels or 2 * channels * hidden > _MOST_GATE_WEIGHTS:
        return None
    if max(channels, hidden) > SqueezeExcite.MOST_CHANNELS:
        return None
    fields = middle.as_inner("squeeze_") | last.as_inner("") | {"y_layout": excite.y_layout}
    return _match(SqueezeExcite, [first, middle, last], channels=channels, hidden=hidden, **fields)


def _window(layer: Layer) -> dict[str, Any] | None:
    """Of a depthwise layer that the tiled kernel can compute."""
    conv = layer.operator
    if not isinstance(conv, ConvBiasAct) or not conv.is_depthwise or conv.filters != conv.channels:
        return None
    fits = conv.kernel_shape in ((3, 3), (5, 5)) and conv.strides in ((1, 1), (2, 2))
    fits = fits and conv.dilations == (1, 1) and layer.reads_runs() and layer.writes_runs()
    return fields_of(conv, WithWindow) | {"channels": conv.channels} if fits else None


def _expansion(depthwise: Layer, allowed: Allowed) -> tuple[Layer, dict[str, Any]] | None:
    layer = depthwise.before(allowed)
    if layer is None or not (conv := layer.pointwise()) or not layer.is_plain():
        return None
    if not layer.reads_runs() or conv.channels > WithExpansion.MOST_CHANNELS:
        return None
    return layer, layer.as_inner("expansion_") | {"channels": conv.channels}


def _projected(last: Layer, allowed: Allowed) -> tuple[Layer, dict[str, Any]] | None:
    conv, layer = last.pointwise(), last.before(allowed)
    if conv is None or conv.filters > WithProjection.MOST_FILTERS or not last.writes_runs():
        return None
    if layer is None or not layer.is_plain() or (window := _window(layer)) is None:
        return None
    return layer, window | layer.as_inner("depthwise_") | last.as_last()


def inverted_residual(last: Layer, allowed: Allowed) -> Match | None:
    if not (middle := _projected(last, allowed)) or not (first := _expansion(middle[0], allowed)):
        return None
    fields = middle[1] | {"hidden": middle[1]["channels"]} | first[1]
    return _match(InvertedResidual, [first[0], middle[0], last], **fields)


def separable_conv(last: Layer, allowed: Allowed) -> Match | None:
    first = _projected(last, allowed)
    return None if first is None else _match(SeparableConv, [first[0], last], **first[1])


def expanded_depthwise(last: Layer, allowed: Allowed) -> Match | None:
    if not (window := _window(last)) or not (first := _expansion(last, allowed)):
        return None
    return _match(ExpandedDepthwise, [first[0], last], **(window | first[1] | last.as_last()))
