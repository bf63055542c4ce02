"""Copies of a model that compute in fp32."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.verify.evaluate import LARGE_TENSOR


def with_true_rounding(model: ir.Model) -> ir.Model:
    """Widened, but each tensor of a half type is still rounded to it.

    ONNX Runtime's CPU provider carries fp32 from one fp16 node to the next, which hides overflow.
    """
    halves = {
        value.name or "": value.dtype
        for node in model.graph.all_nodes()
        for value in node.outputs
        if value.dtype
        and value.dtype in _graph.HALF_TYPES
        and isinstance(value.type, ir.TensorType)
    }
    model = widened(model)
    round_after(model, halves)
    return model


def round_after(model: ir.Model, halves: Mapping[str, ir.DataType]) -> None:
    """Rounds those results of a widened model to their types."""
    editor = _graph.Editor(model)
    for node in list(model.graph.all_nodes()):
        for value in (value for value in node.outputs if value.name and value.name in halves):
            assert node.graph is not None
            rounded, dtype = _graph.twin(value), halves[value.name or ""]
            value.name = editor.name(f"{value.name}/exact")
            value.replace_all_uses_with(rounded, replace_graph_outputs=True)
            there = editor.node(
                "Cast", [value], editor.name(f"{value.name}/half"), dtype, None, to=dtype
            )
            back = ir.node("Cast", there.outputs, {"to": ir.DataType.FLOAT}, outputs=[rounded])
            back.name = editor.name(f"{there.name}/back")
            node.graph.insert_after(node, [there, back])


def widened(model: ir.Model) -> ir.Model:
    """A copy that computes in fp32 wherever the model has a half type.

    Rounding to a half type would drown a small mistake. Rewriting keeps weights bit for bit, so
    in fp32 a half-precision model must agree with its rewrite as closely as any other.
    """
    model = model.clone()
    spared = _cast_at_each_use(model)
    for graph in model.graphs():
        for value in (value for value in _graph.values_of(graph) if value not in spared):
            if value.type is not None and value.dtype in _graph.HALF_TYPES:
                value.type = _widened_type(value.type)
            if value.const_value is not None:
                value.const_value = _widened_tensor(value.const_value)
    for node in _graph.nodes_with_functions(model):
        for name, found in list(node.attributes.items()):
            if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                node.attributes[name] = ir.AttrTensor(name, _widened_tensor(found.as_tensor()))
            elif name in ("to", "dtype", "output_dtype") and found.value in _graph.HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    quantized = [n for n in model.graph.all_nodes() if n.op_type in ("QLinearConv", "QGemm")]
    if quantized:
        editor = _graph.Editor(model)
        for node in quantized:
            _make_weights_unsigned(node, editor)
    return model


def _cast_at_each_use(model: ir.Model) -> set[ir.Value]:
    """Large fp16 weights, so that only a few of them are in fp32 at a time."""
    weights = [
        value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and _graph.is_constant(value)
        if tensor.dtype == ir.DataType.FLOAT16 and tensor.size >= LARGE_TENSOR
        if not value.is_graph_output()
    ]
    editor = _graph.Editor(model) if weights else None
    for value in weights:
        for reader, index in value.uses():
            assert editor is not None and reader.graph is not None
            name, wide = editor.name(f"{value.name}/wide"), ir.DataType.FLOAT
            cast = editor.node("Cast", [value], name, wide, value.shape, to=wide)
            reader.graph.insert_before(reader, cast)
            reader.replace_input_with(index, cast.outputs[0])
    return set(weights)


def _make_weights_unsigned(node: ir.Node, editor: _graph.Editor) -> None:
    """On an x86 without VNNI, ONNX Runtime saturates pairs of uint8 by int8 products at 16 bits."""
    x_zero, weights, _, zero = (
        _graph.constant(_graph.input_at(node, index)) for index in range(2, 6)
    )
    if x_zero is None or weights is None or zero is None:
        return
    if x_zero.dtype == np.uint8 and weights.dtype == np.int8:
        for index, array in ((3, weights), (5, zero)):
            shifted = (array.astype(np.int16) + 128).astype(np.uint8)
            node.replace_input_with(index, editor.initializer(node.graph, "unsigned", shifted))


def _widened_type(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_widened_type(kind.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def _widened_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype not in _graph.HALF_TYPES:
        return tensor
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
        ir.DataType.FLOAT,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )
