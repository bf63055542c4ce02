"""The nodes that the user names with --skip and --keep-fp32."""

import fnmatch
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import is_region, steps_of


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


def guarded_by_casts(nodes: Iterable[ir.Node]) -> set[str]:
    """The nodes for which the model's author asked for fp32, as `x.float()` before a norm does."""
    found = set()
    for node in nodes:
        source = _graph.first_input(node).dtype if _graph.is_standard(node, "Cast") else None
        if source in _graph.FLOAT_TYPES and _graph.attribute(node, "to") == ir.DataType.FLOAT:
            # In an fp32 model, the Cast back to the model's type looks the same.
            products = (
                ("Conv", "ConvTranspose", "Gemm", "MatMul") if source == ir.DataType.FLOAT else ()
            )
            readers = node.outputs[0].consumers()
            found |= {reader.name or "" for reader in readers if reader.op_type not in products}
    return found
