"""The integer tensors of a quantized model. Q is a QuantizeLinear, and DQ a DequantizeLinear."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input
from convpack._rewriter.format.steps import FLOAT, RANGES, Type
from convpack._rewriter.shifts.movement import data_ports


@dataclass(frozen=True)
class Conversion:
    """A Q or a DQ with one constant scale and zero point."""

    narrow: ir.DataType | None
    wide: ir.DataType | None
    scale: Array
    zero: Array


def conversion_of(node: ir.Node | None, op_type: str) -> Conversion | None:
    """If the node is of that type, and computes in no precision of its own."""
    if node is None or not _graph.is_standard(node, op_type) or not _graph.is_per_tensor(node):
        return None
    scale, zero = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "", 0)
    if scale is None or zero is None or attribute(node, "precision", 0) not in (0, FLOAT):
        return None
    source, result = first_input(node).dtype, node.outputs[0].dtype
    narrow, wide = (result, source) if op_type == "QuantizeLinear" else (source, result)
    # Far from the ends of fp32, so that no product or ratio of scales leaves it.
    is_usable = 2.0**-40 < float(scale.item()) < 2.0**40
    return Conversion(narrow, wide, scale, zero) if is_usable else None


def grid_of(node: ir.Node | None, op_type: str) -> Type | None:
    """Of a Q or a DQ, as `op_type` asks, that has one fp32 scale."""
    found = conversion_of(node, op_type)
    if found is None or found.narrow is None or found.narrow not in RANGES:
        return None
    is_usable = found.scale.dtype == np.float32 and found.wide in (FLOAT, None)
    return Type(found.narrow, found.scale.item(), int(found.zero.item())) if is_usable else None


def note_grid(node: ir.Node, grids: dict[ir.Value, Type]) -> None:
    """Record the grid that its results lie on: as integers, or as the floats they stand for."""
    grid = grid_of(node, "QuantizeLinear") or grid_of(node, "DequantizeLinear")
    if grid is None and grids and (ports := data_ports(node)):
        found = {grids.get(value) for port in ports if (value := node.inputs[port]) is not None}
        keeps_values = node.op_type not in ("Sub", "Mul", "Pad") or _pads_floats_with_zeros(node)
        grid = found.pop() if len(found) == 1 and keeps_values else None
    if grid is not None:
        grids |= dict.fromkeys(node.outputs, grid)


def _pads_floats_with_zeros(node: ir.Node) -> bool:
    fill = _graph.operand(node, 2, "value", 0.0) if node.op_type == "Pad" else None
    return fill is not None and not fill.any() and node.outputs[0].dtype == FLOAT


@dataclass(frozen=True)
class Dequantized:
    """What a DQ of constants reads. Scales and zero points have the rank of the integers."""

    integers: Array
    scale: Array
    zero: Array

    @staticmethod
    def of(value: ir.Value | None) -> "Dequantized | None":
        node = None if value is None else value.producer()
        if node is None or not _graph.is_standard(node, "DequantizeLinear"):
            return None
        integers, scale = map(_graph.constant, node.inputs[:2])
        zero = _graph.operand(node, 2, "", 0)
        if integers is None or scale is None or zero is None or attribute(node, "block_size"):
            return None
        if not ir.DataType.from_numpy(integers.dtype).is_integer() or scale.dtype != np.float32:
            return None
        shape = [1] * integers.ndim
        if scale.size > 1:
            axis = attribute(node, "axis", 1)
            if not -integers.ndim <= axis < integers.ndim or scale.shape != (integers.shape[axis],):
                return None
            shape[axis] = -1
        if zero.size not in (1, scale.size) or node.outputs[0].dtype not in (FLOAT, None):
            return None
        return Dequantized(integers, scale.reshape(shape), zero.astype(np.int64).reshape(shape))

    def floats(self) -> Array:
        centred = self.integers.astype(np.int64) - self.zero
        return np.asarray(centred.astype(np.float32) * self.scale)


def known_floats(value: ir.Value | None) -> Array | None:
    """A constant, quantized or not."""
    quantized = Dequantized.of(value)
    return _graph.constant(value) if quantized is None else quantized.floats()
