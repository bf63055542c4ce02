"""A shift, in nodes that only move elements, so that the shift finder knows it again.

Each spelling is right at every size, even on an axis that is shorter than the offset.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack._rewriter.opset1.node import Released
from convpack._rewriter.opset1.writer import END, Writer, ints

_MOST_CHANNELS, _MOST_DIRECTIONS, _LONGEST_OFFSET = 4096, 256, 127

_Moves = Sequence[tuple[int, int]]
"""Axes, each with how far ahead the result reads on it."""


def channel_groups(old: Released) -> dict[tuple[int, ...], list[int]]:
    """The channels that read in each direction."""
    numbers, problem = old["shifts"], "attribute 'shifts' is malformed, or past its limits"
    old.require(old.axes == 2, "a shift needs a layout with two spatial axes")
    old.require(numbers and len(numbers) % 4 == 0, problem)
    groups: dict[tuple[int, ...], list[int]] = {}
    first = 0
    for count, *direction in np.reshape(numbers, (-1, 4)).tolist():
        old.require(0 < count <= _MOST_CHANNELS - first, problem)
        old.require(max(map(abs, direction)) <= _LONGEST_OFFSET, problem)
        groups.setdefault(tuple(direction), []).extend(range(first, first + count))
        first += count
    old.require(len(groups) <= _MOST_DIRECTIONS, problem)
    return groups


def shifted(w: Writer, x: ir.Value) -> ir.Value:
    """The caller applies the strides, and rounds the size up."""
    groups = channel_groups(w.old)
    parts = [_moved(w, _take(w, x, channels), *direction) for direction, channels in groups.items()]
    y = w.op("Concat", *parts, axis=1)
    order = np.argsort(np.hstack(list(groups.values()))).tolist()
    if order != sorted(order):
        y = _take(w, y, order)
    for axis, stride in enumerate(w.old.numbers("strides", 2), 2):
        if stride > 1 and not w.old["ceil_mode"]:
            y = w.slice(y, axis, 0, 1 - stride)
    return y


def _take(w: Writer, x: ir.Value, channels: list[int]) -> ir.Value:
    if channels == list(range(channels[0], channels[-1] + 1)):
        return w.slice(x, 1, channels[0], channels[-1] + 1)
    return w.op("Gather", x, ints(*channels), axis=1)


def _moved(w: Writer, x: ir.Value, dt: int, dy: int, dx: int) -> ir.Value:
    rank, shape = 4, None
    if dt:
        # The batch becomes two axes: clips and frames.
        rank, shape = 5, w.op("Shape", x)
        clips = w.op("Concat", ints(-1, w.old.number("frames")), w.slice(shape, 0, 1, 4), axis=0)
        x = w.op("Reshape", x, clips)
    in_time = [(1, dt)] if dt else []
    in_space = [(axis, offset) for axis, offset in ((rank - 2, dy), (rank - 1, dx)) if offset]
    match w.old["border"]:
        case "keep":
            y = _kept(w, x, x, in_time + in_space)
        case "wrap":
            y = _rolled(w, x, in_time + in_space)
        case "ring" if in_space:
            x = _zero_filled(w, x, rank, in_time)
            ring = list(enumerate(w.old.numbers("ring", 2, least=0), rank - 2))
            y = _framed(w, x, _zero_filled(w, x, rank, in_space), ring)
        case _:
            y = _zero_filled(w, x, rank, in_time + in_space)
    return y if shape is None else w.op("Reshape", y, shape)


def _ahead(w: Writer, x: ir.Value, axis: int, offset: int) -> ir.Value:
    """The elements that a move by `offset` reads."""
    return w.slice(x, axis, offset, END) if offset > 0 else w.slice(x, axis, 0, offset)


def _zero_filled(w: Writer, x: ir.Value, rank: int, moves: _Moves) -> ir.Value:
    for axis, offset in moves:
        x = _ahead(w, w.pad(x, rank, axis, max(-offset, 0), max(offset, 0)), axis, offset)
    return x


def _rolled(w: Writer, x: ir.Value, moves: _Moves) -> ir.Value:
    for axis, offset in moves:
        cut = 1 if offset > 0 else -1
        for _ in range(abs(offset)):
            x = w.op("Concat", w.slice(x, axis, cut, END), w.slice(x, axis, 0, cut), axis=axis)
    return x


def _kept(w: Writer, own: ir.Value, source: ir.Value, moves: _Moves) -> ir.Value:
    """`source` moved, and `own` where that would read outside."""
    if not moves:
        return source
    (axis, offset), *rest = moves
    inside = _ahead(w, own, axis, -offset) if rest else own
    moved = _kept(w, inside, _ahead(w, source, axis, offset), rest)
    if offset > 0:
        return w.op("Concat", moved, w.slice(own, axis, -offset, END), axis=axis)
    return w.op("Concat", w.slice(own, axis, 0, -offset), moved, axis=axis)


def _framed(w: Writer, outer: ir.Value, inner: ir.Value, ring: _Moves) -> ir.Value:
    """`inner`, but `outer` within the ring's width of each edge."""
    if not ring:
        return inner
    (axis, width), *rest = ring
    if not width:
        return _framed(w, outer, inner, rest)
    inside = w.slice(outer, axis, width, -width) if any(n for _, n in rest) else outer
    middle = _framed(w, inside, w.slice(inner, axis, width, -width), rest)
    last = w.slice(w.slice(outer, axis, width, END), axis, -width, END)
    return w.op("Concat", w.slice(outer, axis, 0, width), middle, last, axis=axis)
