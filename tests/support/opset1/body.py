"""Writes the nodes of a function, in whichever opset the model has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

END = 2**63 - 1
"""As the end of a slice."""


class Body:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []

    def op(self, op_type: str, *inputs: ir.Value | float | None, **attributes: Any) -> ir.Value:
        operands = [self.floats(x) if isinstance(x, float | int) else x for x in inputs]
        name = f"{op_type.lower()}{len(self.nodes)}"
        node = ir.node(op_type, operands, attributes, outputs=[ir.Value(name=name)], name=name)
        self.nodes.append(node)
        return node.outputs[0]

    def floats(self, values: float | Sequence[float]) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.array(values, np.float32)))

    def ints(self, values: int | Sequence[int]) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.array(values, np.int64)))

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", x, self.ints(shape))

    def slice(self, x: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, self.ints([start]), self.ints([end]), self.ints([axis]))

    def take(self, x: ir.Value, axis: int, indices: list[int]) -> ir.Value:
        if indices == list(range(indices[0], indices[-1] + 1)):
            return self.slice(x, axis, indices[0], indices[-1] + 1)
        return self.op("Gather", x, self.ints(indices), axis=axis)

    def pad(self, x: ir.Value, pads: list[int]) -> ir.Value:
        return (
            self.op("Pad", x, pads=pads) if self.opset < 11 else self.op("Pad", x, self.ints(pads))
        )

    def summed(self, x: ir.Value, axis: int) -> ir.Value:
        if self.opset < 13:
            return self.op("ReduceSum", x, axes=[axis], keepdims=0)
        return self.op("ReduceSum", x, self.ints([axis]), keepdims=0)

    def mean(self, x: ir.Value, axes: list[int]) -> ir.Value:
        if self.opset < 18:
            return self.op("ReduceMean", x, axes=axes)
        return self.op("ReduceMean", x, self.ints(axes))

    def subsampled(self, x: ir.Value, strides: tuple[int, ...]) -> ir.Value:
        """Slice has no steps in opset 9."""
        return self.op("AveragePool", x, kernel_shape=[1, 1], strides=strides)

    def scaled(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.op("Mul", x, factor)
