"""Work that a 1x1 convolution can do as it loads its input.

Mul by a factor for each image and channel -> 1x1   =>   GatedConv
[Concat] -> norm and ReLU -> 1x1                    =>   NormConv
Concat -> 1x1                                       =>   ConcatConv
1x1, plus a 1x1 shortcut                            =>   ConcatConv
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._merges.layer import Layer, in_runs, own_producer
from convpack._operators.batch_norm import BatchNormAct
from convpack._operators.chains import SqueezeExcite
from convpack._operators.pointwise import MOST_PARTS, ConcatConv, GatedConv, NormConv
from convpack._rules.match import LARGEST_ATTRIBUTE, Allowed, Match


def _same_size(x: ir.Value, other: ir.Value, strides: tuple[int, ...]) -> bool:
    """Whether `other`, read at those strides, is known to be as large, so that nothing broadcasts.

    Without strides, only the batches are compared.
    """
    if x.shape is None or other.shape is None or not len(x.shape) == len(other.shape) == 4:
        return False
    for axis, stride in enumerate((1, *strides)):
        size, known = other.shape[axis], not x.shape.is_unknown_dim(axis)
        if isinstance(size, int):
            size, stride = -(-size // stride), 1
        if not known or stride > 1 or size != x.shape[axis]:
            return False
    return True


def gate(last: Layer, allowed: Allowed) -> Match | None:
    conv, node = last.pointwise(), own_producer(last.x, allowed)
    if conv is None or not last.reads_runs() or node is None or not _graph.is_standard(node, "Mul"):
        return None
    operands = _graph.present_inputs(node)
    for x, factors in (operands, operands[::-1]):
        source = Layer.of(factors.producer(), lambda node: True)
        is_own = source is not None and isinstance(source.operator, SqueezeExcite) and source.x is x
        has_shape = _graph.static_dims(factors)[1:] == [1, 1, conv.channels]
        has_shape = has_shape and _graph.static_dims(x)[3:] == [conv.channels]
        if x is not factors and has_shape and (is_own or _same_size(x, factors, ())):
            gated = GatedConv(x_layout="NHWC", channels=conv.channels, **last.as_last())
            return Match(
                gated, [node, last.node], x, last.constants(), last.residual, sides=[factors]
            )
    return None


def _parts(value: ir.Value, allowed: Allowed) -> tuple[ir.Node, tuple[int, ...]] | None:
    """The Concat that computes a channels-last value, and its inputs' channels."""
    node = own_producer(value, allowed)
    if node is None or not _graph.is_standard(node, "Concat") or len(node.inputs) > MOST_PARTS:
        return None
    sizes = [_graph.static_dims(part) for part in _graph.present_inputs(node)]
    if _graph.attribute(node, "axis") not in (3, -1) or any(len(size) != 4 for size in sizes):
        return None
    channels = tuple(size[3] or 0 for size in sizes)
    is_computed = not any(map(_graph.is_constant, _graph.present_inputs(node)))
    return (node, channels) if is_computed and in_runs(*channels) else None


def norm(last: Layer, allowed: Allowed) -> Match | None:
    conv, first = last.pointwise(), last.before(allowed)
    if conv is None or first is None or not isinstance(first.operator, BatchNormAct):
        return None
    if first.operator.activation != "relu" or not first.is_plain() or not first.reads_runs():
        return None
    nodes, images, parts = [first.node, last.node], [first.x], (conv.channels,)
    joined = _parts(first.x, allowed)
    operator = NormConv(x_layout="NHWC", parts=joined[1] if joined else parts, **last.as_last())
    if joined:
        nodes, images = [joined[0], *nodes], _graph.present_inputs(joined[0])
    constants = last.constants() + first.constants()
    return Match(operator, nodes, images[0], constants, last.residual, sides=images[1:])


def concat(last: Layer, allowed: Allowed) -> Match | None:
    joined = _parts(last.x, allowed) if last.pointwise() and last.reads_runs() else None
    if joined is None or len(joined[1]) < 2:
        return None
    x, *sides = _graph.present_inputs(joined[0])
    operator = ConcatConv(x_layout="NHWC", parts=joined[1], **last.as_last())
    return Match(operator, [joined[0], last.node], x, last.constants(), last.residual, sides=sides)


def shortcut(last: Layer, allowed: Allowed) -> Match | None:
    other = None if last.residual is None else last.before(allowed, last.residual)
    if other is None or not other.is_plain() or not (last.reads_runs() and other.reads_runs()):
        return None
    conv, addend = last.pointwise(strided=True), other.pointwise(strided=True)
    if (
        conv is None
        or addend is None
        or (conv.residual, addend.activation) != ("before", "identity")
        or conv.filters != addend.filters
    ):
        return None
    (plain, first), (strided, second) = sorted(
        [(last, conv), (other, addend)], key=lambda pair: pair[1].strides
    )
    table, other_table = last.constants()[1].copy(), other.constants()[1]
    # Weights keep their values, so the two sums must share a scale.
    if (
        first.strides != (1, 1)
        or not np.array_equal(table[0], other_table[0])
        or plain.x is strided.x
    ):
        return None
    if (
        not _same_size(plain.x, strided.x, second.strides)
        or first.channels + second.channels > LARGEST_ATTRIBUTE
    ):
        return None
    table[1] += other_table[1]
    fields = last.as_last()
    fields["residual"] = "none"
    operator = ConcatConv(
        x_layout="NHWC",
        parts=(first.channels, second.channels),
        last_strides=second.strides,
        **fields,
    )
    weights = np.concatenate([plain.constants()[0], strided.constants()[0]], axis=1)
    return Match(operator, [other.node, last.node], plain.x, [weights, table], sides=[strided.x])
