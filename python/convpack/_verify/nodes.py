"""Checks each new node against the nodes that it replaced, on random input of its own.

This reaches every node, in any branch or loop and whatever the model's inputs are, and no later
layer can hide a mistake.
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._operators.base import Operator
from convpack._operators.chains import ConvMaxPool
from convpack._operators.functions import embed_functions
from convpack._operators.integers import Quantized
from convpack._operators.shifts import WithShift
from convpack._operators.window import WithWindow
from convpack._verify.compare import NODE_TOLERANCE, relative_error, rounding_noise
from convpack._verify.evaluate import CannotRun, evaluate, widened
from convpack._verify.quantized import find_mismatch


@dataclass(frozen=True)
class Replacement:
    """Two small models that must compute the same. The first input of `after` is its image."""

    name: str
    before: ir.Model
    after: ir.Model
    operators: Sequence[Operator]
    """That the image passes through."""
    shapes: Mapping[str | None, Sequence[int]] | None = None
    """Of the inputs, if `before` does not run on just any."""


def verify_replacement(replacement: Replacement) -> float:
    try:
        if isinstance(operator := replacement.operators[0], Quantized):
            before, after = (
                _runnable(model, False) for model in (replacement.before, replacement.after)
            )
            found, problem = (
                0.0,
                find_mismatch(operator, before, after, _sample_shapes(replacement)),
            )
        else:
            found, problem = _compare_floats(replacement)
    except CannotRun as error:
        problem = f"it cannot be run ({error})"
    if problem is None:
        return found
    raise ConvpackError(
        f"verification failed at node {replacement.name!r}: {problem}. "
        f"--skip {shlex.quote(replacement.name)} leaves it as it is"
    )


def _compare_floats(replacement: Replacement) -> tuple[float, str | None]:
    before, after = _runnable(replacement.before), _runnable(replacement.after)
    feeds = _random_inputs(replacement, before)
    expected = evaluate(before, [feeds])[0][0]
    actual = evaluate(after, [{x.name or "": feeds[x.name or ""] for x in after.graph.inputs}])
    found = relative_error(expected, actual[0][0])
    if found <= NODE_TOLERANCE or found <= rounding_noise(before, feeds, [expected])[0]:
        return found, None
    return found, f"it is off by {found:.1e} of the largest value"


def _runnable(snippet: ir.Model, in_floats: bool = True) -> ir.Model:
    model = snippet.clone()
    embed_functions(model)
    model = widened(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.type, value.shape = (
            ir.TensorType(ir.DataType.FLOAT) if in_floats else value.type,
            None,
        )
    return model


def _random_inputs(replacement: Replacement, before: ir.Model) -> dict[str, Array]:
    generator = np.random.default_rng(0)
    shapes = replacement.shapes or _sample_shapes(replacement)
    feeds = {
        name or "": generator.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    for name in {value.name or "" for value in before.graph.inputs} - feeds.keys():
        # A first run, with a residual that broadcasts, tells the shape of a full one.
        feeds[name] = np.zeros([1] * len(replacement.operators[-1].y_layout), np.float32)
        feeds[name] = generator.standard_normal(evaluate(before, [feeds])[0][0].shape, np.float32)
    return feeds


def _sample_shapes(replacement: Replacement) -> Mapping[str | None, Sequence[int]]:
    """Of the first node's images, but for its residual."""
    operator, x = replacement.operators[0], tuple(_sample_shape(replacement.operators))
    inputs = _graph.present_inputs(replacement.after.graph[0])
    images = [inputs[0], *inputs[1 + len(operator.CONSTANTS) :]]
    return {
        image.name: shape
        for image, shape in zip(images, [x, *operator.side_shapes(x)], strict=False)
    }


def _sample_shape(operators: Sequence[Operator]) -> list[int]:
    """Small, with room for a few windows, and with no two axes alike."""
    first = operators[0]
    sizes = {"D": 4, "H": 7, "W": 10}
    if isinstance(first, WithWindow):
        axes = "DHW"[-len(first.strides) :]
        for axis, span, stride, pads in zip(
            axes, first.spans(), first.strides, first.total_pads(), strict=True
        ):
            sizes[axis] = max(sizes[axis], max(span, pads) + stride + sizes[axis] // 2)
    if isinstance(first, ConvMaxPool):
        sizes = {axis: size * max(first.pool_shape) for axis, size in sizes.items()}
    frames = math.lcm(*(o.frames for o in operators if isinstance(o, WithShift)))
    sizes |= {"N": 2 * frames, "C": getattr(first, "channels", 3)}
    return [sizes[axis] for axis in first.x_layout]
