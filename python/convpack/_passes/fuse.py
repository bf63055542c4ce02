"""Applies the rules to every graph of a model. The new nodes are all channels-first."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._report import FusedNode, LeftNode, Report
from convpack._rules import ROUNDS
from convpack._rules.match import Match, Unsupported
from convpack._verify.snippet import isolate

# Convolutions that users would expect to be rewritten, so that the report should mention them.
_WITHOUT_RULE = {
    "ConvTranspose": "there is no kernel for it yet",
    "ConvInteger": "it is quantized",
    "QLinearConv": "it is quantized",
    "DeformConv": "there is no kernel for it",
}


@dataclass(frozen=True)
class Fusion:
    """A new node, and a model of just the nodes that it replaced."""

    node: ir.Node
    original: ir.Model
    image_names: list[str]
    """For each input of the node that is an image, the input of `original` that it was."""


class Fuser:
    def __init__(
        self, model: ir.Model, report: Report, skip: Sequence[str], rewrite_all: bool
    ) -> None:
        self._model, self._report = model, report
        self._skip, self._rewrite_all = skip, rewrite_all
        self._editor = _graph.Editor(model)

    def run(self) -> list[Fusion]:
        nodes = list(self._model.graph.all_nodes())
        for pattern in self._skip:
            if not any(_matches(node, pattern) for node in nodes):
                self._report.warnings.append(f"no node matches the pattern to skip, {pattern!r}")
        fusions = []
        for rules in ROUNDS:
            for node in nodes:
                if node.graph is None or node.domain != "" or node.op_type not in rules:
                    continue
                try:
                    match = rules[node.op_type](node, self._is_allowed)
                    if match is not None:
                        self._require_wanted(node, match)
                        fusions.append(self._replace(node, match))
                except Unsupported as reason:
                    self._leave(node, str(reason))
        for node in nodes:
            if node.graph is not None and node.op_type in _WITHOUT_RULE:
                self._leave(node, _WITHOUT_RULE[node.op_type])
        return fusions

    def _is_allowed(self, node: ir.Node) -> bool:
        return not any(_matches(node, pattern) for pattern in self._skip)

    def _require_wanted(self, node: ir.Node, match: Match) -> None:
        if not self._is_allowed(node):
            raise Unsupported("it matches --skip")
        if match.no_gain and not self._rewrite_all:
            raise Unsupported(f"{match.no_gain} (--all rewrites it)")

    def _leave(self, node: ir.Node, reason: str) -> None:
        self._report.left.append(LeftNode(node.name or "", node.op_type, reason))

    def _replace(self, anchor: ir.Node, match: Match) -> Fusion:
        graph, last, name = anchor.graph, match.nodes[-1], anchor.name or ""
        assert graph is not None
        images = [match.x] if match.residual is None else [match.x, match.residual]
        constants = [
            self._editor.initializer(graph, f"{name}/{role}", array)
            for role, array in zip(match.operator.CONSTANTS, match.constants, strict=True)
        ]
        old = last.outputs[0]
        # Past an operator that ONNX does not know, only the weights give the type.
        dtype = match.x.dtype or constants[0].dtype
        shape = old.shape or ir.Shape([None] * len(match.operator.y_layout))
        new = ir.val(old.name, dtype, shape, metadata_props=dict(old.metadata_props))
        original = isolate(match.nodes, self._model.opset_imports)
        node = match.operator.to_node([match.x, *constants, *images[1:]], new, name)

        # The residual may be computed after the anchor, but it is there before the last node.
        graph.insert_after(last, node)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(match.nodes, safe=True)
        replaced = tuple(replaced.op_type for replaced in match.nodes)
        self._report.fused.append(FusedNode(name, node.op_type, replaced))
        return Fusion(node, original, [image.name or "" for image in images])


def _matches(node: ir.Node, pattern: str) -> bool:
    name = node.name or ""
    return pattern in (name, node.op_type) or fnmatch.fnmatchcase(name, pattern)
