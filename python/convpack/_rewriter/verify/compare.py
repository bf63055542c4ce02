"""How far apart two results are, and how far apart they may be."""

from collections.abc import Sequence

import numpy as np

from convpack._graph import Array
from convpack._rewriter.verify.evaluate import Feeds, Runner

# Some tens of fp32's roundings.
_NUDGE = 1e-5


def relative_error(expected: Array, actual: Array) -> float:
    """The largest difference over the largest expected value. Only finite values are expected."""
    if expected.shape != actual.shape:
        return np.inf
    wide = np.float64 if expected.dtype == np.float64 else np.float32
    expected, actual = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    if not (finite := np.isfinite(expected)).all():
        expected, actual = expected[finite], actual[finite]
    if not np.isfinite(actual).all():
        return np.inf
    with np.errstate(over="ignore"):
        difference = float(np.abs(actual - expected).max(initial=0))
    return difference / max(float(np.abs(expected).max(initial=0)), float(np.finfo(wide).tiny))


def rounding_noise(model: Runner, feeds: Feeds, results: Sequence[Array]) -> list[float]:
    """For each result, how far the model moves it when only the inputs' last bits change.

    No rewrite can be held closer than that. It matters where a result is ill-conditioned on
    random input, such as a sigmoid's map that is all but zero.
    """
    generator = np.random.default_rng(1)
    nudged = {
        name: np.asarray(x * generator.normal(1, _NUDGE, x.shape), x.dtype)
        if x.dtype.kind == "f"
        else x
        for name, x in feeds.items()
    }
    errors = map(relative_error, results, model.run(nudged))
    return [2 * error if np.isfinite(error) else 0.0 for error in errors]


def allowed_drift(stock_error: float) -> float:
    """For a whole network in TF32 or a half type: twice the stock runtime's error against fp32.

    A stock run may happen to avoid TF32, so ten of its roundings are always allowed.
    """
    return max(2 * stock_error, 10 * 2.0**-11)


class Agreement:
    """The largest error that verification accepted, and where that was past its bound."""

    def __init__(self) -> None:
        self.largest = 0.0
        self.excused: dict[str, float] = {}

    def note(self, name: str, error: float, tolerance: float) -> None:
        self.largest = max(self.largest, error)
        if error > tolerance:
            self.excused[name] = max(error, self.excused.get(name, 0.0))
