"""`torch.ops.convpack.shift_conv`, with its gradient. `runs` is flat, four numbers to a run."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convpack import ops
from convpack._ops.shift import output_size
from convpack._torch.common import allows_tf32, new_image
from convpack._torch.library import define, define_with_gradient

_SHIFT = "int[] runs, int[] stride, str border, int frames"


@functools.lru_cache(maxsize=1024)
def _cached_shift(
    runs: tuple[int, ...], stride: tuple[int, ...], border: str, frames: int
) -> ops.Shift:
    return ops.Shift(
        [runs[at : at + 4] for at in range(0, len(runs), 4)],
        stride=stride,
        border=border,
        frames=frames,
    )


def as_shift(runs: Sequence[int], stride: Sequence[int], border: str, frames: int) -> ops.Shift:
    return _cached_shift(tuple(runs), tuple(stride), border, frames)


def _new_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    runs: list[int],
    stride: list[int],
    border: str,
    frames: int,
) -> Tensor:
    torch._check_value(x.dim() == 4, lambda: f"argument 'x' has {x.dim()} axes, but must have 4")
    return new_image(x, (x.shape[0], weight.shape[0], *output_size(x.shape[2:], stride, border)))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *shift: Any) -> Tensor:
    return ops.shift_conv(
        x,
        weight,
        as_shift(*shift),
        bias,
        tf32=allows_tf32(),
        out=_new_output(x, weight, bias, *shift),
    )


def _new_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *shift: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Those that are not needed are empty."""
    return (
        new_image(x, x.shape) if needed[0] else x.new_empty(0),
        weight.new_empty(weight.shape if needed[1] else 0),
        x.new_empty((2, weight.shape[0] if needed[2] else 0), dtype=torch.float64),
    )


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dw, sums = gradients = _new_gradients(dy, x, weight, needed)
    shift, tf32 = as_shift(*settings), allows_tf32()
    if needed[0]:
        ops.shift_conv_input_gradient(dy, weight, shift, x.shape[2:], tf32=tf32, out=dx)
    if needed[1]:
        ops.shift_conv_weight_gradient(x, dy, shift, tf32=tf32, out=dw)
    if needed[2]:
        ops.channel_sums(dy, out=sums)
    return gradients


_shift_conv_backward = define(
    f"shift_conv_backward(Tensor dy, Tensor x, Tensor weight, bool[] needed, {_SHIFT})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shift = inputs[3:]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needed = [bool(wanted) for wanted in ctx.needs_input_grad[:3]]
    dx, dw, sums = _shift_conv_backward(dy, *ctx.saved_tensors, needed, *ctx.shift)
    return (
        dx if needed[0] else None,
        dw if needed[1] else None,
        sums[0] if needed[2] else None,
        *[None] * len(ctx.shift),
    )


shift_conv = define_with_gradient(
    f"shift_conv(Tensor x, Tensor weight, Tensor? bias, {_SHIFT}) -> Tensor",
    _forward,
    _new_output,
    _save,
    _differentiate,
)
