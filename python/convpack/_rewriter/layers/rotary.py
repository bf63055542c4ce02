"""Rotary embeddings, as one program on pairs of channels and on the same pairs swapped.

RotaryEmbedding
x * cos + Concat(-second, first) * sin,  of the halves of x or of its odd and even channels
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, extent, extents_of
from convpack._rewriter.format.steps import END, MOST_AXES, Instruction, Result, Step
from convpack._rewriter.layers.arrangement import RESHAPES
from convpack._rewriter.layers.attention import by_heads
from convpack._rewriter.layers.cuts import cut_of
from convpack._rewriter.layers.layer import Layer, NoMatch, Scope, Unsupported, require_constant
from convpack._rewriter.layers.shaped import Shaped, require_extents

_TWO = extent(2)


def _turned(layer: Layer, x: Shaped, cos: Shaped, sin: Shaped, is_interleaved: bool) -> Shaped:
    """The tables have a column for each channel, or for each pair."""
    half = x.shape[-1] / _TWO

    def paired(tensor: Shaped) -> Shaped:
        sizes = [tensor.shape[-1] / half, half]
        return tensor.reshaped([*tensor.shape[:-1], *(sizes[::-1] if is_interleaved else sizes)])

    pairs = paired(x)
    swapped = pairs.sliced(len(x.shape) - (not is_interleaved), -1, -END, _TWO, step=-1)
    signs = layer.scope.floats(np.reshape([-1, 1], [2] if is_interleaved else [2, 1]))
    program = [
        Instruction("mul", (swapped.step, paired(sin).step)),
        Instruction("mul", (Result(1), signs)),
        Instruction("mul", (pairs.step, paired(cos).step)),
        Instruction("add", (Result(2), Result(3))),
    ]
    step = Step("map", x.step.type, program=program, name=layer.name)
    step.settings |= {"in": "f16"} if step.type.dtype == ir.DataType.FLOAT16 else {}
    return pairs.with_step(step).reshaped(x.shape)


def translate_rotary(layer: Layer, node: ir.Node) -> None:
    x = by_heads(layer, node.inputs[0], attribute(node, "num_heads"))
    depth = x.shape[3].fixed or 0
    turned = attribute(node, "rotary_embedding_dim") or depth
    if not 0 < turned <= depth or turned % 2:
        raise Unsupported("its channels are open, or are not pairs")
    tables = [_table(layer, node, index) for index in (1, 2)]
    if any(table.shape[2:] != (extent(turned // 2),) for table in tables):
        raise Unsupported("its tables do not fit its channels")
    cos, sin = (table.reshaped((table.shape[0], ONE, *table.shape[1:])) for table in tables)
    part = x if turned == depth else x.sliced(3, 0, turned, extent(turned))
    y = _turned(layer, part, cos, sin, bool(attribute(node, "interleaved", 0)))
    if turned < depth:
        settings = {"xs": (y.step, x.sliced(3, turned, depth, extent(depth - turned)).step)}
        y = x.with_step(Step("concat", x.step.type, settings | {"axis": 3}, name=layer.name))
    if _graph.rank(first_input(node)) == 3:
        y = y.transposed([0, 2, 1, 3]).reshaped(require_extents(first_input(node)))
    layer.outputs[node.outputs[0]] = y.step


def _table(layer: Layer, node: ir.Node, index: int) -> Shaped:
    """For each image and token."""
    if _graph.input_at(node, 3) is None:
        return Shaped.read(layer, _graph.present_inputs(node)[index])
    table = require_constant(node, index, "tables")
    positions = require_constant(node, 3, "positions")
    if not positions.size or not 0 <= positions.min() <= positions.max() < len(table):
        raise Unsupported("its positions are out of range")
    rows = table[positions]
    return Shaped(layer.scope.floats(rows), tuple(map(extent, rows.shape)))


def translate_written_rotary(layer: Layer, negation: ir.Node) -> None:
    scope = layer.scope
    x, is_interleaved, nodes = _swap(scope, negation)
    sine = scope.next_reader(nodes[-1].outputs[0])
    total = sine and scope.next_reader(sine.outputs[0])
    if sine is None or total is None or (sine.op_type, total.op_type) != ("Mul", "Add"):
        raise NoMatch
    cosine = _other(total, sine.outputs[0]).producer()
    if cosine is None or not is_standard(cosine, "Mul") or not scope.is_free(cosine):
        raise NoMatch
    tables, y = [_other(cosine, x), _other(sine, nodes[-1].outputs[0])], total.outputs[0]
    layer.nodes = sorted([*nodes, sine, cosine, total], key=scope.places.__getitem__)
    shape = require_extents(x)
    fits = all((extents_of(table) or ())[-1:] == shape[-1:] for table in tables)
    if not fits or extents_of(y) != shape or x in tables or not scope.is_closed(layer.nodes):
        raise NoMatch
    given, cos, sin = (Shaped.read(layer, value) for value in (x, *tables))
    layer.outputs[y] = _turned(layer, given, cos, sin, is_interleaved).step


def _other(node: ir.Node, value: ir.Value) -> ir.Value:
    others = [x for x in _graph.present_inputs(node) if x is not value]
    if len(others) != 1:
        raise NoMatch
    return others[0]


def _swap(scope: Scope, negation: ir.Node) -> tuple[ir.Value, bool, list[ir.Node]]:
    """The tensor whose channels are swapped, whether with their neighbours, and the nodes."""
    nodes, concat = [negation], scope.next_reader(negation.outputs[0])
    is_interleaved = concat is not None and concat.op_type in RESHAPES
    concat = scope.next_reader(concat.outputs[0]) if concat and is_interleaved else concat
    if concat is None or concat.op_type != "Concat" or len(concat.inputs) != 2:
        raise NoMatch
    parts, rank = _graph.present_inputs(concat), _graph.rank(concat.outputs[0]) or 1
    last = scope.next_reader(concat.outputs[0]) if is_interleaved else concat
    if is_interleaved:
        lifts = [node for part in parts if (node := part.producer()) and node.op_type in RESHAPES]
        is_stack = all(
            extents_of(n.outputs[0]) == (*(extents_of(first_input(n)) or ()), ONE) for n in lifts
        )
        if len(lifts) != 2 or not is_stack or last is None or last.op_type not in RESHAPES:
            raise NoMatch
        nodes, parts = [*nodes, *lifts, concat], list(map(first_input, lifts))
    if last is None or attribute(concat, "axis") % rank != rank - 1 or rank >= MOST_AXES:
        raise NoMatch
    axis = rank - 1 - is_interleaved
    second, first = cut_of(first_input(negation), axis), cut_of(parts[1], axis)
    if parts[0] is not negation.outputs[0] or not first or not second or first.x is not second.x:
        raise NoMatch
    x, nodes = first.x, [*dict.fromkeys([first.node, second.node]), *nodes, last]
    size = _graph.static_dims(x)[-1] or 1
    channels = range(size)
    halves = channels[: size // 2], channels[size // 2 :]
    wanted = (channels[::2], channels[1::2]) if is_interleaved else halves
    is_swap = size % 2 == 0 and (channels[first.part], channels[second.part]) == wanted
    is_usable = x.dtype in _graph.FLOAT_TYPES and all(map(scope.is_free, nodes))
    if not is_swap or not is_usable or extents_of(last.outputs[0]) != extents_of(x):
        raise NoMatch
    return x, is_interleaved, nodes
