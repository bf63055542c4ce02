import dataclasses
import math

import numpy as np
import onnx_ir as ir

from convpack._graph import Array
from convpack._operators.body import Body
from convpack._operators.epilogue import WithEpilogue
from convpack._operators.window import WithWindow

_FILTER_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvBiasAct(WithWindow, WithEpilogue):
    CONSTANTS = ("weights", "table")

    channels: int
    filters: int
    group: int = 1

    @property
    def is_depthwise(self) -> bool:
        return self.group > 1 and self.group == self.channels

    def needs_channels_last(self) -> set[str]:
        if self.channels < 16 or self.channels % 2:
            return set()
        if self.is_depthwise:
            return {"x_layout", "y_layout"} if self.channels % 4 == 0 else set()
        # Each tap, and each tile of filters, reads the input again.
        return {"x_layout"} if math.prod(self.kernel_shape) > 1 or self.filters > 64 else set()

    def standard_weights_shape(self) -> tuple[int, ...]:
        return (self.filters, self.channels // self.group, *self.kernel_shape)

    def pack(self, weights: Array) -> Array:
        """From the layout of ONNX's Conv to the one that docs/operators.md describes."""
        rows = np.moveaxis(weights, 1, -1).reshape(self.filters, -1)
        if self.is_depthwise:
            return rows.T
        return np.pad(rows, [(0, 0), (0, -rows.shape[1] % _FILTER_ALIGNMENT)])

    def unpack(self, body: Body, packed: ir.Value) -> ir.Value:
        group_channels = self.standard_weights_shape()[1]
        depth = math.prod(self.kernel_shape) * group_channels
        rows = (
            body.op("Transpose", packed) if self.is_depthwise else body.slice(packed, 1, 0, depth)
        )
        weights = body.reshape(rows, self.filters, *self.kernel_shape, group_channels)
        last = len(self.kernel_shape) + 1
        return body.op("Transpose", weights, perm=[0, last, *range(1, last)])

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        weights = self.unpack(body, inputs["weights"])
        sums = body.op("Conv", inputs["x"], weights, group=self.group, **self.standard_window())
        return self.finish(body, sums, inputs)
