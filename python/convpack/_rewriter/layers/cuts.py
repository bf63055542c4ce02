"""The part of a tensor that a Slice or a Split takes from one axis."""

from typing import NamedTuple

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard


class Cut(NamedTuple):
    node: ir.Node
    x: ir.Value
    part: slice


def cut_of(value: ir.Value, axis: int) -> Cut | None:
    """If its bounds are constants, it goes forwards, and it keeps the other axes whole."""
    node, rank = value.producer(), _graph.rank(value)
    if node is None or not rank or not is_standard(node, "Slice", "Split"):
        return None
    if node.op_type == "Split":
        sizes = [(_graph.static_dims(y)[axis:] or [0])[0] or 0 for y in node.outputs]
        if attribute(node, "axis", 0) % rank != axis or not all(sizes):
            return None
        index = node.outputs.index(value)
        return Cut(node, first_input(node), slice(sum(sizes[:index]), sum(sizes[: index + 1]), 1))
    defaults = {"starts": None, "ends": None, "axes": 0, "steps": 1}
    given = [_graph.operand(node, i, *each) for i, each in enumerate(defaults.items(), 1)]
    numbers = [int(each.item()) for each in given if each is not None and each.size == 1]
    if len(numbers) != 4 or numbers.pop(2) % rank != axis or numbers[2] < 1:
        return None
    return Cut(node, first_input(node), slice(*numbers))
