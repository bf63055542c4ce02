from typing import Any

import torch
from torch import Tensor, nn

from convpack._arrays.call import choice
from convpack._arrays.images import Sizes, per_axis
from convpack._arrays.norm import ACTIVATIONS
from convpack._errors import ArgumentError
from convpack._torch.common import autocast, is_exporting
from convpack._torch.conv_norm_operator import conv_norm_act


class ConvNormAct2d(nn.Module):
    """`conv`, a Conv2d with no bias; `norm`, a BatchNorm2d; and identity, relu or hard_swish.

    While the norm trains, they are one operator, whose convolution also gives the statistics.
    Otherwise they run as PyTorch's own, and `rewrite-onnx` fuses them for deployment.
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
        self.activation = (nn.Identity, nn.ReLU, nn.Hardswish)[
            choice("activation", activation, ACTIVATIONS)
        ]()
        self._activation_name = activation

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        # A norm that was swapped, as for a SyncBatchNorm, must do its own work.
        if not norm.training or type(norm) is not nn.BatchNorm2d or is_exporting():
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

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        norm = self.norm
        if count < 2:
            raise ArgumentError("x", "gives one value for each channel, which has no variance")
        if not norm.track_running_stats:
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
