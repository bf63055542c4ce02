"""Checks each new node against the nodes that it replaced, on random input of its own.

This reaches every node, in any branch or loop and whatever the model's inputs are, and no later
layer can hide a mistake.
"""

import shlex

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._operators import operator_of
from convpack._operators.base import Operator, channels_first, permutation
from convpack._operators.functions import embed_functions
from convpack._operators.window import WithWindow
from convpack._passes.fuse import Fusion
from convpack._verify.compare import relative_error, rounding_noise
from convpack._verify.evaluate import CannotRun, evaluate, widened
from convpack._verify.snippet import isolate

TOLERANCE = 1e-4


def verify_node(fusion: Fusion) -> float:
    node = fusion.node
    operator = operator_of(node)
    original = _with_open_inputs(fusion.original)
    rewritten = isolate([node], fusion.original.opset_imports)
    embed_functions(rewritten)
    rewritten = _with_open_inputs(rewritten)

    generator = np.random.default_rng(0)
    x_name, *residual_names = fusion.image_names
    images = {x_name: generator.standard_normal(_sample_shape(operator), np.float32)}
    try:
        for name in set(residual_names) - {x_name}:
            # A first run, with a residual that broadcasts, tells the shape of a full one.
            images[name] = np.zeros([1] * len(operator.y_layout), np.float32)
            shape = evaluate(original, [images])[0][0].shape
            images[name] = generator.standard_normal(shape, np.float32)
        expected = evaluate(original, [images])[0][0]
        actual = evaluate(rewritten, [_in_node_layouts(fusion, images)])[0][0]
    except CannotRun as error:
        raise _failure(node, f"it cannot be run ({error})") from error
    to_first = permutation(operator.y_layout, channels_first(len(operator.y_layout)))
    error_found = relative_error(expected, actual.transpose(to_first))
    if error_found > TOLERANCE and error_found > rounding_noise(original, images, [expected])[0]:
        raise _failure(node, f"it is off by {error_found:.1e} of the largest value")
    return error_found


def _failure(node: ir.Node, problem: str) -> ConvpackError:
    return ConvpackError(
        f"verification failed at node {node.name!r}: {problem}. "
        f"--skip {shlex.quote(node.name or '')} leaves it as it is"
    )


def _with_open_inputs(model: ir.Model) -> ir.Model:
    model = widened(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), None
    return model


def _sample_shape(operator: Operator) -> list[int]:
    """Small, with room for a few windows, and with no two axes alike."""
    sizes = [7, 10][: len(operator.x_layout) - 2]
    if isinstance(operator, WithWindow):
        reaches = zip(sizes, operator.spans(), operator.strides, strict=True)
        sizes = [max(size, span + stride + size // 2) for size, span, stride in reaches]
    return [2, getattr(operator, "channels", 3), *sizes]


def _in_node_layouts(fusion: Fusion, images: dict[str, Array]) -> dict[str, Array]:
    operator, feeds = operator_of(fusion.node), {}
    inputs = operator.layout_attributes().items()
    for (index, attribute), name in zip(inputs, fusion.image_names, strict=True):
        value, layout = fusion.node.inputs[index], getattr(operator, attribute)
        assert value is not None and not _graph.is_constant(value)
        order = permutation(channels_first(len(layout)), layout)
        feeds[value.name or ""] = np.ascontiguousarray(images[name].transpose(order))
    return feeds
