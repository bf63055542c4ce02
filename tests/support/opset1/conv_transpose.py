import dataclasses
import itertools
import math

import numpy as np
import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.conv import FILTER_ALIGNMENT, WithFilters, pad_filters


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvTransposeBiasAct(WithFilters):
    output_padding: tuple[int, ...]

    def standard_weights_shape(self) -> tuple[int, ...]:
        return (self.channels, self.filters // self.group, *self.kernel_shape)

    def phases(self) -> list[list[int]]:
        """The taps that reach each position within the stride, in their packed order."""
        axes = [
            [
                [tap for tap in reversed(range(size)) if tap * dilation % stride == phase]
                for phase in range(stride)
            ]
            for size, stride, dilation in zip(
                self.kernel_shape, self.strides, self.dilations, strict=True
            )
        ]
        return [
            [int(np.ravel_multi_index(tap, self.kernel_shape)) for tap in itertools.product(*phase)]
            for phase in itertools.product(*axes)
        ]

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """From the layout of ONNX's ConvTranspose to [filters, depth] for each phase."""
        grouped = weights.reshape(self.group, self.channels // self.group, weights.shape[1], -1)
        filters = np.moveaxis(grouped, 1, -1).reshape(self.filters, grouped.shape[-1], -1)
        return [filters[:, taps].reshape(self.filters, -1) for taps in self.phases()]

    def pack(self, weights: np.ndarray, alignment: int = FILTER_ALIGNMENT) -> np.ndarray:
        """To the layout that docs/operators.md describes."""
        phases = self.split(weights)
        return (
            np.hstack(phases).T
            if self.is_depthwise
            else np.hstack([pad_filters(phase, alignment) for phase in phases])
        )

    def _unpack(self, body: Body, packed: ir.Value, alignment: int) -> ir.Value:
        group_channels, group_filters = self.channels // self.group, self.filters // self.group
        starts, length = [0] * math.prod(self.kernel_shape), 0
        for taps in self.phases():
            for position, tap in enumerate(taps):
                starts[tap] = length + position * group_channels
            length += self.packed_length(len(taps), alignment)
        rows = body.op("Transpose", packed) if self.is_depthwise else packed
        channels = body.reshape(body.ints(range(group_channels)), -1, 1)
        weights = body.op("Gather", rows, body.op("Add", channels, body.ints(starts)), axis=1)
        grouped = body.reshape(weights, self.group, group_filters, group_channels, -1)
        swapped = body.op("Transpose", grouped, perm=[0, 2, 1, 3])
        return body.reshape(swapped, *self.standard_weights_shape())

    def sums(
        self, body: Body, x: ir.Value, packed: ir.Value, alignment: int = FILTER_ALIGNMENT
    ) -> ir.Value:
        return body.op(
            "ConvTranspose",
            x,
            self._unpack(body, packed, alignment),
            group=self.group,
            output_padding=self.output_padding,
            **self.standard_window(),
        )

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.finish(body, self.sums(body, inputs["x"], inputs["weights"]), inputs)
