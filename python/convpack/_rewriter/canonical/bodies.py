"""What a rewrite must respect in the bodies of control flow."""

from collections.abc import Iterator

import onnx_ir as ir

from convpack import _graph

_FIRST_OPSET_WITHOUT_BATCHES = 9


def has_batched_scan(model: ir.Model) -> bool:
    """The first Scan has a batch axis, which ONNX's converter drops from the shapes alone."""
    opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx"))
    return (opset or _FIRST_OPSET_WITHOUT_BATCHES) < _FIRST_OPSET_WITHOUT_BATCHES and any(
        _graph.is_standard(node, "Scan") for node in _graph.nodes_with_functions(model)
    )


def states(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value, ir.Value]]:
    """Of a Loop: what each starts as, what the body reads, and what the body makes of it."""
    if _graph.is_standard(node, "Loop"):
        body = _graph.attribute(node, "body")
        yield from zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)


def stacked_outputs(node: ir.Node) -> list[ir.Value]:
    """Those of a Loop's body that are gathered from every turn."""
    if not _graph.is_standard(node, "Loop"):
        return []
    body = _graph.attribute(node, "body")
    return list(body.outputs[len(body.inputs) - 1 :])


def ranks_differ(a: ir.Value | None, b: ir.Value) -> bool:
    return a is not None and len({_graph.rank(a), _graph.rank(b)} - {None}) > 1


def nodes_to_leave(model: ir.Model) -> dict[ir.Node, str]:
    """With their reasons, once shapes are inferred."""
    found: dict[ir.Node, str] = {}
    for node in model.graph.all_nodes():
        if _graph.is_standard(node, "SequenceMap"):
            # ONNX Runtime expands it to a Loop, and loses the types of a region's outputs.
            reason = "ONNX Runtime cannot load a region inside a SequenceMap"
        elif any(ranks_differ(state, last) for _, state, last in states(node)):
            reason = "the state of its Loop changes its rank"
        else:
            continue
        found |= dict.fromkeys(_graph.with_inner_nodes(node)[1:], reason)
    return found
