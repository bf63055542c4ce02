"""Unpacks a layer's weights to the layout of ONNX's Conv or ConvTranspose."""

import dataclasses
import itertools
import math
from typing import Any, Self

import numpy as np

from convpack._rewriter.opset1.node import Array, Released

_MOST_PHASES = 4096


@dataclasses.dataclass
class Layer:
    channels: int
    filters: int
    group: int = 1
    window: dict[str, Any] = dataclasses.field(default_factory=lambda: {"kernel_shape": [1, 1]})
    alignment: int = 8
    """Zeros pad each phase of a filter to a multiple of this."""

    @classmethod
    def of(cls, old: Released) -> Self:
        """For an operator that has all of a convolution's attributes."""
        channels, filters, group = map(old.number, ("channels", "filters", "group"))
        old.require(channels % group == filters % group == 0, "its group does not fit its channels")
        window = old.window()
        old.require(math.prod(window["kernel_shape"]) <= 2**20, "its window has too many taps")
        if old.get("output_padding", None) is not None:
            window["output_padding"] = old.numbers("output_padding", old.axes, least=0)
            old.require(math.prod(window["strides"]) <= _MOST_PHASES, "it has too many phases")
        return cls(channels, filters, group, window)

    @property
    def op_type(self) -> str:
        return "ConvTranspose" if "output_padding" in self.window else "Conv"

    @property
    def is_depthwise(self) -> bool:
        return self.group == self.channels > 1

    def _phases(self) -> list[list[int]]:
        """The taps of each, in their packed order. A plain convolution has one."""
        kernel = self.window["kernel_shape"]
        taps = np.arange(math.prod(kernel)).reshape(kernel)
        if self.op_type == "Conv":
            return [taps.ravel().tolist()]
        dilations = self.window.get("dilations", [1] * len(kernel))
        axes = [
            [
                np.flatnonzero(np.arange(size) * dilation % stride == phase)[::-1]
                for phase in range(stride)
            ]
            for size, stride, dilation in zip(
                kernel, self.window["strides"], dilations, strict=True
            )
        ]
        return [taps[np.ix_(*phase)].ravel().tolist() for phase in itertools.product(*axes)]

    def _lengths(self) -> list[int]:
        depths = [len(taps) * self.channels // self.group for taps in self._phases()]
        return depths if self.is_depthwise else [n + -n % self.alignment for n in depths]

    def packed_shape(self) -> tuple[int, int]:
        length = sum(self._lengths())
        return (length, self.filters) if self.is_depthwise else (self.filters, length)

    def split(self, packed: Array) -> list[Array]:
        """For each phase, [filters, taps, the group's channels]."""
        rows, depth = packed.T if self.is_depthwise else packed, self.channels // self.group
        starts = itertools.accumulate(self._lengths(), initial=0)
        return [
            rows[:, start : start + len(taps) * depth].reshape(self.filters, len(taps), depth)
            for taps, start in zip(self._phases(), starts, strict=False)
        ]

    def unpack(self, packed: Array) -> Array:
        kernel, order = self.window["kernel_shape"], np.argsort(np.hstack(self._phases()))
        weights = np.concatenate(self.split(packed), axis=1)[:, order].swapaxes(1, 2)
        if self.op_type == "Conv":
            return weights.reshape(self.filters, -1, *kernel)
        grouped = weights.reshape(self.group, -1, *weights.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(self.channels, -1, *kernel)
