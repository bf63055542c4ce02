"""A model with drafts, in a form that runs on standard operators."""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import regions, steps_of, written
from convpack._rewriter.format.steps import CORES, Step
from convpack._rewriter.format.weights import FLAT_TYPES
from convpack._rewriter.function.steps import FunctionWriter
from convpack._rewriter.precision.lower import STANDS_FOR
from convpack._rewriter.verify.evaluate import is_large


def runnable(model: ir.Model) -> ir.Model:
    """As it will be written, unless it is large: joining and splitting weights copies them."""
    stored = written(model)
    return inlined(model)[0] if is_large(stored) else stored


def inlined(model: ir.Model) -> tuple[ir.Model, dict[str, ir.Value]]:
    """A copy in standard nodes, and the main graph's floats in order, by the user's names."""
    model = model.clone()
    editor, order = _graph.Editor(model), list(model.graph)
    results = {node: _inline(model, node, editor) for node in regions(model)}
    named = [(value.name or "", value) for value in model.graph.inputs]
    for node in order:
        own = ((y.meta.get(STANDS_FOR, y.name), y) for y in node.outputs)
        named += results.get(node, own)
    floats: dict[str, ir.Value] = {}
    for name, value in named:
        if name and value.dtype in _graph.FLOAT_TYPES and isinstance(value.type, ir.TensorType):
            floats.setdefault(name, value)
    return model, floats


def _inline(model: ir.Model, node: ir.Node, editor: _graph.Editor) -> list[tuple[str, ir.Value]]:
    """Gives the results of its cores."""
    steps, graph = steps_of(node), node.graph
    assert graph is not None
    writer = FunctionWriter(steps, model.opset_imports[""], editor.name(f"{node.name}/inlined."))
    stored, types = writer.tensors.stored, writer.body.types
    for step in (step for step in steps if step.kind == "constant"):
        stored[step] = editor.initializer(model.graph, f"{node.name}/weights", _unpacked(step))
        types[stored[step]] = stored[step].dtype or step.type.dtype
    results = writer.write([None] * len(FLAT_TYPES), _graph.present_inputs(node))
    for value in (value for inner in writer.body.nodes for value in inner.outputs):
        value.dtype = types[value]
    graph.insert_before(node, writer.body.nodes)
    for old, result in zip(node.outputs, results, strict=True):
        end = ir.node("Identity", [result], outputs=[_graph.twin(old)], name=editor.name("end"))
        graph.insert_before(node, end)
        old.replace_all_uses_with(end.outputs[0], replace_graph_outputs=True)
    graph.remove(node, safe=True)
    return [(step.result, stored[step]) for step in steps if step.kind in CORES and step.result]


def _unpacked(constant: Step) -> _graph.Array:
    is_packed = constant.type.dtype in _graph.PACKED_TYPES
    return constant.data.astype(np.int8) if is_packed else constant.data
