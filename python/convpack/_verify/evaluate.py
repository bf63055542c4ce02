"""Runs a model on standard operators alone."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx.reference
import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _files, _graph, _runtime
from convpack._errors import first_line
from convpack._graph import Array

Feeds = Mapping[str, Array]

# Through a file, the weights exist once less in each of protobuf, Python and the runtime.
_LARGEST_IN_MEMORY = 2**26


class CannotRun(Exception):
    pass


@contextlib.contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | Path]:
    """The model in a form that ONNX Runtime loads, whatever its size."""
    if _files.weight_bytes(model) < _LARGEST_IN_MEMORY:
        yield ir.to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory() as scratch:
        ir.save(
            model, Path(scratch, "model.onnx"), external_data="weights", size_threshold_bytes=2**16
        )
        yield Path(scratch, "model.onnx")


def evaluate(model: ir.Model, runs: Sequence[Feeds]) -> list[list[Array]]:
    """The outputs for each set of inputs."""
    try:
        run = _with_onnxruntime if _runtime.is_installed() else _with_reference
        return run(model, runs)
    except MemoryError:
        raise
    except Exception as error:
        raise CannotRun(first_line(error)) from error


def _with_onnxruntime(model: ir.Model, runs: Sequence[Feeds]) -> list[list[Array]]:
    runtime = _runtime.import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with serialized(model) as source:
        session = runtime.InferenceSession(source, options, [_runtime.CPU], enable_fallback=False)
        return [session.run(None, dict(feeds)) for feeds in runs]


def _with_reference(model: ir.Model, runs: Sequence[Feeds]) -> list[list[Array]]:
    # The reference evaluator does not tell overloads apart.
    model = model.clone()
    passes.InlinePass()(model)
    model.functions.clear()
    evaluator = onnx.reference.ReferenceEvaluator(ir.to_proto(model))
    with np.errstate(all="ignore"):
        return [[np.asarray(y) for y in evaluator.run(None, dict(feeds))] for feeds in runs]


def widened(model: ir.Model) -> ir.Model:
    """A copy that computes in fp32 wherever the model has a half type.

    Rounding to a half type would drown a small mistake. Rewriting keeps weights bit for bit, so
    in fp32 a half-precision model must agree with its rewrite as closely as any other.
    """
    model = model.clone()
    for graph in model.graphs():
        for value in _graph.values_of(graph):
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
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
