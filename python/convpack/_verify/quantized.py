"""Checks a new node on integers against the nodes that it replaced."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack._graph import Array
from convpack._operators.quantized import RANGES, Quantized
from convpack._verify.evaluate import evaluate

# Input that is too wide for a layer saturates its results, and so hides mistakes. In steps.
_SPREADS = (2, 12, 80)

# Ties are rare. A wrong zero point or scale moves most results.
_MOST_DIFFERING = 0.02


def find_mismatch(
    operator: Quantized,
    before: ir.Model,
    after: ir.Model,
    shapes: Mapping[str | None, Sequence[int]],
) -> str | None:
    generator, (x, *others) = np.random.default_rng(0), after.graph.inputs
    dtype = x.dtype or ir.DataType.UINT8

    def around(attribute: str, spread: int, shape: Sequence[int]) -> Array:
        values = generator.normal(
            getattr(operator, attribute, sum(RANGES[dtype]) // 2), spread, shape
        )
        return np.clip(np.rint(values), *RANGES[dtype]).astype(dtype.numpy())

    runs = [{x.name or "": around("x_zero_point", spread, shapes[x.name])} for spread in _SPREADS]
    for name in (value.name or "" for value in others):
        # A first run, with a residual that broadcasts, tells the shape of a full one.
        one = around("residual_zero_point", 0, [1] * len(operator.y_layout))
        shape = evaluate(before, [runs[0] | {name: one}])[0][0].shape
        for feeds, spread in zip(runs, _SPREADS, strict=True):
            feeds[name] = around("residual_zero_point", spread, shape)

    expected, actual = (np.array(evaluate(model, runs), np.int16) for model in (before, after))
    if expected.shape != actual.shape:
        return "its result has another shape"
    steps = abs(actual - expected)
    if (
        steps.max() > operator.most_steps_off()
        or (steps > 0).sum() > 2 + _MOST_DIFFERING * steps.size
    ):
        return f"{(steps > 0).mean():.0%} of its results are off, by up to {steps.max()} steps"
    return None
