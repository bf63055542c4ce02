"""`torch.ops.convpack.shift_conv`, with its gradient. `runs` is flat, four numbers to a run."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convpack import ops
from convpack._arrays.repeats import repeatable
from convpack._arrays.shift import output_size
from convpack._torch.common import allows_tf32, new_image
from convpack._torch.library import define, define_with_gradient, differentiable_gradients
from convpack._torch.standard_shift import standard_shift_conv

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


def _new_image(x: Tensor, weight: Tensor, stride: Sequence[int], border: str) -> Tensor:
    torch._check_value(x.dim() == 4, lambda: f"argument 'x' has {x.dim()} axes, but must have 4")
    return new_image(x, (x.shape[0], weight.shape[0], *output_size(x.shape[2:], stride, border)))


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None, *shift: Any) -> Tensor:
    _, stride, border, _ = shift
    return _new_image(x, weight, stride, border)


@repeatable
def _compute(
    x: Tensor, weight: Tensor, bias: Tensor | None, shift: ops.Shift, tf32: bool
) -> Tensor:
    y = _new_image(x, weight, shift._strides, shift._border)
    return ops.shift_conv(x, weight, shift, bias, tf32=tf32, out=y)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *shift: Any) -> Tensor:
    return _compute(x, weight, bias, as_shift(*shift), allows_tf32())


def _new_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *shift: Any
) -> list[Tensor]:
    gradients = (
        new_image(x, x.shape),
        weight.new_empty(weight.shape),
        x.new_empty((2, weight.shape[0]), dtype=torch.float64),
    )
    return list(itertools.compress(gradients, needed))


@repeatable
def _compute_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], shift: ops.Shift, tf32: bool
) -> tuple[Tensor, ...]:
    gradients = _new_gradients(dy, x, weight, needed)
    outputs = iter(gradients)
    if needed[0]:
        ops.shift_conv_input_gradient(dy, weight, shift, x.shape[2:], tf32=tf32, out=next(outputs))
    if needed[1]:
        ops.shift_conv_weight_gradient(x, dy, shift, tf32=tf32, out=next(outputs))
    if needed[2]:
        ops.channel_sums(dy, out=next(outputs))
    return tuple(gradients)


def _backward(
    dy: Tensor, x: Tensor, weight: Tensor, needed: list[bool], *shift: Any
) -> list[Tensor]:
    """Those of x, the weight and the bias that are needed. The bias's is the first row of sums."""
    return list(_compute_gradients(dy, x, weight, needed, as_shift(*shift), allows_tf32()))


_shift_conv_backward = define(
    f"shift_conv_backward(Tensor dy, Tensor x, Tensor weight, bool[] needed, {_SHIFT}) -> Tensor[]",
    _backward,
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shift = inputs[3:]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needed, rest = list(ctx.needs_input_grad[:3]), [None] * len(ctx.shift)
    if torch.is_grad_enabled():
        x, weight = ctx.saved_tensors
        bias = x.new_zeros(len(weight), requires_grad=True)  # No gradient depends on its value.

        def standard(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return standard_shift_conv(x, weight, bias, *ctx.shift)

        return *differentiable_gradients(standard, (x, weight, bias), needed, dy), *rest
    gradients = iter(_shift_conv_backward(dy, *ctx.saved_tensors, needed, *ctx.shift))
    dx, dw, sums = [next(gradients) if wanted else None for wanted in needed]
    return dx, dw, None if sums is None else sums[0], *rest


shift_conv = define_with_gradient(
    f"shift_conv(Tensor x, Tensor weight, Tensor? bias, {_SHIFT}) -> Tensor",
    _forward,
    _new_output,
    _save,
    _differentiate,
)
