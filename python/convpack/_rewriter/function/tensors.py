"""The value that holds each step's result, and its conversions to and from floats."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack._graph import PACKED_TYPES
from convpack._rewriter.format.steps import RANGES, Size, Step, Type, ranks
from convpack._rewriter.format.weights import stored_size
from convpack._rewriter.function.body import FLOAT, Body


class Tensors:
    def __init__(self, body: Body, steps: Sequence[Step]) -> None:
        self.body, self.ranks = body, ranks(steps)
        self.stored: dict[Step, ir.Value] = {}

    def sizes(self, sizes: Sequence[Size]) -> list[int | ir.Value]:
        return [self.stored[size] if isinstance(size, Step) else size for size in sizes]

    def read(self, step: Step, dtype: ir.DataType) -> ir.Value:
        """The values that it stands for."""
        body, x = self.body, self.stored[step]
        if not step.type.is_grid and body.types[x] not in PACKED_TYPES:
            return body.cast(x, dtype)
        floats = body.once(
            (x, step.type),
            lambda: self._fenced(
                body.op("DequantizeLinear", x, *self._grid(step.type), gives=FLOAT), step.type
            ),
        )
        return body.cast(floats, dtype)

    def rounded(self, y: ir.Value, to: Type) -> ir.Value:
        body = self.body
        if to.is_grid or to.dtype in PACKED_TYPES:
            y = self._fenced(body.cast(y, FLOAT), to)
            return body.op("QuantizeLinear", y, *self._grid(to), gives=to.dtype)
        if to.dtype in RANGES:
            lowest, highest = RANGES[to.dtype]
            y = body.op("Min", body.op("Max", body.cast(y, FLOAT), lowest), highest)
            y = body.op("Round", y) if body.opset >= 11 else y  # Older models can only truncate.
        return body.cast(y, to.dtype)

    def _fenced(self, floats: ir.Value, grid: Type) -> ir.Value:
        """ONNX Runtime would fuse a 4-bit rounding with a Conv or a pool, and then refuse that."""
        return self.body.op("Max", floats, -np.inf) if grid.dtype in PACKED_TYPES else floats

    def _grid(self, grid: Type) -> tuple[ir.Value, ir.Value]:
        scale, zero = np.array(grid.scale or 1, np.float32), np.array(grid.zero, grid.dtype.numpy())
        return self.body.array(scale), self.body.array(zero)

    def take_apart(self, flat: ir.Value, constants: Sequence[Step]) -> None:
        """With one Split, since a runtime would copy the whole tensor to fold each Slice."""
        body = self.body
        if body.types[flat] == ir.DataType.BFLOAT16:  # The CPU provider cannot split it.
            flat = body.cast(flat, FLOAT)
        parts = body.split(flat, 0, [stored_size(step) for step in constants])
        for step, part in zip(constants, parts, strict=True):
            if step.type.dtype in PACKED_TYPES:
                part = self._unpacked(part, step)
            self.stored[step] = (
                body.reshape(part, step["shape"]) if len(step["shape"]) != 1 else part
            )

    def _unpacked(self, pairs: ir.Value, step: Step) -> ir.Value:
        """As int8, by arithmetic that a runtime can fold."""
        body = self.body

        def modulo_16(x: ir.Value, lowest: int) -> ir.Value:
            sixteens = body.op("Floor", body.op("Div", body.op("Sub", x, lowest), 16))
            return body.op("Sub", x, body.op("Mul", sixteens, 16))

        low = body.reshape(body.cast(pairs, FLOAT), [-1, 1])
        both = body.op("Concat", low, body.op("Floor", body.op("Div", low, 16)), axis=1)
        nibbles = body.reshape(modulo_16(both, RANGES[step.type.dtype][0]), [-1])
        return body.cast(body.slice(nibbles, 0, 0, int(np.prod(step["shape"]))), ir.DataType.INT8)
