import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import END, Body
from support.opset1.conv import pad_filters
from support.opset1.epilogue import WithEpilogue

Direction = tuple[int, int, int]
"""How far away a channel reads, in frames, rows and columns."""


def encode_runs(directions: Iterable[Direction]) -> tuple[int, ...]:
    """The `shifts` attribute for one direction per channel."""
    runs = ((len(list(run)), *direction) for direction, run in itertools.groupby(directions))
    return tuple(int(number) for run in runs for number in run)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithShift(Operator):
    shifts: tuple[int, ...]
    frames: int = 1
    border: str = "zero"
    ring: tuple[int, ...] = (0, 0)
    strides: tuple[int, ...] = (1, 1)
    ceil_mode: int = 1

    @property
    def channels(self) -> int:
        return sum(self.shifts[::4])

    def channel_groups(self) -> dict[Direction, list[int]]:
        groups: dict[Direction, list[int]] = {}
        first = 0
        for at in range(0, len(self.shifts), 4):
            count, dt, dy, dx = self.shifts[at : at + 4]
            groups.setdefault((dt, dy, dx), []).extend(range(first, first + count))
            first += count
        return groups

    def shifted(self, body: Body, x: ir.Value) -> ir.Value:
        groups = self.channel_groups()
        parts = [
            self._moved(body, body.take(x, 1, channels), direction)
            for direction, channels in groups.items()
        ]
        y = body.op("Concat", *parts, axis=1)
        order = np.argsort([channel for channels in groups.values() for channel in channels])
        if (np.diff(order) < 0).any():
            y = body.take(y, 1, order.tolist())
        if self.strides == (1, 1):
            return y
        if not self.ceil_mode:
            for axis, stride in enumerate(self.strides, 2):
                y = body.slice(y, axis, 0, 1 - stride or END)
        return body.subsampled(y, self.strides)

    def products(self, body: Body, x: ir.Value, packed: ir.Value) -> ir.Value:
        """Of a 1x1 convolution of the shifted x."""
        rows = body.slice(packed, 1, 0, self.channels)
        return body.op("Conv", self.shifted(body, x), body.reshape(rows, 0, 0, 1, 1))

    def _moved(self, body: Body, x: ir.Value, direction: Direction) -> ir.Value:
        if not any(direction):
            return x
        if self.border in ("zero", "wrap"):
            return self._displaced(body, x, direction)
        one = ir.tensor(np.ones(1, np.float32))
        ones = body.op("ConstantOfShape", body.op("Shape", x), value=one)
        if self.border == "keep":
            inside, otherwise = self._displaced(body, ones, direction), x
        else:
            rows, columns = self.ring
            corners = (self._displaced(body, ones, (0, k * rows, k * columns)) for k in (1, -1))
            inside = body.op("Mul", *corners)
            otherwise = self._displaced(body, x, (direction[0], 0, 0))
        condition = body.op("Cast", inside, to=ir.DataType.BOOL)
        return body.op("Where", condition, self._displaced(body, x, direction), otherwise)

    def _displaced(self, body: Body, x: ir.Value, direction: Direction) -> ir.Value:
        move = _rolled if self.border == "wrap" else _zero_filled
        dt, dy, dx = direction
        if dt:
            # As clips, frames, channels and pixels.
            shape = body.op("Shape", x)
            clips = body.op(
                "Concat", body.ints([-1, self.frames]), body.slice(shape, 0, 1, 4), axis=0
            )
            x = body.op("Reshape", move(body, body.op("Reshape", x, clips), 5, 1, dt), shape)
        return move(body, move(body, x, 4, 2, dy), 4, 3, dx)


def _zero_filled(body: Body, x: ir.Value, rank: int, axis: int, offset: int) -> ir.Value:
    if offset == 0:
        return x
    pads = [0] * 2 * rank
    pads[axis + rank * (offset > 0)] = abs(offset)
    start, end = (offset, END) if offset > 0 else (0, offset)
    return body.slice(body.pad(x, pads), axis, start, end)


def _rolled(body: Body, x: ir.Value, rank: int, axis: int, offset: int) -> ir.Value:
    # One place at a time, which is right even on an axis shorter than the offset.
    cut = 1 if offset > 0 else -1
    for _ in range(abs(offset)):
        x = body.op("Concat", body.slice(x, axis, cut, END), body.slice(x, axis, 0, cut), axis=axis)
    return x


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shift(WithShift):
    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.shifted(body, inputs["x"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShiftConv(WithShift, WithEpilogue):
    CONSTANTS = ("weights", "table")

    filters: int

    def standard_weights_shape(self) -> tuple[int, ...]:
        return (self.filters, self.channels)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        return pad_filters(weights.reshape(self.standard_weights_shape()))

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.finish(body, self.products(body, inputs["x"], inputs["weights"]), inputs)
