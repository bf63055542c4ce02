"""Drops nodes that do nothing, and pairs that undo each other.

Q is a QuantizeLinear, and DQ a DequantizeLinear.
"""

from collections.abc import Callable

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard
from convpack._rewriter.format.steps import Type
from convpack._rewriter.layers.float8 import float8_scale
from convpack._rewriter.layers.grids import grid_of, note_grid


def cancel_pairs(model: ir.Model, allowed: Callable[[ir.Node], bool], roundings: bool) -> bool:
    """Gives whether it dropped any.

    With `roundings`, also a Q and a DQ on values that are on their grid already. The quantizer
    puts those between any two moves of data, where they would hide a shift.
    """
    grids: dict[ir.Value, Type] = {}
    widened: dict[object, ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        if node.domain != "" or not node.inputs or node.inputs[0] is None:
            continue
        note_grid(node, grids)
        source = first_input(node).producer()
        same = _unchanged(node) if allowed(node) else None
        if same is None and source is not None and allowed(node) and allowed(source):
            same = _undone(source, node, grids if roundings else {})
        if same is None and roundings and allowed(node):
            same = _earlier_twin(node, widened)
        if same is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(same)
    return bool(_graph.remove_unused(model.graph.all_nodes()))


def _unchanged(node: ir.Node) -> ir.Value | None:
    x = first_input(node)
    if node.op_type == "Dropout":
        training = _graph.operand(node, 2, "training_mode", False)
        is_idle = training is not None and not training.any()
    elif node.op_type == "Transpose":
        is_idle = _graph.transposes(node, list(range(_graph.rank(x) or 1)))
    else:
        is_cast = node.op_type in ("Cast", "CastLike") and x.dtype is not None
        is_idle = node.op_type == "Identity" or (is_cast and x.dtype == node.outputs[0].dtype)
    return x if is_idle else None


def _earlier_twin(node: ir.Node, widened: dict[object, ir.Value]) -> ir.Value | None:
    """Exporters give each reader of an fp8 tensor a DQ of its own."""
    if (scale := float8_scale(node, "DequantizeLinear")) is None:
        return None
    y = node.outputs[0]
    first = widened.setdefault((node.graph, first_input(node), scale, y.dtype), y)
    return None if first is y else first


def _undone(first: ir.Node, second: ir.Node, grids: dict[ir.Value, Type]) -> ir.Value | None:
    if is_standard(first, "Transpose") and is_standard(second, "Transpose"):
        there, back = attribute(first, "perm"), attribute(second, "perm")
        is_undone = there and back and [there[axis] for axis in back] == list(range(len(there)))
    elif is_standard(first, "Cast") and is_standard(second, "Cast"):
        dtype = first_input(first).dtype
        is_widened = dtype in _graph.HALF_TYPES and attribute(first, "to") == ir.DataType.FLOAT
        is_undone = is_widened and attribute(second, "to") == dtype
    else:
        grid = grid_of(first, "QuantizeLinear")
        is_undone = grid and grid == grid_of(second, "DequantizeLinear") == grids.get(
            first_input(first)
        )
        # A runtime finds its own integer layers by the DQ before them.
        is_undone = is_undone and all(
            is_standard(reader, "Slice", "Pad", "Concat", "Split", "Gather", "Reshape", "Transpose")
            for reader in second.outputs[0].consumers()
        )
    return first_input(first) if is_undone else None
