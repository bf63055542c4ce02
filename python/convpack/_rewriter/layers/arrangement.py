"""What a run of Reshapes and Transposes does to the order of a tensor's elements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.canonical.extents import ONE, Extent, Extents, extents_of, total

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def is_rearrangement(node: ir.Node) -> bool:
    return _graph.is_standard(node, "Transpose", *RESHAPES) or keeps_everything(node)


def keeps_everything(node: ir.Node) -> bool:
    """Whether it is a Slice, a Gather or a Pad that is at most a Reshape."""
    if not _graph.is_standard(node, "Slice", "Gather", "Pad"):
        return False
    before, after = extents_of(_graph.first_input(node)), extents_of(node.outputs[0])
    if before is None or after is None or total(before) != total(after):
        return False
    if node.op_type == "Slice":
        steps = _graph.operand(node, 4, "steps", 1)
        return steps is not None and bool((steps > 0).all())
    numbers = _graph.operand(node, 1, "pads")
    if node.op_type == "Pad":
        return numbers is not None and not numbers.any()
    return numbers is not None and numbers.size == 1 and numbers.item() in (0, -1)


def order_of(transpose: ir.Node) -> list[int]:
    rank = _graph.rank(_graph.first_input(transpose)) or 0
    return [axis % rank for axis in _graph.attribute(transpose, "perm") or range(rank)[::-1]]


class _Span(NamedTuple):
    size: Extent
    stride: Extent


@dataclass(frozen=True)
class Arrangement:
    shape: Extents
    spans: tuple[_Span, ...] | None
    """The loops over the source that visit its elements in this order. None if that is unknown."""

    @staticmethod
    def of(shape: Extents) -> "Arrangement":
        return Arrangement(shape, _merged([_Span(total(shape), ONE)]))

    @property
    def keeps_order(self) -> bool:
        return self.spans is not None and len(self.spans) <= 1

    def after(self, nodes: Iterable[ir.Node]) -> "Arrangement":
        result = self
        for node in nodes:
            shape = extents_of(node.outputs[0])
            if shape is None:
                return Arrangement((), None)
            if node.op_type == "Transpose":
                result = result.transposed(order_of(node))
            is_consistent = total(shape) == total(result.shape)
            result = Arrangement(shape, result.spans if is_consistent else None)
        return result

    def transposed(self, order: Sequence[int]) -> "Arrangement":
        axes = self._by_axis()
        spans = None if axes is None else _merged(span for axis in order for span in axes[axis])
        return Arrangement(tuple(self.shape[axis] for axis in order), spans)

    def with_axis_last(self, axis: int) -> "Arrangement":
        return self.transposed([*(a for a in range(len(self.shape)) if a != axis), axis])

    def place_of(self, source: Extents, axis: int) -> int | None:
        """Where that axis of the source is now, if it is still one axis."""
        wanted, axes = [_Span(source[axis], total(source[axis + 1 :]))], self._by_axis() or []
        return axes.index(wanted) if wanted in axes else None

    def _by_axis(self) -> list[list[_Span]] | None:
        if self.spans is None:
            return None
        rest, axes = list(self.spans), list[list[_Span]]()
        for needed in self.shape[::-1]:
            axes.insert(0, [])
            while needed != ONE:
                if not rest:
                    return None
                span = rest.pop()
                if not (needed / span.size).is_whole:
                    if not (span.size / needed).is_whole:
                        return None
                    rest.append(_Span(span.size / needed, span.stride * needed))
                    span = _Span(needed, span.stride)
                axes[0].insert(0, span)
                needed /= span.size
        return axes


def _merged(spans: Iterable[_Span]) -> tuple[_Span, ...]:
    merged: list[_Span] = []
    for span in spans:
        if merged and merged[-1].stride == span.size * span.stride:
            merged[-1] = _Span(merged[-1].size * span.size, span.stride)
        elif span.size != ONE:
            merged.append(span)
    return tuple(merged)
