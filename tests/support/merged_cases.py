"""Cases of the operators that stand for several layers. They take 16-bit types only."""

from support.cases import Case, layouts, per_axis, window
from support.opset1 import (
    ConcatConv,
    ConvMaxPool,
    ExpandedDepthwise,
    GatedConv,
    InvertedResidual,
    NormConv,
    SeparableConv,
    SqueezeExcite,
)

HALF_TYPES = ("fp16", "bf16")

# These keep small whole numbers small and whole.
EXPANSION = {"expansion_activation": "clip", "expansion_alpha": -3.0, "expansion_beta": 4.0}
DEPTHWISE = {"depthwise_activation": "leaky_relu", "depthwise_alpha": -1.0}


def _case(kind, x, whole_numbers=True, residual_shape=None, **fields):
    fields.setdefault("residual_layout", fields["y_layout"])
    return Case(kind(**fields), x, residual_shape, whole_numbers)


def _joined(kind, size, parts, filters, **rest):
    x = (size[0], parts[0], *size[1:])
    return _case(kind, x, parts=tuple(parts), filters=filters, **layouts(x, **rest))


def concat_conv(size, parts, filters, **rest):
    """`size` is the batch, the height and the width."""
    return _joined(ConcatConv, size, parts, filters, whole_numbers=False, **rest)


def norm_conv(size, parts, filters, **rest):
    return _joined(NormConv, size, parts, filters, **rest)


def gated_conv(x, filters, **rest):
    return _case(GatedConv, x, channels=x[1], filters=filters, **layouts(x, **rest))


def squeeze_excite(x, hidden, **rest):
    fields = {
        "squeeze_activation": "silu",
        "squeeze_alpha": 1.0,
        "activation": "sigmoid",
        "alpha": 1.0,
    }
    return Case(SqueezeExcite(channels=x[1], hidden=hidden, **layouts(x, **(fields | rest))), x)


def expanded_depthwise(x, filters, size, **rest):
    return _case(
        ExpandedDepthwise, x, channels=x[1], filters=filters, **EXPANSION, **window(x, size, **rest)
    )


def separable_conv(x, filters, size, **rest):
    return _case(
        SeparableConv, x, channels=x[1], filters=filters, **DEPTHWISE, **window(x, size, **rest)
    )


def inverted_residual(x, hidden, filters, size, **rest):
    fields = EXPANSION | DEPTHWISE | window(x, size, **rest)
    return _case(InvertedResidual, x, channels=x[1], hidden=hidden, filters=filters, **fields)


def conv_max_pool(x, filters, size, pool=3, pool_stride=2, pool_pads=1, **rest):
    fields = {
        "pool_shape": per_axis(pool, 2),
        "pool_strides": per_axis(pool_stride, 2),
        "pool_pads": per_axis(pool_pads, 4),
    } | window(x, size, **rest)
    return _case(ConvMaxPool, x, whole_numbers=False, channels=x[1], filters=filters, **fields)


def one_of_each(n, h, w, **epilogue):
    x = (n, 24, h, w)
    return [
        concat_conv((n, h, w), (64, 24), 40, last_strides=(2, 1), **epilogue),
        norm_conv((n, h, w), (24, 8), 16, **epilogue),
        gated_conv(x, 16, **epilogue),
        squeeze_excite(x, 5),
        expanded_depthwise(x, 40, 3, **epilogue),
        separable_conv(x, 16, 5, stride=2, **epilogue),
        inverted_residual(x, 72, 24, 3, **epilogue),
        conv_max_pool((n, 3, h, w), 16, 3, stride=2, x_layout="NCHW"),
    ]
