"""Copies of a model that give other tensors than its outputs, even from inside its regions."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import draft, is_draft, steps_of
from convpack._rewriter.format.steps import Step, output_step


def within_reach(model: ir.Model, names: Iterable[str]) -> list[str]:
    """Those of the user's tensors that `probing` can give."""
    held = {value.name for value in _graph.values_of(model.graph)}
    held.update(name for node in filter(is_draft, model.graph) for name in _floats(node))
    return [name for name in names if name in held]


def probing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy that gives the named values and nothing else."""
    model = model.clone()
    values = {value.name: value for value in _graph.values_of(model.graph)}
    missing = set(names) - values.keys()
    for node in list(filter(is_draft, model.graph)) if missing else ():
        inner = {name: step for name, step in _floats(node).items() if name in missing}
        outputs = [_graph.twin(value) for value in node.outputs]
        outputs += [ir.val(name, step.type.dtype) for name, step in inner.items()]
        steps = [*steps_of(node), *map(output_step, inner.values())]
        new = draft(steps, _graph.present_inputs(node), outputs, node.name)
        model.graph.insert_after(node, new)
        for old, twin in zip(node.outputs, outputs, strict=False):
            old.replace_all_uses_with(twin, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
        values |= {value.name: value for value in outputs}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    _graph.remove_unused(model.graph.all_nodes())
    return model


def _floats(region: ir.Node) -> dict[str, Step]:
    steps = steps_of(region)
    return {s.result: s for s in steps if s.result and s.type.dtype in _graph.FLOAT_TYPES}
