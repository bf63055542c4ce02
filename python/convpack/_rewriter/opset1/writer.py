"""Writes the standard nodes that take the place of one released node, in the model's opset."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack._rewriter.opset1.node import Array, Released

END = 2**63 - 1
"""As the end of a slice."""

FLOAT = ir.DataType.FLOAT


@dataclasses.dataclass
class Writer:
    """Images are channels-first, from `image` to `finish`."""

    old: Released
    dtype: ir.DataType
    """The operator's type T."""
    opset: int
    taken_names: set[str | None]
    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    heir: ir.Node | None = None
    """The node that takes the old one's name, if that is not the last."""

    def value(self, kind: str) -> ir.Value:
        stem = f"{self.old.node.name or self.old.output.name}/{kind}"
        names = (f"{stem}_{number}" for number in itertools.count(len(self.nodes)))
        name = next(name for name in names if name not in self.taken_names)
        self.taken_names.add(name)
        return ir.Value(name=name)

    def op(self, op_type: str, *inputs: ir.Value | Array | float, **attributes: Any) -> ir.Value:
        """A bare number is an fp32 constant."""
        operands = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        y = self.value(op_type)
        self.nodes.append(ir.node(op_type, operands, attributes, outputs=[y], name=y.name))
        return y

    def core(self, op_type: str, *inputs: ir.Value | Array | float, **attributes: Any) -> ir.Value:
        y = self.op(op_type, *inputs, **attributes)
        self.heir = self.nodes[-1]
        return y

    def constant(self, values: Array | float) -> ir.Value:
        array = np.array(values, np.float32 if isinstance(values, int | float) else None, order="C")
        value, graph = self.value("constant"), self.old.node.graph
        value.const_value = ir.tensor(array, name=value.name)
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
        assert graph is not None
        graph.register_initializer(value)
        return value

    def require_opset(self, opset: int) -> None:
        self.old.require(self.opset >= opset, f"it needs opset {opset}, and has {self.opset}")

    def widened(self, x: ir.Value) -> ir.Value:
        """Tables are fp32, a sum may not fit fp16 before its scale, and few nodes take bf16."""
        return x if self.dtype == FLOAT else self.op("Cast", x, to=FLOAT)

    def rounded(self, y: ir.Value) -> ir.Value:
        return y if self.dtype == FLOAT else self.op("Cast", y, to=self.dtype)

    def slice(self, x: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, ints(start), ints(end), ints(axis))

    def subsampled(self, x: ir.Value, strides: Sequence[int]) -> ir.Value:
        if set(strides) == {1}:
            return x
        if self.opset < 10:  # Slice has no steps yet.
            return self.op("AveragePool", x, kernel_shape=[1, 1], strides=strides)
        return self.op("Slice", x, ints(0, 0), ints(END, END), ints(2, 3), ints(*strides))

    def pad(self, x: ir.Value, rank: int, axis: int, before: int, after: int) -> ir.Value:
        pads = [0] * 2 * rank
        pads[axis], pads[rank + axis] = before, after
        return self.op("Pad", x, pads=pads) if self.opset < 11 else self.op("Pad", x, ints(*pads))

    def image(self, name: str = "x") -> ir.Value:
        x = self.old.inputs[name]
        order = _to_channels_first(self.old[f"{name if name == 'residual' else 'x'}_layout"])
        if order == sorted(order):
            return x
        source = x.producer()
        if source is not None and _transposes(source, np.argsort(order).tolist()):
            return source.inputs[0] or x
        return self.op("Transpose", x, perm=order)

    def finish(self, y: ir.Value, dtype: ir.DataType) -> None:
        """Put the new nodes in the place of the old one."""
        node, old = self.old.node, self.old.output
        if not self.nodes or y is not self.nodes[-1].outputs[0]:
            y = self.op("Identity", y)
        y.dtype = dtype
        (self.heir or self.nodes[-1]).name = node.name
        order = _to_channels_first(self.old["y_layout"])
        if order != sorted(order):
            for reader in old.consumers():
                if _transposes(reader, order):
                    reader.op_type = "Identity"
                    reader.attributes.clear()
                    reader.replace_input_with(0, y)
            y = self.op("Transpose", y, perm=np.argsort(order).tolist())
        assert node.graph is not None
        node.graph.insert_before(node, self.nodes)
        y.dtype, y.shape, y.doc_string = dtype, old.shape, old.doc_string
        y.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(y, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        y.name = old.name


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def _to_channels_first(layout: str) -> list[int]:
    return [layout.index(axis) for axis in "NCDHW" if axis in layout]


def _transposes(node: ir.Node, order: list[int]) -> bool:
    is_transpose = (node.domain, node.op_type) == ("", "Transpose")
    return is_transpose and list(node.attributes.get_ints("perm", ())) == order
