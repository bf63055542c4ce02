"""Nodes that a runtime fuses into one kernel, and that would be several steps here."""

from collections.abc import Iterable

import onnx_ir as ir

from convpack import _graph
from convpack._graph import first_input, is_standard


def fused_by_runtime(nodes: Iterable[ir.Node]) -> dict[ir.Node, str]:
    """With the reason to leave each."""
    found: dict[ir.Node, str] = {}
    for node in nodes:
        if is_standard(node, "ReduceMean"):
            found |= dict.fromkeys(
                _written_norm(node), "the runtime fuses the norm that it is part of"
            )
        elif is_standard(node, "Softmax") and _weighs_values(node):
            found[node] = "the runtime is as fast on the softmax of an attention"
    return found


def _is_square(node: ir.Node) -> bool:
    exponent = _graph.constant(node.inputs[1]) if is_standard(node, "Pow") else None
    if exponent is not None:
        return exponent.size == 1 and exponent.item() == 2
    return is_standard(node, "Mul") and node.inputs[0] is node.inputs[1]


def _written_norm(variance: ir.Node) -> list[ir.Node]:
    """[ReduceMean -> Sub] -> square -> ReduceMean -> Add -> Sqrt -> Div -> [Mul -> Add]"""
    square = first_input(variance).producer()
    if square is None or not _is_square(square):
        return []
    nodes = [square, variance]
    for kinds in (("Add",), ("Sqrt",), ("Reciprocal", "Div"), ("Mul",), ("Mul",), ("Add",)):
        reader = _graph.sole_consumer(nodes[-1].outputs[0])
        if reader is not None and is_standard(reader, *kinds):
            if reader.op_type != "Add" or any(
                map(_graph.is_constant, _graph.present_inputs(reader))
            ):
                nodes.append(reader)
    if not any(node.op_type == "Sqrt" for node in nodes):
        return []
    centring = first_input(square).producer()
    if centring is not None and is_standard(centring, "Sub"):
        mean = _graph.present_inputs(centring)[1].producer()
        nodes += [mean, centring] if mean is not None and is_standard(mean, "ReduceMean") else []
    return nodes


def _weighs_values(softmax: ir.Node) -> bool:
    values = [softmax.outputs[0]]
    for value in values:
        for reader in value.consumers():
            if is_standard(reader, "Cast", "Where", "Reshape", "Transpose") and len(values) < 8:
                values.append(reader.outputs[0])
            elif is_standard(reader, "MatMul", "Einsum"):
                return not any(map(_graph.is_constant, _graph.present_inputs(reader)))
    return False
