"""Rolls: a Concat of the end of a tensor and its start, on one axis after another."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, is_standard
from convpack._rewriter.canonical.sizes import SizeTable
from convpack._rewriter.format.steps import END, Result
from convpack._rewriter.layers.cuts import cut_of
from convpack._rewriter.layers.layer import Layer, NoMatch, Scope
from convpack._rewriter.layers.programs import Program

_MOST_AXES = 5


class Roll(NamedTuple):
    x: ir.Value
    axis: int
    shift: int
    nodes: list[ir.Node]


def find_roll(scope: Scope, concat: ir.Node) -> Roll | None:
    if not is_standard(concat, "Concat") or len(concat.inputs) != 2:
        return None
    y, rank = concat.outputs[0], _graph.rank(concat.outputs[0])
    if not rank or rank > _MOST_AXES or y.dtype not in _graph.FLOAT_TYPES:
        return None
    axis = attribute(concat, "axis") % rank
    tail, head = (cut_of(part, axis) for part in _graph.present_inputs(concat))
    if tail is None or head is None or tail.x is not head.x or tail.x in scope.grids:
        return None
    size, cut = _graph.static_dims(tail.x)[axis], tail.part.start
    if size:
        cut = tail.part.indices(size)[0]
        parts = tail.part.indices(size), head.part.indices(size)
        is_roll = 0 < cut < size and parts == ((cut, size, 1), (0, cut, 1))
    else:
        # Slices stop at the edge of a short axis, where a roll goes round again.
        is_roll = abs(cut) == 1 and (tail.part, head.part) == (slice(cut, END, 1), slice(0, cut, 1))
    shift = size - cut if size and 2 * cut > size else -cut
    nodes = [*dict.fromkeys([tail.node, head.node]), concat]
    return Roll(tail.x, axis, shift, nodes) if is_roll and all(map(scope.allowed, nodes)) else None


def rolls_from(scope: Scope, concat: ir.Node) -> list[Roll]:
    """The roll that this node ends, and those after it that alone read one another."""
    rolls = list(filter(None, [find_roll(scope, concat)]))
    while rolls:
        y, nodes = rolls[-1].nodes[-1].outputs[0], [node for roll in rolls for node in roll.nodes]
        parts = (part for cut in y.consumers() for part in cut.outputs)
        following = (find_roll(scope, node) for part in parts for node in part.consumers())
        roll = next((roll for roll in following if roll and roll.x is y), None)
        if roll is None or not scope.is_closed([*nodes, *roll.nodes]):
            break
        if any(roll.axis == earlier.axis for earlier in rolls):
            break
        rolls.append(roll)
    return rolls


def window_rolls(model: ir.Model, allowed: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """The nodes that roll a channels-last image, where that is no part of a larger shift.

    The columns alone would read as a shift of a channels-first image's rows.
    """
    scope, found = Scope(model.opset_imports[""], allowed, SizeTable(), {}), set[ir.Node]()
    for node in model.graph.all_nodes():
        rolls = rolls_from(scope, node)
        if sorted(roll.axis for roll in rolls) == [1, 2] and _graph.rank(rolls[0].x) == 4:
            readers = rolls[-1].nodes[-1].outputs[0].consumers()
            if not any(is_standard(reader, "MatMul", "Concat") for reader in readers):
                found.update(node for roll in rolls for node in roll.nodes)
    return found


def translate_roll(layer: Layer, concat: ir.Node) -> None:
    rolls = rolls_from(layer.scope, concat)
    layer.nodes = [node for roll in rolls for node in roll.nodes]
    if not rolls or not all(map(layer.scope.is_free, layer.nodes)):
        raise NoMatch
    x, y = rolls[0].x, layer.nodes[-1].outputs[0]
    axes = range(_graph.rank(x) or 0)
    shifts = tuple(sum(roll.shift for roll in rolls if roll.axis == axis) for axis in axes)
    if not layer.scope.is_closed(layer.nodes):
        raise NoMatch
    program = Program(layer, y, Result(0))
    program.look_past_views(len(shifts) - 1)
    program.absorb_epilogue(len(shifts) - 1)
    program.finish(layer.step("roll", y, x=layer.read(x), shifts=shifts))
