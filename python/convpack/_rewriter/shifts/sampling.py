"""Decides whether a subgraph is one shift at every size that the model allows.

With fixed sizes, one run decides. With open ones, a subgraph changes its behaviour only where a
size crosses one of its constants: a slice's bound, or an operand of arithmetic on sizes. So each
open size is tried at every small value, around each such constant, and beyond all of them:
alone, and together with the others.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.shift import Shift
from convpack._rewriter.shifts.deduce import agrees, deduce
from convpack._rewriter.shifts.movement import MOVES, slice_bounds
from convpack._rewriter.shifts.probe import Probe, Shapes, Trace, Undecided
from convpack._rewriter.shifts.sizes import OpenSize, Roots, Size, resolve
from convpack._rewriter.shifts.subgraph import Subgraph

_TYPICAL_SIZE, _SMALL_SIZES, _LONGEST_CLIP = 16, 8, 64

# Exporters write "to the end" as the largest 32-bit or 64-bit integer, or as 10^9.
_ENDLESS = 10**9


@dataclass(frozen=True)
class Finding:
    shift: Shift
    layout: str
    shapes: Shapes
    """Of the subgraph's inputs, at one size where it runs."""


class Sampler:
    def __init__(
        self, subgraph: Subgraph, y: ir.Value, sizes: dict[ir.Value, list[Size]], opset: int
    ) -> None:
        self._x, self._sizes = subgraph.x, sizes
        self._probe = Probe(subgraph, y, opset)
        # Each root is steered through one size that depends on it, which is x's if x has one.
        self._handles: dict[Hashable, OpenSize] = {}
        for size in (size for value in (self._x, *subgraph.measured) for size in sizes[value]):
            if isinstance(size, OpenSize):
                self._handles.setdefault(size.root, size)
        batch = sizes[self._x][0]
        self._batch = batch.root if isinstance(batch, OpenSize) else None

    def find(self) -> Finding | None:
        try:
            return self._find()
        except Undecided:
            return None

    def _find(self) -> Finding | None:
        clip = self._shortest_batch()
        typical = self._roots(_TYPICAL_SIZE, 2 * clip if clip > 1 else 3)
        trace = self._probe.run(self._shapes(typical))
        if trace.result is None or trace.result.shape != self._shapes(typical)[self._x]:
            return None
        if (deduced := deduce(trace.result)) is None:
            return None
        shift, layout = deduced
        for roots in self._other_sizes(trace, clip, shift) if self._handles else ():
            shapes = self._shapes(roots)
            if min(min(shape, default=1) for shape in shapes.values()) < 1:
                continue
            result = self._probe.run(shapes).result
            if result is not None and not (
                result.shape == shapes[self._x] and agrees(shift, layout, result)
            ):
                return None
        return Finding(shift, layout, self._shapes(typical))

    def _shapes(self, roots: Roots) -> Shapes:
        return {value: resolve(sizes, roots) for value, sizes in self._sizes.items()}

    def _root_for(self, root: Hashable, size: int, highest: bool = False) -> int:
        handle = self._handles[root]
        return max(1, size * handle.divisor - handle.offset + highest * (handle.divisor - 1))

    def _roots(self, size: int, batch: int, spread: int = 2) -> dict[Hashable, int]:
        return {
            root: self._root_for(root, batch if root == self._batch else size + spread * index)
            for index, root in enumerate(self._handles)
        }

    def _shortest_batch(self) -> int:
        """A temporal shift takes only whole clips."""
        if self._batch is None:
            return 1
        for batch in range(1, _LONGEST_CLIP + 1):
            if self._probe.run(self._shapes(self._roots(_TYPICAL_SIZE, batch))).result is not None:
                return batch
        raise Undecided

    def _other_sizes(self, typical: Trace, clip: int, shift: Shift) -> Iterator[Roots]:
        larger = self._roots(_TYPICAL_SIZE + 1, 5 * clip)
        constants = _constants_met(typical, self._probe.run(self._shapes(larger)))
        beyond = 2 * sum(constants) + _TYPICAL_SIZE
        sizes = {*range(1, _SMALL_SIZES + 1), beyond, beyond + 1}
        sizes |= {constant + step for constant in constants for step in (-1, 0, 1)}
        batches = {*range(1, _SMALL_SIZES + 1), *(-(-size // clip) * clip for size in sizes)}
        yield larger
        # All at once too, for what depends on several: their least, say, or their product.
        together = {constant + 1 for constant in constants} | {beyond}
        for size in sorted({*range(1, _SMALL_SIZES + 1), *together}):
            yield self._roots(size, clip, spread=0)
        # While one size varies, the others need only room for the shift, if the model allows that.
        reach = int(np.abs([direction[1:] for direction in shift.channel_groups()]).max())
        others = self._roots(2 * max(reach, *shift.ring) + 2, clip, spread=1)
        if self._probe.run(self._shapes(others)).result is None:
            others = self._roots(_TYPICAL_SIZE, clip)
        for root in self._handles:
            values = batches if root == self._batch else sizes
            ends = {self._root_for(root, n, highest) for n in values for highest in (False, True)}
            yield from (others | {root: value} for value in sorted(ends))


def _constants_met(first: Trace, second: Trace) -> set[int]:
    """The constants that meet an open size, found as what stays the same between two runs."""
    if second.result is None:
        raise Undecided
    numbers: list[float] = []
    for node, before in first.steps.items():
        after = second.steps[node]
        if node.op_type == "Slice":
            cuts = zip(slice_bounds(node, before), slice_bounds(node, after), strict=True)
            for (axis, *bounds), (_, *others) in cuts:
                if (
                    len({x.shape[axis] for x in (before[0], after[0]) if x is not None}) > 1
                    or bounds != others
                ):
                    numbers += [a for a, b in zip(bounds, others, strict=True) if a == b]
        elif node.op_type not in MOVES or node.op_type in ("Sub", "Mul"):
            pairs = [
                (a, b)
                for a, b in zip(before, after, strict=True)
                if a is not None and b is not None
            ]
            same = [a for a, b in pairs if np.array_equal(a, b)]
            if len(same) < len(pairs):
                numbers += [number for a in same if a.size <= 8 for number in a.flat]
                numbers += [_graph.attribute(node, name, 0) for name in ("min", "max")]
    return {abs(int(number)) for number in numbers if 0 < abs(float(number)) < _ENDLESS}
