"""The nodes that the user names with --skip and --keep-fp32."""

import fnmatch
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import is_region, steps_of
from convpack._rewriter.format.steps import in_order
from convpack._rewriter.layers.layer import Layer


def named_nodes(
    model: ir.Model, patterns: Sequence[str], purpose: str, warnings: list[str]
) -> set[str]:
    """The names of the nodes, and of the steps of earlier regions, that match."""
    candidates = [(node.name or "", node.op_type) for node in model.graph.all_nodes()]
    for node in filter(is_region, model.graph.all_nodes()):
        candidates += [(step.name, "") for step in steps_of(node) if step.name]
    found: set[str] = set()
    for pattern in patterns:
        matches = [
            name
            for name, op_type in candidates
            if pattern in (name, op_type) or fnmatch.fnmatchcase(name, pattern)
        ]
        if not matches:
            warnings.append(f"no node matches the pattern to {purpose}, {pattern!r}")
        found.update(matches)
    return found


def computed_in_fp32(layers: Iterable[Layer]) -> set[str]:
    """The nodes of norms, softmaxes and attentions, which need no Cast to guard them."""
    return {
        node.name or ""
        for layer in layers
        if any(s.kind in ("norm", "softmax", "attention") for s in in_order(layer.outputs.values()))
        for node in layer.nodes
    }


def guarded_by_casts(nodes: Iterable[ir.Node]) -> set[str]:
    """The nodes for which the model's author asked for fp32, as `x.float()` before a norm does."""
    found = set()
    for node in nodes:
        source = _graph.first_input(node).dtype if _graph.is_standard(node, "Cast") else None
        if source in _graph.FLOAT_TYPES and _graph.attribute(node, "to") == ir.DataType.FLOAT:
            # In an fp32 model, the Cast back to the model's type looks the same.
            readers = node.outputs[0].consumers()
            is_fp32 = source == ir.DataType.FLOAT
            found |= {x.name or "" for x in readers if not (is_fp32 and _has_weights(x))}
    return found


def _has_weights(node: ir.Node) -> bool:
    if _graph.is_standard(node, "MatMul"):
        return any(map(_graph.is_constant, _graph.present_inputs(node)))
    return _graph.is_standard(node, "Conv", "ConvTranspose", "Gemm")
