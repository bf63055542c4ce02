"""Shift-conv layers. Their parameters have the shapes and the start of a 1x1 Conv2d's."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convpack._arrays.images import Sizes, per_axis, whole
from convpack._errors import ArgumentError
from convpack._torch.common import autocast, needs_standard_operators
from convpack._torch.shift_operator import as_shift, shift_conv
from convpack._torch.standard_shift import standard_shift_conv

_FASTEST_RUN = 8


class _ShiftConv(nn.Module):
    def __init__(
        self,
        directions: Sequence[tuple[int, int, int]],
        out_channels: int,
        stride: Sizes,
        border: str,
        frames: int,
        bias: bool,
        **factory: Any,
    ) -> None:
        super().__init__()
        runs = [n for key, run in itertools.groupby(directions) for n in (len(list(run)), *key)]
        self._shift = (runs, per_axis("stride", stride, 2), border, frames)
        as_shift(*self._shift)  # Bad settings fail here, and not at the first batch.
        conv = nn.Conv2d(
            len(directions), whole("out_channels", out_channels, 1), 1, bias=bias, **factory
        )
        self.weight = conv.weight
        self.register_parameter("bias", conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        if needs_standard_operators():
            return standard_shift_conv(x, self.weight, self.bias, *self._shift)
        x, weight = autocast(x, self.weight)
        return shift_conv(x, weight, self.bias, *self._shift)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}, {as_shift(*self._shift)}"


class ShiftConv2d(_ShiftConv):
    """Shifts each channel to one tap of an odd `kernel_size`, and applies a 1x1 convolution.

    The channels fall into a group for each tap, row by row. The groups are as equal as they can be
    in whole runs of eight channels, which is fastest, or else in single channels. `offsets` may
    give each channel's (dy, dx) instead.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        *,
        border: str = "zero",
        offsets: Sequence[Sequence[int]] | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels = whole("in_channels", in_channels, 1)
        if offsets is None:
            offsets = _grid(channels, per_axis("kernel_size", kernel_size, 2))
        if len(offsets) != channels or any(len(offset) != 2 for offset in offsets):
            raise ArgumentError("offsets", f"must hold (dy, dx) for each of {channels} channels")
        directions = [
            (0, whole("offsets", dy, -127, 127), whole("offsets", dx, -127, 127))
            for dy, dx in offsets
        ]
        super().__init__(
            directions, out_channels, stride, border, 1, bias, device=device, dtype=dtype
        )


class TemporalShiftConv2d(_ShiftConv):
    """TSM's layer, on a batch of whole clips of `frames` images.

    The first `in_channels // fold_div` channels read the next frame, and as many more read the one
    before. Then comes a 1x1 convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        frames: int,
        stride: Sizes = 1,
        *,
        fold_div: int = 8,
        border: str = "zero",
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        fold = whole("in_channels", in_channels, 1) // whole("fold_div", fold_div, 2)
        directions = (
            [(1, 0, 0)] * fold + [(-1, 0, 0)] * fold + [(0, 0, 0)] * (in_channels - 2 * fold)
        )
        super().__init__(
            directions, out_channels, stride, border, frames, bias, device=device, dtype=dtype
        )


def _grid(channels: int, size: Sequence[int]) -> list[tuple[int, ...]]:
    if not all(taps % 2 for taps in size):
        raise ArgumentError("kernel_size", f"is {tuple(size)}, but must be odd")
    taps = list(itertools.product(*(range(-(n // 2), n // 2 + 1) for n in size)))
    has_runs = channels % _FASTEST_RUN == 0 and channels >= _FASTEST_RUN * len(taps)
    unit = _FASTEST_RUN if has_runs else 1
    return [taps[channel // unit * len(taps) // (channels // unit)] for channel in range(channels)]
