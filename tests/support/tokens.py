"""Pieces of transformers, for `Graph`."""

import numpy as np

from support.graphs import ints, outline, rewritten, steps

_VIEWS = ("reshape", "transpose", "slice", "expand")


def cores(model):
    """The outline without views."""
    return [line for line in outline(model) if line not in _VIEWS]


def only(model, kind):
    (step,) = steps(model, kind)
    return step


def whole(model, *feeds, **options):
    return rewritten(model, *feeds, rewrite_all=True, **options)


def reduce(g, kind, x, *axes, **attributes):
    if g.opset < (13 if kind == "Sum" else 18):
        return getattr(g, f"Reduce{kind}")(x, axes=list(axes), **attributes)
    return getattr(g, f"Reduce{kind}")(x, ints(*axes), **attributes)


def linear(g, x, channels, filters, **attributes):
    product = g.MatMul(x, g.normal(channels, filters) / channels**0.5, **attributes)
    return g.Add(product, g.normal(filters))


def heads(g, x, count, order=(0, 2, 1, 3)):
    return g.Transpose(g.Reshape(x, ints(0, 0, count, -1)), perm=list(order))


def merged(g, x):
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), ints(0, 0, -1))


def cut(g, x, axis, start, end=2**63 - 1, step=1):
    return g.Slice(x, ints(start), ints(end), ints(axis), ints(step))


def size(g, x, axis):
    return g.Gather(g.Shape(x), ints(axis))


def flags(g, name, shape):
    g.inputs.append(g.info(name, shape, np.bool_))
    return name


def encoder_block(g, x, channels=16):
    """Pre-norm, with separate Q, K and V, a layer scale and a GELU."""
    normal = g.LayerNormalization(x, g.normal(channels), g.normal(channels))
    q, k, v = (linear(g, normal, channels, channels, name=name) for name in "qkv")
    scores = g.MatMul(g.Mul(heads(g, q, 2), 0.25), heads(g, k, 2, (0, 2, 3, 1)))
    weights = g.Softmax(g.Cast(scores, to=1), axis=-1, name="softmax")
    y = merged(g, g.MatMul(g.CastLike(weights, x), heads(g, v, 2)))
    x = g.Add(x, g.Mul(linear(g, y, channels, channels), g.normal(channels)))
    normal = g.LayerNormalization(x, g.normal(channels), g.normal(channels))
    y = linear(g, normal, channels, 32)
    y = g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5)
    return g.Add(x, linear(g, y, 32, channels))
