"""Checks each layer against the nodes that it stands for, on random input of its own.

This reaches every layer, in any branch or loop and whatever the model's inputs are, and no later
one can hide a mistake.
"""

from collections.abc import Mapping

import numpy as np

from convpack._graph import Array
from convpack._rewriter.format.steps import RANGES
from convpack._rewriter.layers.float8 import float8_scale
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.verify.advice import Mismatch
from convpack._rewriter.verify.compare import Agreement, relative_error, rounding_noise
from convpack._rewriter.verify.evaluate import CannotRun, Feeds, Runner
from convpack._rewriter.verify.samples import Dims, random_input, sample_shapes
from convpack._rewriter.verify.snippet import Snippet
from convpack._rewriter.verify.widen import widened

TOLERANCE = 1e-4

# Input that is too wide for a layer saturates its results, and so hides mistakes. Of its range.
_SPREADS = (2 / 255, 12 / 255, 80 / 255)

# Ties are rare, until the steps near fp32's own. A wrong zero point or scale moves most results.
_MOST_DIFFERING = {4: 0.02, 8: 0.02, 16: 0.2}


def verify_layer(layer: Layer, shapes: Mapping[str, Dims], agreement: Agreement) -> bool:
    """False if no input was found that the user's nodes accept. `shapes` are those of one run."""
    snippet = Snippet(layer)
    try:
        before = Runner(widened(snippet.before()))
        runs = _runs(layer, snippet, before, shapes)
        expected = list(map(before.run, runs))
    except CannotRun:
        return False
    try:
        actual = list(map(Runner(widened(snippet.after())).run, runs))
    except CannotRun as error:
        raise _failure(layer, f"it cannot be run ({error})") from error
    for index, value in enumerate(snippet.outputs):
        pairs = [(want[index], got[index]) for want, got in zip(expected, actual, strict=True)]
        if any(want.shape != got.shape for want, got in pairs):
            raise _failure(layer, "its result has another shape")
        if value.dtype in RANGES:
            _compare_steps(layer, value.dtype.bitwidth, [got - want for want, got in pairs])
            continue
        if scales := list(filter(None, (float8_scale(x, "QuantizeLinear") for x in layer.nodes))):
            _compare_steps(layer, 8, [_float8_steps(*pair, max(scales)) for pair in pairs])
            continue
        for feeds, results, (want, got) in zip(runs, expected, pairs, strict=True):
            found = relative_error(want, got)
            if found > TOLERANCE and found > rounding_noise(before, feeds, results)[index]:
                raise _failure(layer, f"it is off by {found:.1e} of the largest value")
            agreement.note(value.name or "", found, TOLERANCE)
    return True


def _failure(layer: Layer, problem: str) -> Mismatch:
    return Mismatch(f"verification failed at node {layer.name!r}: {problem}", layer.anchor)


def _runs(layer: Layer, snippet: Snippet, before: Runner, known: Mapping[str, Dims]) -> list[Feeds]:
    shapes, addends = sample_shapes(layer, snippet.inputs, known)
    grids = {value: step.type for step, value in layer.inputs.items() if step.type.is_grid}
    grids |= {value: layer.scope.grids[value] for value in shapes if value in layer.scope.grids}

    def feeds(spread: float) -> Feeds:
        return {
            value.name or "": random_input(value, shape, grids.get(value), spread, seed)
            for seed, (value, shape) in enumerate(shapes.items())
        }

    if addends:
        # A first run, with addends that broadcast, tells the shape of a full one.
        shapes |= {value: [1] * len(shapes[value]) for value in addends}
        result = before.run(feeds(0))[0].shape
        shapes |= {value: list(result[len(result) - len(shapes[value]) :]) for value in addends}
    has_integers = grids or any(value.dtype in RANGES for value in shapes)
    return [feeds(spread) for spread in (_SPREADS if has_integers else _SPREADS[:1])]


def _float8_steps(want: Array, got: Array, scale: float) -> Array:
    """A step is at most an eighth of a value, and below the normal numbers it stops shrinking."""
    step = np.maximum(np.minimum(np.abs(want), np.abs(got)) / 8, scale / 512)
    with np.errstate(invalid="ignore"):
        steps = np.ceil(np.abs(got - want) / step - TOLERANCE)
    return np.where(np.isnan(want), 0, np.nan_to_num(steps, nan=2))


def _compare_steps(layer: Layer, bits: int, differences: list[Array]) -> None:
    steps = np.abs(np.concatenate(differences, axis=None))
    if steps.max(initial=0) > 1 or steps.sum() > 2 + _MOST_DIFFERING[bits] * steps.size:
        problem = (
            f"{(steps > 0).mean():.0%} of its results are off, by up to {steps.max():.0f} steps"
        )
        raise _failure(layer, problem)
