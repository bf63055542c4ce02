"""16-bit fixed point, in which each tensor carries one scale."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from convpack._errors import ArgumentError

SMALLEST_SCALE, LARGEST_SCALE = 2.0**-40, 2.0**40
_LARGEST_STEP = 32767


@dataclass(frozen=True)
class Fixed:
    """An int16 array whose values stand for `values * scale`.

    As an `out`, it may have a `peak`: an fp32 array of one element, on the same device. That gets
    the result's largest magnitude, before it is divided by the scale and saturated.
    """

    values: Any
    scale: float
    peak: Any = None


def next_scale(peaks: Iterable[float], headroom: float = 2.0) -> float:
    """The power of two at which a tensor with these recent peaks is not expected to saturate.

    It leaves room for `headroom` times their largest plus three standard deviations.
    """
    history = [float(peak) for peak in peaks]
    if not history or not all(0 <= peak < math.inf for peak in history):
        raise ArgumentError("peaks", "must be one or more finite magnitudes")
    if not 1 <= headroom < math.inf:
        raise ArgumentError("headroom", f"is {headroom}, but must be at least 1")
    expected = headroom * (max(history) + 3 * statistics.pstdev(history))
    step = min(max(expected / _LARGEST_STEP, SMALLEST_SCALE), LARGEST_SCALE)
    return math.ldexp(1, math.ceil(math.log2(step)))
