"""Gives a model back the shapes that its author declared, which inference replaces by its own."""

import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _graph
from convpack._rewriter.canonical.bodies import stacked_outputs
from convpack._rewriter.format.nodes import is_region

_DECLARED = "convpack.declared_shape"
_STACKED = "convpack.stacked_shapes"


class DeclaredShapes:
    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self._outputs = [(value.type, value.shape, value.doc_string) for value in graph.outputs]
        foreign = (node for node in graph.all_nodes() if node.domain != "" and not is_region(node))
        inputs = [value for each in model.graphs() for value in each.inputs]
        for value in (*inputs, *(value for node in foreign for value in node.outputs)):
            value.meta[_DECLARED] = value.shape
        _note_stacked_shapes(model)

    def restored(self, model: ir.Model) -> ir.Model:
        """A copy. A runtime infers the other shapes, but for those of what regions give."""
        model = model.clone()
        for graph in model.graphs():
            for value in _graph.values_of(graph):
                if _DECLARED in value.meta:
                    value.shape = value.meta[_DECLARED]
                elif is_region(value.producer()) and value.shape is not None:
                    value.shape = ir.Shape(_graph.static_dims(value))
                elif value.const_value is None:
                    value.shape = None
        for node in model.graph.all_nodes():
            stacked = zip(stacked_outputs(node), node.meta.get(_STACKED, ()), strict=False)
            for value, shape in stacked:
                value.shape = value.shape if shape is None else shape
        for value, (kind, shape, doc) in zip(model.graph.outputs, self._outputs, strict=True):
            value.type, value.shape, value.doc_string = kind or value.type, shape, doc
        return model


def _note_stacked_shapes(model: ir.Model) -> None:
    """A Loop that makes no turn shapes its empty results by what ONNX knows of its body's."""
    if not any(map(stacked_outputs, model.graph.all_nodes())):
        return
    inference = passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)
    inferred = inference(model.clone()).model
    for node, twin in zip(model.graph.all_nodes(), inferred.graph.all_nodes(), strict=True):
        if stacked := stacked_outputs(twin):
            node.meta[_STACKED] = [
                None if y.shape is None else ir.Shape(_graph.static_dims(y)) for y in stacked
            ]
