"""Chooses what goes to the half type.

Products gain from it, and so do the tensors between them. What lies after the last product, such as
a detector's boxes, stays in fp32. So does a tensor that is wide by its structure, or in a run.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convpack._graph import Array
from convpack._rewriter.format.steps import LARGEST_HALF, SMALLEST_HALF
from convpack._rewriter.precision.operations import Operation, Operations

# Other inputs than those that were tried give other values.
_HEADROOM = 4


class _Limits(NamedTuple):
    tiny: float
    """The smallest number with all of its digits."""
    largest: float
    step: float
    """Between the numbers next to 1."""


_LIMITS = {
    ir.DataType.FLOAT16: _Limits(SMALLEST_HALF, LARGEST_HALF, 2.0**-10),
    ir.DataType.BFLOAT16: _Limits(2.0**-126, 2.0**127, 2.0**-7),
}


@dataclass
class Choice:
    products: set[Operation] = field(default_factory=set)
    """Those that multiply in the half type."""
    stored: set[Operation] = field(default_factory=set)
    """Those whose results have it."""
    refused: dict[str, str] = field(default_factory=dict)
    """Products that keep their type, and why."""


def choose(
    operations: Operations, target: ir.DataType, kept: Collection[str], ranges: Mapping[str, float]
) -> Choice:
    """`kept` names nodes, and `ranges` has the largest magnitude seen in each tensor."""
    choice, limits = Choice(), _LIMITS[target]

    def is_in_range(op: Operation) -> bool:
        seen = (ranges.get(name, 0.0) for name in op.results)
        return all(not x or limits.tiny <= x <= limits.largest / _HEADROOM for x in seen)

    def is_narrow(op: Operation) -> bool:
        return not op.is_wide and is_in_range(op)

    def may_change(op: Operation) -> bool:
        # ONNX Runtime's CPU provider has no arithmetic in bf16.
        return op.name not in kept and (op.is_step or target == ir.DataType.FLOAT16)

    order = list(operations.of.values())
    for op in (op for op in order if op.role == "product" and may_change(op)):
        if not op.is_step and not op.is_float:
            continue
        if not all(_fits(*weights, target) for weights in op.weights):
            choice.refused[op.name] = "its weights do not fit the lower one"
        elif not all(map(is_narrow, op.sources[: op.factors])):
            choice.refused[op.name] = "what it reads needs the range or the resolution of fp32"
        elif op.has_wide_sum or not (is_in_range(op) if op.is_step else is_narrow(op)):
            choice.refused[op.name] = "its result needs the range of fp32"
        else:
            choice.products.add(op)

    # Whether a product reads a tensor in the end, and whether nothing else does.
    feeds: set[Operation] = set()
    only_feeds: dict[Operation, bool] = defaultdict(lambda: True)
    for op in reversed(order):
        passes_on = op in feeds and op.name not in kept
        for index, source in enumerate(op.sources):
            is_factor = index < op.factors
            if op in choice.products if is_factor else passes_on and source not in op.sensitive:
                feeds.add(source)
            is_rounded = op in choice.products and is_factor
            only_feeds[source] &= is_rounded or (op.role == "view" and passes_on and only_feeds[op])

    for op in order:
        halves = [source in choice.stored or source.dtype == target for source in op.sources]
        if op.role == "view":
            is_half = any(halves)
        elif not (op.is_float and may_change(op) and is_narrow(op)) or op.role == "fixed":
            is_half = False
        elif op.role == "product":
            is_half = op in choice.products and (op in feeds or op.is_plain)
        elif not op.is_step and not all(_fits(*weights, target) for weights in op.weights):
            is_half = False
        else:
            follows = any(halves) and (op.role == "any" or all(halves))
            follows = follows and all(map(is_narrow, op.sources if not op.is_step else ()))
            is_half = follows if op.role == "move" else follows and op in feeds
            is_half = is_half or (op.is_step and op in feeds and only_feeds[op])
        if is_half:
            choice.stored.add(op)
    return choice


def _fits(array: Array, scale: Array | None, target: ir.DataType) -> bool:
    """Whether rounding moves no filter by more than a few roundings of the largest."""
    if array.dtype == target.numpy() or not array.size:
        return True
    rows = np.atleast_1d(array).astype(np.float32, copy=False)
    rows = rows.reshape(len(rows), -1)
    largest = np.abs(rows).max(1)
    if not np.isfinite(largest).all():
        largest = np.where(np.isfinite(rows), np.abs(rows), 0).max(1)
    limits, factors = _LIMITS[target], 1.0 if scale is None else np.abs(scale)
    if largest.max() > limits.largest:
        return False
    errors = np.minimum(largest, limits.tiny * limits.step / 2) * factors
    return bool(errors.max() <= limits.step * (largest * factors).max())
