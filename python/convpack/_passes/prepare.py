"""Brings a model to the one form that the rules read: no functions of its own, constants as
initializers, and shapes inferred afresh."""

import contextlib
import math
from collections.abc import Iterator

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
import onnxscript.optimizer

from convpack import _graph
from convpack._errors import ConvpackError, first_line
from convpack._limits import LARGEST_FOLDED_CONSTANT
from convpack._operators import OPERATORS, is_fused, operator_of
from convpack._operators.base import DOMAIN, DOMAIN_VERSION

OLDEST_OPSET = 9
"""That the functions' bodies can be written in."""


def check_convpack_nodes(model: ir.Model) -> None:
    """Refuse a model that a later release rewrote, rather than misread it."""
    try:
        known = model.opset_imports.get(DOMAIN, DOMAIN_VERSION) <= DOMAIN_VERSION and all(
            node.op_type in OPERATORS and operator_of(node)
            for node in filter(is_fused, model.graph.all_nodes())
        )
    except TypeError:
        known = False
    if not known:
        raise ConvpackError("the model holds convpack operators that this release does not know")


def with_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy of the model, converted if its opset is older than `opset`."""
    model = model.clone()
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs. From IR 4 that would make them overridable.
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    passes.InlinePass(criteria=lambda function: function.domain != DOMAIN)(model)
    found = model.opset_imports.setdefault("", opset)
    if found >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except Exception as error:
        raise ConvpackError(
            f"this rewrite needs opset {opset}, and the model's opset {found} cannot be converted "
            f"({first_line(error)}): export it again with a newer one"
        ) from error
    converted = ir.from_proto(proto)
    for attribute in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
        setattr(converted, attribute, getattr(model, attribute))
    converted.metadata_props.update(model.metadata_props)
    for old, new in zip(model.graph.outputs, converted.graph.outputs, strict=True):
        new.shape = old.shape
    return converted


@contextlib.contextmanager
def interface_kept(model: ir.Model) -> Iterator[None]:
    """Hide from the passes what they must not rely on, and restore the declared interface after.

    That is the defaults of overridable inputs, sizes of -1, and the outputs' declared shapes.
    """
    graph = model.graph
    defaults = {value: value.const_value for value in graph.inputs if value.is_initializer()}
    declared = [
        (None if value.shape is None else value.shape.copy(), value.doc_string)
        for value in (*graph.inputs, *graph.outputs)
    ]
    for value in defaults:
        graph.initializers.pop(value.name or "")
        value.const_value = None
    for value in graph.inputs:
        if value.shape is not None:
            sizes = [None if isinstance(n, int) and n < 0 else n for n in value.shape]
            value.shape = ir.Shape(sizes)
    yield
    for value, tensor in defaults.items():
        value.const_value = tensor
        graph.register_initializer(value)
    for value, (shape, doc) in zip((*graph.inputs, *graph.outputs), declared, strict=True):
        value.shape, value.doc_string = shape, doc


def simplify(model: ir.Model) -> None:
    passes.NameFixPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _graph.remove_unused(model.graph.all_nodes())
    _forget_shapes(model)
    infer_shapes(model)
    folded = onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        input_size_limit=2**62,
        output_size_limit=LARGEST_FOLDED_CONSTANT,
        should_fold=_should_fold,
    )
    if folded.modified:
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        _graph.remove_unused(model.graph.all_nodes())
        infer_shapes(model)


def infer_shapes(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _forget_shapes(model: ir.Model) -> None:
    """Stored shapes are often stale, as when someone made only the input's batch dynamic."""
    for node in model.graph.all_nodes():
        if node.domain == "":
            for output in node.outputs:
                output.shape = None


def _should_fold(node: ir.Node) -> bool | None:
    # Runtimes fuse these with their neighbours, and folding would multiply the weights' size.
    if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
        return False
    # These can make far more than they read, and the folder would look only afterwards.
    if node.op_type in ("Expand", "Tile", "Range", "ConstantOfShape", "Pad", "OneHot", "Resize"):
        sizes = [math.inf if n is None else n for n in _graph.static_dims(node.outputs[0])]
        return node.outputs[0].shape is not None and math.prod(sizes) <= LARGEST_FOLDED_CONSTANT
    read = sum(x.const_value.size for x in _graph.present_inputs(node) if x.const_value is not None)
    written = math.prod(size or 1 for size in _graph.static_dims(node.outputs[0]))
    return None if written <= max(read, LARGEST_FOLDED_CONSTANT) else False


def tidy(model: ir.Model) -> None:
    _graph.remove_unused(model.graph.all_nodes())
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]
    # A weight that several convolutions shared was packed once for each.
    passes.DeduplicateHashedInitializersPass()(model)
