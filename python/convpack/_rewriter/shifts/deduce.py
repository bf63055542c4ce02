"""Reads a shift off a map of indices, and holds a shift against such a map."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from convpack._graph import Array
from convpack._rewriter.format.shift import Direction, Shift, encode_runs

# Compared at a time: enough to amortize Python, and few enough to stay in the cache.
_BLOCK_ELEMENTS = 2**18


def permutation(source: str, target: str) -> list[int]:
    """The transposition that takes a tensor from one layout to another."""
    return [source.index(axis) for axis in target]


def deduce(result: Array) -> tuple[Shift, str] | None:
    """With its layout. `result` holds, for each output, the index that it was read from."""
    if result.min() < 0:
        return None
    for layout in ("NCHW", "NHWC"):
        for shift in _guesses(result, layout):
            moves = set(shift.channel_groups()) != {(0, 0, 0)}
            if moves and shift.is_within_limits() and agrees(shift, layout, result):
                return shift, layout
    return None


def _index_terms(shape: tuple[int, ...], layout: str) -> tuple[list[int], list[int]]:
    """The sizes and the strides of N, C, H and W."""
    strides = np.cumprod([1, *shape[:0:-1]])[::-1]
    order = permutation(layout, "NCHW")
    return [shape[axis] for axis in order], [int(strides[axis]) for axis in order]


def _guesses(result: Array, layout: str) -> Iterator[Shift]:
    (n, channels, h, w), (stride_n, stride_c, stride_h, stride_w) = _index_terms(
        result.shape, layout
    )
    planes = result.transpose(permutation(layout, "NCHW"))
    images, rows, columns = np.ogrid[:n, :h, :w]
    unmoved = (1 + images * stride_n + rows * stride_h + columns * stride_w).astype(np.int32)

    # Any one element that moved gives its channel's direction, up to a wrap.
    offsets = np.zeros((channels, 3), np.int64)
    first_row, first_column = h, w
    for channel in range(channels):
        plane = planes[:, channel]
        moved = (plane != unmoved + channel * stride_c) & (plane != 0)
        at = np.unravel_index(moved.argmax(), moved.shape)
        if moved[at]:
            source = dict(zip(layout, np.unravel_index(plane[at] - 1, result.shape), strict=True))
            if source["C"] != channel:
                return
            offsets[channel] = np.subtract([source[axis] for axis in "NHW"], at)
            first_row, first_column = min(first_row, int(at[1])), min(first_column, int(at[2]))
        elif not plane.any():
            offsets[channel, 2] = w

    def runs(directions: Array) -> tuple[int, ...]:
        return encode_runs((t, y, x) for t, y, x in directions.tolist())

    longest = int(np.abs(offsets[:, 0]).max())
    for frames in [f for f in range(longest + 1, n + 1) if n % f == 0] if longest else [1]:
        plain = Shift(shifts=runs(offsets), frames=frames)
        yield plain
        yield dataclasses.replace(plain, border="keep")
        lengths = np.array([frames, h, w])
        shortest = (offsets + lengths // 2) % lengths - lengths // 2
        yield dataclasses.replace(plain, border="wrap", shifts=runs(shortest))
        yield dataclasses.replace(plain, border="ring", ring=(first_row, first_column))


def agrees(shift: Shift, layout: str, result: Array) -> bool:
    sizes, strides = _index_terms(result.shape, layout)
    if sizes[0] % shift.frames or sizes[1] != shift.channels:
        return False
    planes = result.transpose(permutation(layout, "NCHW"))
    for direction, channels in shift.channel_groups().items():
        source = _first_channel_sources(shift, direction, sizes, strides)
        exists = source[:, None] > 0
        for block in np.array_split(channels, 1 + len(channels) * source.size // _BLOCK_ELEMENTS):
            starts = (block * strides[1]).astype(np.int32).reshape(-1, 1, 1)
            if not np.array_equal(planes[:, block], (source[:, None] + starts) * exists):
                return False
    return True


def _first_channel_sources(
    shift: Shift, direction: Direction, sizes: list[int], strides: list[int]
) -> Array:
    n, _, h, w = sizes
    images, rows, columns = np.ogrid[:n, :h, :w]
    dt, dy, dx = map(np.asarray, direction)
    if shift.border == "ring":
        top, left = shift.ring
        interior = (rows >= top) & (rows < h - top) & (columns >= left) & (columns < w - left)
        dy, dx = dy * interior, dx * interior
    frame = images % shift.frames
    t, y, x = frame + dt, rows + dy, columns + dx
    if shift.border == "wrap":
        t, y, x = t % shift.frames, y % h, x % w

    def index(image: Array, row: Array, column: Array) -> Array:
        return np.asarray(1 + image * strides[0] + row * strides[2] + column * strides[3])

    inside = (t >= 0) & (t < shift.frames) & (y >= 0) & (y < h) & (x >= 0) & (x < w)
    otherwise = index(images, rows, columns) if shift.border == "keep" else 0
    return np.where(inside, index(images - frame + t, y, x), otherwise).astype(np.int32)
