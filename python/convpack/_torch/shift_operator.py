"""`torch.ops.convpack.shift_conv`, with its gradient. `runs` is flat, four numbers to a run."""

import functools
import itertools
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


def _is_channels_last(x: Tensor) -> bool:
    """Then so is a result that `ops` allocates, which takes less time than checking an `out`."""
    return bool(x.dim() == 4 and x.stride(1) == 1 and x.size(1) > 1)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *shift: Any) -> Tensor:
    out = None if _is_channels_last(x) else _new_output(x, weight, bias, *shift)
    return ops.shift_conv(x, weight, as_shift(*shift), bias, tf32=allows_tf32(), out=out)


def _new_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *shift: Any
) -> list[Tensor]:
    gradients = (
        new_image(x, x.shape),
        weight.new_empty(weight.shape),
        x.new_empty((2, weight.shape[0]), dtype=torch.float64),
    )
    return list(itertools.compress(gradients, needed))


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *settings: Any
) -> list[Tensor]:
    """Those of x, the weight and the bias that are needed. The bias's is the first row of sums."""
    gradients, shift, tf32 = [], as_shift(*settings), allows_tf32()
    if needed[0]:
        out = None if _is_channels_last(dy) else new_image(x, x.shape)
        gradients.append(
            ops.shift_conv_input_gradient(dy, weight, shift, x.shape[2:], tf32=tf32, out=out)
        )
    if needed[1]:
        gradients.append(ops.shift_conv_weight_gradient(x, dy, shift, tf32=tf32).view_as(weight))
    if needed[2]:
        gradients.append(ops.channel_sums(dy))
    return gradients


_shift_conv_backward = define(
    f"shift_conv_backward(Tensor dy, Tensor x, Tensor weight, bool[] needed, {_SHIFT}) -> Tensor[]",
    _backward,
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shift = inputs[3:]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needed = [bool(wanted) for wanted in ctx.needs_input_grad[:3]]
    gradients = iter(_shift_conv_backward(dy, *ctx.saved_tensors, needed, *ctx.shift))
    dx, dw, sums = [next(gradients) if wanted else None for wanted in needed]
    return dx, dw, None if sums is None else sums[0], *[None] * len(ctx.shift)


shift_conv = define_with_gradient(
    f"shift_conv(Tensor x, Tensor weight, Tensor? bias, {_SHIFT}) -> Tensor",
    _forward,
    _new_output,
    _save,
    _differentiate,
)
