"""`torch.ops.convpack.conv_norm_act`, with its gradient.

Its results are y, the convolution's own result, and that one's mean and variance. Only y has a
gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from convpack import ops
from convpack._arrays.repeats import repeatable
from convpack._torch.common import allows_tf32, new_image
from convpack._torch.library import define, define_with_gradient, differentiable_gradients

_SETTINGS = "int[] stride, int[] padding, int[] dilation, int groups, float epsilon, str activation"
ACTIVATION_MODULES = {"identity": nn.Identity, "relu": nn.ReLU, "hard_swish": nn.Hardswish}

_Four = tuple[Tensor, Tensor, Tensor, Tensor]


def _split(
    tf32: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    epsilon: float,
    activation: str,
) -> tuple[dict[str, Any], dict[str, Any]]:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return window | {"tf32": tf32}, {"epsilon": epsilon, "activation": activation}


def _new_statistics(x: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(channels, dtype=dtype), x.new_empty(channels, dtype=dtype)


def _new_outputs(
    x: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *rest: Any,
) -> _Four:
    torch._check_value(x.dim() == 4, lambda: f"argument 'x' has {x.dim()} axes, but must have 4")
    size = [
        (x.shape[2 + i] + 2 * padding[i] - (weight.shape[2 + i] - 1) * dilation[i] - 1) // stride[i]
        + 1
        for i in range(2)
    ]
    for count in size:
        torch._check_value(count > 0, lambda: "argument 'x' is smaller than the window")
    shape = (x.shape[0], weight.shape[0], *size)
    return new_image(x, shape), new_image(x, shape), *_new_statistics(x, weight.shape[0])


@repeatable
def _forward(
    tf32: bool, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, *settings: Any
) -> _Four:
    y, inner, mean, variance = outputs = _new_outputs(x, weight, gamma, beta, *settings)
    (conv, norm), sums = _split(tf32, *settings), x.new_empty((2, len(mean)), dtype=torch.float64)
    ops.conv(x, weight, sums=sums, out=inner, **conv)
    ops.batch_norm(inner, gamma, beta, sums=sums, out=(y, mean, variance), **norm)
    return outputs


def _new_gradients(dy: Tensor, saved: list[Tensor], needed: list[bool], *settings: Any) -> _Four:
    """Those that are not needed are empty."""
    x, weight = saved[:2]
    dx = new_image(x, x.shape) if needed[0] else x.new_empty(0)
    return (
        dx,
        torch.empty_like(weight) if needed[1] else x.new_empty(0),
        *_new_statistics(x, weight.shape[0]),
    )


@repeatable
def _backward(
    tf32: bool, dy: Tensor, saved: list[Tensor], needed: list[bool], *settings: Any
) -> _Four:
    dx, dw, dgamma, dbeta = gradients = _new_gradients(dy, saved, needed)
    (x, weight, gamma, beta, inner, mean, variance), (conv, norm) = saved, _split(tf32, *settings)
    dinner = ops.batch_norm_gradient(
        inner, dy, gamma, beta, mean, variance, out=(None, dgamma, dbeta), **norm
    )[0]
    if needed[0]:
        ops.conv_input_gradient(dinner, weight, x.shape[2:], out=dx, **conv)
    if needed[1]:
        ops.conv_weight_gradient(x, dinner, weight.shape[2:], out=dw, **conv)
    return gradients


_conv_norm_act_backward = define(
    f"conv_norm_act_backward(Tensor dy, Tensor[] saved, bool[] needed, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _backward(allows_tf32(), *arguments),
    _new_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Four) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[4:]


def _standard(settings: tuple[Any, ...], x: Tensor, weight: Tensor, *affine: Tensor) -> Tensor:
    *window, epsilon, activation = settings
    gamma, beta = (part.to(torch.promote_types(x.dtype, torch.float32)) for part in affine)
    inner = functional.conv2d(x, weight, None, *window)
    y = functional.batch_norm(inner, None, None, gamma, beta, training=True, eps=epsilon)
    return ACTIVATION_MODULES[activation]()(y)


def _differentiate(ctx: Any, dy: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
    rest = [None] * len(ctx.settings)
    if dy is None:
        return None, None, None, None, *rest
    if torch.is_grad_enabled():
        standard, inputs = functools.partial(_standard, ctx.settings), ctx.saved_tensors[:4]
        return *differentiable_gradients(standard, inputs, ctx.needs_input_grad[:4], dy), *rest
    needed = [bool(wanted) for wanted in ctx.needs_input_grad[:2]]
    dx, dw, dgamma, dbeta = _conv_norm_act_backward(
        dy, list(ctx.saved_tensors), needed, *ctx.settings
    )
    return dx if needed[0] else None, dw if needed[1] else None, dgamma, dbeta, *rest


conv_norm_act = define_with_gradient(
    f"conv_norm_act(Tensor x, Tensor weight, Tensor gamma, Tensor beta, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _forward(allows_tf32(), *arguments),
    _new_outputs,
    _save,
    _differentiate,
)
