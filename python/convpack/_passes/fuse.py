"""Applies the rules and the merges to every graph of a model. Neither changes a layout."""

import fnmatch
import functools
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from convpack import _graph, _rules
from convpack._merges import MERGES, try_merge
from convpack._operators import is_fused, is_quantized, operator_of
from convpack._operators.base import DOMAIN, DOMAIN_VERSION, is_table
from convpack._passes import quantization, requantization
from convpack._passes.precision import fits
from convpack._passes.prepare import infer_shapes
from convpack._passes.tensorrt import OPERATORS_WORTH_A_PLUGIN
from convpack._report import FusedNode, LeftNode, Report
from convpack._rules.match import Match, Rule, Unsupported
from convpack._verify.nodes import Replacement
from convpack._verify.snippet import isolate

# Convolutions that users would expect to be rewritten, so that the report should mention them.
_WITHOUT_RULE = {
    "ConvInteger": "it is quantized dynamically",
    "QLinearConv": "its weights are not symmetric constants, or its input and output types differ",
    "DeformConv": "there is no kernel for it",
}
_NOT_IN_TENSORRT = (*_graph.PACKED_TYPES, ir.DataType.INT16, ir.DataType.UINT16)
_SKIPPED = "it matches --skip"


class Fuser:
    _editor: _graph.Editor  # `run` makes it, after the passes that add names with their own.

    def __init__(
        self,
        model: ir.Model,
        report: Report,
        skip: Sequence[str],
        rewrite_all: bool,
        for_tensorrt: bool,
    ) -> None:
        self._model, self._report = model, report
        self._skip, self._rewrite_all, self._for_tensorrt = skip, rewrite_all, for_tensorrt
        self._left: dict[ir.Node, LeftNode] = {}  # Several rules may turn one node down.
        self.new_nodes: dict[ir.Node, FusedNode] = {}
        self.replacements: list[Replacement] = []

    def run(self) -> None:
        model = self._model
        for pattern in self._skip:
            if not any(_matches(node, pattern) for node in model.graph.all_nodes()):
                self._report.warnings.append(f"no node matches the pattern to skip, {pattern!r}")
        if quantization.expand_operators(model, self._is_allowed):
            infer_shapes(model)
        if not self._for_tensorrt:  # It takes no uint8, and reads each rounding for itself.
            quantization.prefer_unsigned(model)
            requantization.drop_idle_roundings(model, self._is_allowed)
        self._editor = _graph.Editor(model)
        nodes = list(model.graph.all_nodes())
        self._apply(_rules.shift_rules(model), nodes)
        if self.new_nodes:
            infer_shapes(model)  # A shift's slices often hid the shapes after them.
        if not self._for_tensorrt or self._rewrite_all:
            requantization.quantize_before_shifts(model, self._is_allowed, self._editor)
        if not self._for_tensorrt:
            requantization.pad_first_layers(model, self._is_allowed, self._editor)
        for rules in _rules.fusion_rounds(self._for_tensorrt):
            self._apply(rules, nodes)
        for node in nodes:
            if node.graph is not None and node.op_type in _WITHOUT_RULE:
                self._leave(
                    node, _WITHOUT_RULE[node.op_type] if self._is_allowed(node) else _SKIPPED
                )
        self._report.left += self._left.values()

    def merge(self, lowered_to: ir.DataType | None, without: Collection[str]) -> None:
        """Join new nodes that will compute in 16 bits. Their layouts must be settled."""

        def is_allowed(node: ir.Node) -> bool:
            if not is_fused(node):
                return self._is_allowed(node)
            dtype = lowered_to or node.outputs[0].dtype
            if (
                node not in self.new_nodes
                or is_quantized(node)
                or dtype is None
                or dtype not in _graph.HALF_TYPES
            ):
                return False
            inputs = zip(operator_of(node).input_names(), node.inputs, strict=True)
            return lowered_to is None or all(is_table(name) or fits(x, dtype) for name, x in inputs)

        self._editor = _graph.Editor(self._model)  # Other passes have taken names since.
        mergeable = functools.cache(is_allowed)
        for merge in (merge for name, merge in MERGES.items() if name not in without):
            for node in list(self.new_nodes):
                if node.graph is not None and (match := try_merge(merge, node, mergeable)):
                    self._replace(node, match)

    def _apply(self, rules: Mapping[str, Rule], nodes: list[ir.Node]) -> None:
        for node in nodes:
            if node.graph is None or node.domain != "" or node.op_type not in rules:
                continue
            try:
                match = rules[node.op_type](node, self._is_allowed)
                if match is not None:
                    self._require_wanted(match)
                    self._replace(node if node in match.nodes else match.nodes[-1], match)
            except Unsupported as reason:
                self._leave(node, str(reason))

    def _is_allowed(self, node: ir.Node) -> bool:
        return not any(_matches(node, pattern) for pattern in self._skip)

    def _require_wanted(self, match: Match) -> None:
        if not all(map(self._is_allowed, match.nodes)):
            raise Unsupported(_SKIPPED)
        if self._for_tensorrt and match.x.dtype in _NOT_IN_TENSORRT:
            raise Unsupported("TensorRT passes no such integers to a plugin")
        no_gain = match.no_gain
        if self._for_tensorrt and type(match.operator).__name__ not in OPERATORS_WORTH_A_PLUGIN:
            no_gain = "TensorRT has its own fused kernels for it"
        if no_gain and not self._rewrite_all:
            raise Unsupported(f"{no_gain} (--all rewrites it)")

    def _leave(self, node: ir.Node, reason: str) -> None:
        self._left[node] = LeftNode(node.name or "", node.op_type, reason)

    def _replace(self, anchor: ir.Node, match: Match) -> None:
        last, name, opsets = match.nodes[-1], anchor.name or "", self._model.opset_imports
        graph, old = last.graph, last.outputs[0]
        assert graph is not None
        inputs = [match.x] + [
            self._editor.initializer(graph, f"{name}/{role}", array)
            for role, array in zip(match.operator.CONSTANTS, match.constants, strict=True)
        ]
        inputs += [*match.sides, *([] if match.residual is None else [match.residual])]
        # Past an operator that ONNX does not know, only the weights give the type.
        dtype = match.dtype or match.x.dtype or inputs[1].dtype
        shape = match.output_shape or old.shape or ir.Shape([None] * len(match.operator.y_layout))
        new = ir.val(old.name, dtype, shape.copy(), metadata_props=dict(old.metadata_props))
        node = match.operator.to_node(inputs, new, name)

        shapes = {value.name: sizes for value, sizes in (match.shapes or {}).items()}
        before, after = isolate(match.nodes, opsets), isolate([node], opsets)
        self.replacements.append(Replacement(name, before, after, [match.operator], shapes))

        # The residual may be computed after the anchor, but it is there before the last node.
        graph.insert_after(last, node)
        opsets[DOMAIN] = DOMAIN_VERSION
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = self._editor.name(f"{old.name}/unused")
        replaced: list[str] = []
        for gone in _graph.remove_unused(match.nodes):
            earlier = self.new_nodes.pop(gone, None)
            replaced += earlier.replaced if earlier else [gone.op_type]
        if anchor.graph is not None:  # Another of its outputs is still read.
            node.name = name = self._editor.name(name)
        self.new_nodes[node] = FusedNode(name, node.op_type, tuple(replaced))


def _matches(node: ir.Node, pattern: str) -> bool:
    name = node.name or ""
    return pattern in (name, node.op_type) or fnmatch.fnmatchcase(name, pattern)
