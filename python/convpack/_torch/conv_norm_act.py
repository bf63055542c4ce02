from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from convpack._arrays.call import choice
from convpack._arrays.images import Sizes, per_axis
from convpack._arrays.norm import ACTIVATIONS
from convpack._errors import ArgumentError
from convpack._torch.common import autocast, needs_standard_operators
from convpack._torch.conv_norm_operator import ACTIVATION_MODULES, conv_norm_act


class ConvNormAct2d(nn.Module):
    """`conv`, a Conv2d with no bias; `norm`, a BatchNorm2d; and identity, relu or hard_swish.

    While the norm trains, they are one operator, whose convolution also gives the statistics.
    Otherwise, or if one was changed or has a hook, they run as PyTorch's own. `rewrite-onnx` fuses
    them for deployment.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str = "relu",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory = {"device": device, "dtype": dtype}
        window = (
            per_axis("kernel_size", kernel_size, 2),
            per_axis("stride", stride, 2),
            per_axis("padding", padding, 2, 0),
            per_axis("dilation", dilation, 2),
        )
        self.conv = nn.Conv2d(
            in_channels, out_channels, *map(tuple, window), groups, bias=False, **factory
        )
        self.norm = nn.BatchNorm2d(out_channels, eps, momentum, **factory)
        choice("activation", activation, ACTIVATIONS)
        self.activation = ACTIVATION_MODULES[activation]()
        self._activation_name = activation

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        if needs_standard_operators() or not (norm.training and x.numel() and self._is_as_built()):
            return self.activation(norm(conv(x)))
        settings = (
            list(conv.stride),
            list(conv.padding),
            list(conv.dilation),
            conv.groups,
            norm.eps,
            self._activation_name,
        )
        y, _, mean, variance = conv_norm_act(
            *autocast(x, conv.weight), norm.weight, norm.bias, *settings
        )
        self._track(mean, variance, y.numel() // y.shape[1])
        return y

    def _is_as_built(self) -> bool:
        conv, norm = self.conv, self.norm
        kinds = nn.Conv2d, nn.BatchNorm2d, ACTIVATION_MODULES[self._activation_name]
        if not all(map(_is_plain, (conv, norm, self.activation), kinds)):
            return False
        pads_with_zeros = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        is_affine = norm.weight is not None and norm.bias is not None
        return pads_with_zeros and conv.bias is None and is_affine

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        norm = self.norm
        if count < 2:
            raise ArgumentError("x", "gives one value for each channel, which has no variance")
        if not norm.track_running_stats or norm.running_mean is None:
            return
        norm.num_batches_tracked.add_(1)
        dtype = norm.running_mean.dtype
        share = (
            norm.num_batches_tracked.to(dtype).reciprocal()
            if norm.momentum is None
            else norm.momentum
        )
        norm.running_mean.lerp_(mean.to(dtype), share)
        norm.running_var.lerp_((variance * (count / (count - 1))).to(dtype), share)


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling it would do no more than `kind.forward`. Pruning, for one, adds a hook."""
    return (
        nn.utils.parametrize.type_before_parametrizations(module) is kind
        and "forward" not in module.__dict__
        and not (module._forward_pre_hooks or module._forward_hooks)
        and not (module._backward_pre_hooks or module._backward_hooks)
        and not all_modules._has_any_global_hook()
    )
