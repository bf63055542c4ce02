"""Checks a new node on integers against the nodes that it replaced."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators.integers import RANGES, Quantized
from convpack._verify.compare import NODE_TOLERANCE, relative_error
from convpack._verify.evaluate import evaluate

# Input that is too wide for a layer saturates its results, and so hides mistakes. Of its range.
_SPREADS = (2 / 255, 12 / 255, 80 / 255)

# Ties are rare, until the steps near fp32's own. A wrong zero point or scale moves most results.
_MOST_DIFFERING = {4: 0.02, 8: 0.02, 16: 0.2}


def _with_float_ends(model: ir.Model) -> None:
    """ONNX Runtime takes and gives no arrays of four bits."""
    graph = model.graph
    for index, value in enumerate(graph.inputs):
        cast = ir.node(
            "Cast",
            [ir.val(value.name, ir.DataType.FLOAT)],
            {"to": value.dtype},
            outputs=[ir.val(f"{value.name}/given")],
        )
        value.replace_all_uses_with(cast.outputs[0])
        graph.inputs[index] = _graph.present_inputs(cast)[0]
        graph.insert_before(graph[0], cast)
    result = graph.outputs[0]
    graph.append(
        ir.node(
            "Cast",
            [result],
            {"to": ir.DataType.FLOAT},
            outputs=[ir.val(f"{result.name}/taken", ir.DataType.FLOAT)],
        )
    )
    graph.outputs[0] = graph[-1].outputs[0]


def find_mismatch(
    operator: Quantized,
    before: ir.Model,
    after: ir.Model,
    shapes: Mapping[str | None, Sequence[int]],
) -> str | None:
    generator, (x, *others) = np.random.default_rng(0), after.graph.inputs
    result_type = after.graph.outputs[0].dtype
    dtype = x.dtype if x.dtype in RANGES else result_type
    assert dtype is not None and result_type is not None
    lowest, highest = RANGES[dtype]

    def around(attribute: str, spread: float, shape: Sequence[int]) -> Array:
        steps = generator.normal(0, max(spread * (highest - lowest), 1), shape)
        if x.dtype not in RANGES:
            return np.asarray(steps * getattr(operator, "y_scale", 1), np.float32)
        middle = getattr(operator, attribute, (lowest + highest) // 2)
        return np.clip(np.rint(steps + middle), lowest, highest).astype(np.float32)

    runs = [{x.name or "": around("x_zero_point", spread, shapes[x.name])} for spread in _SPREADS]
    _with_float_ends(before)
    _with_float_ends(after)
    for name in (value.name or "" for value in others):
        # A first run, with a residual that broadcasts, tells the shape of a full one.
        one = around("residual_zero_point", 0, [1] * len(operator.y_layout))
        shape = evaluate(before, [runs[0] | {name: one}])[0][0].shape
        for feeds, spread in zip(runs, _SPREADS, strict=True):
            feeds[name] = around("residual_zero_point", spread, shape)

    expected: Array = np.array(evaluate(before, runs))
    actual: Array = np.array(evaluate(after, runs))
    if expected.shape != actual.shape:
        return "its result has another shape"
    if result_type not in RANGES:
        error = max(map(relative_error, expected, actual))
        return f"it is off by {error:.1e} of the largest value" if error > NODE_TOLERANCE else None
    steps = abs(actual - expected)
    if (
        steps.max() > operator.most_steps_off()
        or (steps > 0).sum() > 2 + _MOST_DIFFERING[dtype.bitwidth] * steps.size
    ):
        return f"{(steps > 0).mean():.0%} of its results are off, by up to {steps.max():.0f} steps"
    return None
