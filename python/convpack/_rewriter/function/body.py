"""Writes standard nodes, in whichever opset the model has."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack._graph import Array

FLOAT, BOOL, INT64 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT64

Sizes = Sequence[int | ir.Value]
"""Each value is an int64 tensor of shape [1]."""


class Body:
    def __init__(self, opset: int, prefix: str = "") -> None:
        self.opset, self._prefix = opset, prefix
        self.nodes: list[ir.Node] = []
        # Not on the values themselves, where they would be written into the function.
        self.types: dict[ir.Value, ir.DataType] = {}
        self._cache: dict[Hashable, ir.Value] = {}

    def outputs(
        self, op_type: str, inputs: Sequence[ir.Value | None], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        name = f"{self._prefix}n{len(self.nodes)}"
        outputs = [ir.Value(name=f"{name}_{index}") for index in range(count)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(ir.node(op_type, inputs, given, outputs=outputs, name=name))
        if inputs and inputs[0] is not None:
            self.types |= dict.fromkeys(outputs, self.types[inputs[0]])
        return outputs

    def op(
        self,
        op_type: str,
        *inputs: ir.Value | float | None,
        gives: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Numbers, and by default the result, have the type of the first tensor."""
        dtype = next((self.types[x] for x in inputs if isinstance(x, ir.Value)), FLOAT)
        operands = [self.number(x, dtype) if isinstance(x, float | int) else x for x in inputs]
        (output,) = self.outputs(op_type, operands, 1, **attributes)
        self.types[output] = gives or dtype
        return output

    def once(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def array(self, array: Array) -> ir.Value:
        tensor = ir.Tensor(array)
        key = (tensor.dtype, array.shape, array.tobytes())
        return self.once(key, lambda: self.op("Constant", gives=tensor.dtype, value=tensor))

    def number(self, value: float, dtype: ir.DataType) -> ir.Value:
        """A Cast rounds it, so that the function still has all its digits once it is widened."""
        return self.cast(self.array(np.array(value, np.float32)), dtype)

    def ints(self, values: Sizes) -> ir.Value:
        if not any(isinstance(value, ir.Value) for value in values):
            return self.array(np.array(values, np.int64))
        parts = [value if isinstance(value, ir.Value) else self.ints([value]) for value in values]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self.types[x] == dtype:
            return x
        return self.once((x, dtype), lambda: self.op("Cast", x, gives=dtype, to=dtype))

    def shape(self, x: ir.Value) -> ir.Value:
        return self.once((x, "shape"), lambda: self.op("Shape", x, gives=INT64))

    def reshape(self, x: ir.Value, shape: Sizes) -> ir.Value:
        return self.op("Reshape", x, self.ints(shape))

    def slice(
        self, x: ir.Value, axis: int, start: int | ir.Value, end: int | ir.Value, step: int = 1
    ) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, *(self.ints([n]) for n in (start, end, axis, step)))

    def split(self, x: ir.Value, axis: int, sizes: Sequence[int]) -> Sequence[ir.Value]:
        if len(sizes) == 1:
            return [x]
        if self.opset < 13:
            return self.outputs("Split", [x], len(sizes), axis=axis, split=sizes)
        return self.outputs("Split", [x, self.ints(sizes)], len(sizes), axis=axis)

    def take(self, x: ir.Value, axis: int, indices: list[int]) -> ir.Value:
        if indices == list(range(indices[0], indices[-1] + 1)):
            return self.slice(x, axis, indices[0], indices[-1] + 1)
        return self.op("Gather", x, self.ints(indices), axis=axis)

    def pad(self, x: ir.Value, pads: Sizes, mode: str = "constant", value: float = 0) -> ir.Value:
        if self.opset < 11:
            return self.op("Pad", x, pads=pads, mode=mode, value=float(value) or None)
        return self.op("Pad", x, self.ints(pads), *[value] * bool(value), mode=mode)

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset < (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, x, axes=axes)
        return self.op(op_type, x, self.ints(axes))

    def scaled(self, x: ir.Value, factor: ir.Value | float) -> ir.Value:
        return x if factor == 1 else self.op("Mul", x, factor)
