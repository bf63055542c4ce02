"""Gives a model the types that were chosen. Regions convert at their own edges, with no Cast."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import draft, is_region, regions, steps_of
from convpack._rewriter.format.steps import (
    CORES,
    FACTORS,
    Step,
    StepList,
    Type,
    constant_step,
    output_step,
)
from convpack._rewriter.precision.choice import Choice, choose
from convpack._rewriter.precision.operations import Operation, Operations, lowered_ports

STANDS_FOR = "convpack.stands_for"
"""In a half value's `meta`: the name of the user's tensor."""


@dataclass(frozen=True)
class Lowered:
    model: ir.Model | None
    """None if no product changes its type."""
    refused: Mapping[str, str]
    culprits: Mapping[str, str]
    """For each tensor, the nearest node that it depends on and that was lowered."""


def lower(
    model: ir.Model, target: ir.DataType, kept: Collection[str], ranges: Mapping[str, float]
) -> Lowered:
    model = model.clone()
    operations = Operations(model)
    choice = choose(operations, target, kept, ranges)
    if not any(
        (key.get("w", key["x"]).type.dtype if isinstance(key, Step) else op.dtype) != target
        for key, op in operations.of.items()
        if op in choice.products
    ):
        return Lowered(None, choice.refused, {})
    lowering = _Lowering(model, target, operations, choice)
    for graph in list(model.graphs())[::-1]:
        lowering.run(graph)
    _graph.remove_unused(model.graph.all_nodes())
    for node in reversed(regions(model)):
        _drop_unused_outputs(node, lowering.lowered)
    _graph.remove_unused(model.graph.all_nodes())
    _graph.remove_unused_initializers(model)
    return Lowered(model, choice.refused, _culprits(operations, choice))


def _culprits(operations: Operations, choice: Choice) -> dict[str, str]:
    nearest: dict[Operation, str] = {}
    for op in operations.of.values():
        is_lowered = op in choice.products or (op in choice.stored and op.role != "view")
        earlier = (nearest[source] for source in op.sources if source in nearest)
        if name := op.name if is_lowered else next(earlier, None):
            nearest[op] = name
    return {result: name for op, name in nearest.items() for result in op.results}


class _Lowering:
    def __init__(
        self, model: ir.Model, target: ir.DataType, operations: Operations, choice: Choice
    ) -> None:
        self._target, self._operations, self._choice = target, operations, choice
        self._editor = _graph.Editor(model)
        self.lowered: set[Step] = set()
        self._weights: dict[Step, Step] = {}
        self._halves: dict[ir.Value, ir.Value] = {}
        self._stored_in_half: set[ir.Value] = set()

    def run(self, graph: ir.Graph) -> None:
        """Each lowered value keeps a form in its old type too, which goes if nothing reads it."""
        self._halves.clear()
        self._stored_in_half.clear()
        for node in list(graph):
            if is_region(node):
                self._lower_region(graph, node)
            elif _graph.reads_sizes(node):
                node.replace_input_with(0, self._as_stored(_graph.first_input(node)))
            elif (
                op := self._operations.of[node]
            ) in self._choice.stored and op.dtype != self._target:
                self._lower_node(graph, node)

    def _as_stored(self, value: ir.Value) -> ir.Value:
        return self._halves[value] if value in self._stored_in_half else value

    def _half_like(self, value: ir.Value) -> ir.Value:
        name = self._editor.name(f"{value.name}/{self._target.short_name()}")
        half = ir.val(name, self._target, value.shape)
        half.meta[STANDS_FOR] = value.name
        return half

    def _cast(self, x: ir.Value, y: ir.Value) -> ir.Node:
        assert y.dtype is not None
        name = self._editor.name(f"{y.name}/Cast")
        return ir.node("Cast", [x], {"to": y.dtype}, outputs=[y], name=name)

    def _in_half(self, graph: ir.Graph, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in self._halves:
            half = self._halves[value] = self._half_like(value)
            if (array := _graph.constant(value)) is None:
                graph.insert_before(reader, self._cast(value, half))
            else:
                half.const_value = ir.Tensor(array.astype(self._target.numpy()))
                graph.register_initializer(half)
        return self._halves[value]

    def _lower_node(self, graph: ir.Graph, node: ir.Node) -> None:
        inputs, dtype = list(node.inputs), node.outputs[0].dtype
        for port in lowered_ports(node):
            if (value := inputs[port]) is not None and value.dtype == dtype:
                inputs[port] = self._in_half(graph, value, node)
        olds = [_graph.twin(value) for value in node.outputs]
        # A norm's further outputs are statistics, in a type of their own.
        changes = [
            value.dtype == dtype and (node.op_type in ("Split", "Attention") or not i)
            for i, value in enumerate(olds)
        ]
        news = [
            self._half_like(y) if change else y for y, change in zip(olds, changes, strict=True)
        ]
        attributes = list(node.attributes.values())
        new = ir.Node("", node.op_type, inputs, attributes, outputs=news, name=node.name)
        pairs = [(half, old) for half, old in zip(news, olds, strict=True) if half is not old]
        self._swap(graph, node, [new, *(self._cast(*pair) for pair in pairs)], olds)
        self._halves |= {old: half for half, old in pairs}
        self._stored_in_half.update(old for _, old in pairs)

    def _swap(
        self, graph: ir.Graph, old: ir.Node, new: list[ir.Node], values: list[ir.Value]
    ) -> None:
        graph.insert_after(old, new)
        for before, after in zip(old.outputs, values, strict=True):
            before.replace_all_uses_with(after, replace_graph_outputs=True)
        graph.remove(old, safe=True)

    def _lower_region(self, graph: ir.Graph, node: ir.Node) -> None:
        inputs = [self._as_stored(value) for value in _graph.present_inputs(node)]
        given, olds = iter(inputs), [_graph.twin(value) for value in node.outputs]
        steps, copies, results = StepList(), dict[Step, Step](), []
        for step in steps_of(node):
            if step.kind == "output":
                results.append((copies[step["x"]], step.type))
            elif step.kind == "constant":
                copies[step] = steps.add(step)
            else:
                copy = step.reading(copies.__getitem__)
                if step.kind == "input" and next(given).dtype == self._target:
                    copy.type = Type(self._target)
                self._lower_step(step, copy, steps)
                copies[step] = steps.add(copy)
        outputs = []
        for old, (result, kind) in zip(olds, results, strict=True):
            forms = [(old, kind)]
            if old.dtype in _graph.FLOAT_TYPES and old.dtype != self._target:
                self._halves[old] = self._half_like(old)
                forms.append((self._halves[old], Type(self._target)))
                if result.type.dtype == self._target:
                    self._stored_in_half.add(old)
            for value, form in forms:
                steps.add(output_step(steps.converted(result, form)))
                outputs.append(value)
        self._swap(graph, node, [draft(steps.finished(), inputs, outputs, node.name)], olds)

    def _lower_step(self, step: Step, copy: Step, steps: StepList) -> None:
        op = self._operations.of.get(step)
        if op in self._choice.products and step.kind in FACTORS:
            steps.convert_factors(copy, Type(self._target))
            if step["x"].type.dtype != self._target:
                copy.settings.pop("in", None)
        elif op in self._choice.products and step["w"].type.dtype != self._target:
            if step["w"] not in self._weights:
                self._weights[step["w"]] = constant_step(
                    step["w"].data.astype(self._target.numpy())
                )
            copy.settings["w"] = steps.add(self._weights[step["w"]])
            copy.settings.pop("in", None)
        if op in self._choice.stored and step.type.dtype != self._target:
            self.lowered.add(copy)
            copy.type = Type(self._target)
            copy.settings.pop("in", None)


def _drop_unused_outputs(node: ir.Node, lowered: Collection[Step]) -> None:
    """A lowered core whose result is then only widened again gives fp32 itself."""
    old, steps = steps_of(node), StepList()
    ends = dict(zip((step for step in old if step.kind == "output"), node.outputs, strict=True))
    used = {step: value for step, value in ends.items() if value.uses() or value.is_graph_output()}
    for step in old:
        if step.kind != "output" or step in used:
            steps.add(step)
    needed = steps.finished()
    readers = Counter(source for step in needed for source in step.reads())
    for step in list(used):
        source = step["x"].copied()
        if (
            source is None
            or source.kind not in CORES
            or (readers[source], readers[step["x"]]) != (1, 1)
        ):
            continue
        if source in lowered and step.type == Type(ir.DataType.FLOAT):
            source.type, step.settings["x"] = step.type, source
    outputs = [_graph.twin(value) for value in used.values()]
    new = draft(steps.finished(), _graph.present_inputs(node), outputs, node.name)
    assert node.graph is not None
    node.graph.insert_after(node, new)
    for before, after in zip(used.values(), outputs, strict=True):
        after.meta.update(before.meta)
        before.replace_all_uses_with(after, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
