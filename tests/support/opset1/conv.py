import dataclasses
import math

import numpy as np
import onnx_ir as ir

from support.opset1.body import Body
from support.opset1.epilogue import WithEpilogue
from support.opset1.window import WithWindow

FILTER_ALIGNMENT = 8


def pad_filters(rows: np.ndarray, alignment: int = FILTER_ALIGNMENT) -> np.ndarray:
    """Zeros make each filter start on 16 bytes."""
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % alignment)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithFilters(WithWindow, WithEpilogue):
    """A convolution, plain or transposed."""

    CONSTANTS = ("weights", "table")

    channels: int
    filters: int
    group: int = 1

    @property
    def is_depthwise(self) -> bool:
        return self.group > 1 and self.group == self.channels

    def packed_length(self, taps: int, alignment: int = FILTER_ALIGNMENT) -> int:
        """What so many taps take of the packed weights: rows if depthwise, and columns if not."""
        depth = taps * self.channels // self.group
        return depth if self.is_depthwise else depth + -depth % alignment


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvBiasAct(WithFilters):
    def standard_weights_shape(self) -> tuple[int, ...]:
        return (self.filters, self.channels // self.group, *self.kernel_shape)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """From the layout of ONNX's Conv to the one that docs/operators.md describes."""
        rows = np.moveaxis(weights, 1, -1).reshape(self.filters, -1)
        return rows.T if self.is_depthwise else pad_filters(rows)

    def _unpack(self, body: Body, packed: ir.Value) -> ir.Value:
        group_channels = self.channels // self.group
        depth = math.prod(self.kernel_shape) * group_channels
        rows = (
            body.op("Transpose", packed) if self.is_depthwise else body.slice(packed, 1, 0, depth)
        )
        weights = body.reshape(rows, self.filters, *self.kernel_shape, group_channels)
        last = len(self.kernel_shape) + 1
        return body.op("Transpose", weights, perm=[0, last, *range(1, last)])

    def sums(self, body: Body, x: ir.Value, packed: ir.Value) -> ir.Value:
        return body.op(
            "Conv", x, self._unpack(body, packed), group=self.group, **self.standard_window()
        )

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        return self.finish(body, self.sums(body, inputs["x"], inputs["weights"]), inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VolumeConv(ConvBiasAct):
    """In three dimensions."""
