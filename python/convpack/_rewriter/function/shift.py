"""A shift in standard operators."""

import dataclasses

import numpy as np
import onnx_ir as ir

from convpack._rewriter.format.shift import Direction, Shift
from convpack._rewriter.format.steps import END, Step
from convpack._rewriter.function.body import BOOL, FLOAT, Body


def shifted(body: Body, step: Step, x: ir.Value) -> ir.Value:
    shift = Shift(**{field.name: step[field.name] for field in dataclasses.fields(Shift)})
    groups = shift.channel_groups()
    parts = [
        _moved(body, shift, body.take(x, 1, channels), direction)
        for direction, channels in groups.items()
    ]
    y = body.op("Concat", *parts, axis=1)
    order = np.argsort([channel for channels in groups.values() for channel in channels])
    if (np.diff(order) < 0).any():
        y = body.take(y, 1, order.tolist())
    if shift.strides == (1, 1):
        return y
    if not shift.ceil_mode:
        for axis, stride in enumerate(shift.strides, 2):
            y = body.slice(y, axis, 0, 1 - stride or END)
    # Slice has no steps in opset 9.
    return body.op("AveragePool", y, kernel_shape=[1, 1], strides=shift.strides)


def _moved(body: Body, shift: Shift, x: ir.Value, direction: Direction) -> ir.Value:
    if not any(direction):
        return x
    if shift.border in ("zero", "wrap"):
        return _displaced(body, shift, x, direction)
    one = ir.tensor(np.ones(1, np.float32))
    ones = body.op("ConstantOfShape", body.shape(x), gives=FLOAT, value=one)
    if shift.border == "keep":
        inside, otherwise = _displaced(body, shift, ones, direction), x
    else:
        rows, columns = shift.ring
        corners = (_displaced(body, shift, ones, (0, k * rows, k * columns)) for k in (1, -1))
        inside = body.op("Mul", *corners)
        otherwise = _displaced(body, shift, x, (direction[0], 0, 0))
    moved = _displaced(body, shift, x, direction)
    return body.op("Where", body.cast(inside, BOOL), moved, otherwise, gives=body.types[x])


def _displaced(body: Body, shift: Shift, x: ir.Value, direction: Direction) -> ir.Value:
    move = _rolled if shift.border == "wrap" else _zero_filled
    dt, dy, dx = direction
    if dt:
        # As clips, frames, channels and pixels.
        shape = body.shape(x)
        clips = body.op("Concat", body.ints([-1, shift.frames]), body.slice(shape, 0, 1, 4), axis=0)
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
