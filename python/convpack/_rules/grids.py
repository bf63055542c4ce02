"""The integer tensors of a quantized model. Q is a QuantizeLinear, and DQ a DequantizeLinear."""

import dataclasses
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused
from convpack._operators.integers import RANGES
from convpack._rules.activation import find_activation
from convpack._rules.match import Allowed, image_input, next_node


@dataclasses.dataclass(frozen=True)
class Grid:
    """The values that an integer tensor can stand for."""

    dtype: ir.DataType
    scale: float
    zero: int

    @classmethod
    def before(cls, value: ir.Value) -> Self | None:
        """Of the DQ that computes `value`."""
        return cls.of(value.producer(), "DequantizeLinear")

    @classmethod
    def of(cls, node: ir.Node | None, op_type: str) -> Self | None:
        if node is None or not _graph.is_standard(node, op_type) or not _graph.is_per_tensor(node):
            return None
        scale, zero = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "", 0)
        source, result = image_input(node), node.outputs[0]
        integers, floats = (result, source) if op_type == "QuantizeLinear" else (source, result)
        if scale is None or zero is None or integers.dtype is None or integers.dtype not in RANGES:
            return None
        # Far from the ends of fp32, so that no product or ratio of scales leaves it.
        is_usable = scale.dtype == np.float32 and 2.0**-40 < scale.item() < 2.0**40
        is_usable = is_usable and floats.dtype in (ir.DataType.FLOAT, None)
        is_usable = is_usable and _graph.attribute(node, "precision", 0) in (0, ir.DataType.FLOAT)
        return cls(integers.dtype, scale.item(), int(zero.item())) if is_usable else None

    def fields(self, prefix: str) -> dict[str, Any]:
        return {f"{prefix}_scale": self.scale, f"{prefix}_zero_point": self.zero}


def can_write(node: ir.Node, channels: int | None, allowed: Allowed) -> bool:
    """Whether a kernel can write the result of this Q.

    Two channels of four bits share a byte, so it is channels-last. ONNX Runtime can neither
    transpose such a tensor on a GPU nor fetch it from there, so its readers must become ours too.
    """
    y = node.outputs[0]
    if y.dtype is None or y.dtype.bitwidth > 4:
        return True
    readers = (n for n in y.consumers() if not is_fused(n))
    stays = all(
        n.graph is node.graph and allowed(n) and Grid.of(n, "DequantizeLinear") for n in readers
    )
    return stays and not y.is_graph_output() and channels is not None and channels % 2 == 0


def integers_of(value: ir.Value) -> tuple[ir.Node, ir.Value]:
    """The DQ that computes `value`, and what that reads."""
    node = value.producer()
    assert node is not None
    return node, image_input(node)


@dataclasses.dataclass
class Tail:
    """What follows a value in floats, up to a Q."""

    nodes: list[ir.Node]
    fields: dict[str, Any]
    grid: Grid
    residual: ir.Value | None = None


def activation_after(
    value: ir.Value, rank: int, allowed: Allowed
) -> tuple[list[ir.Node], dict[str, Any]]:
    """Its nodes and its fields, or none. The integer epilogue has no affine after it."""
    found = find_activation(value, rank, allowed)
    return (found[1], found[0].fields()) if found and found[0].after.is_identity() else ([], {})


def activated_tail(value: ir.Value, dtype: ir.DataType, rank: int, allowed: Allowed) -> Tail | None:
    """[activation] -> Q"""
    nodes, fields = activation_after(value, rank, allowed)
    last = next_node(nodes[-1].outputs[0] if nodes else value, allowed)
    grid = Grid.of(last, "QuantizeLinear")
    if last is None or grid is None or grid.dtype != dtype:
        return None
    return Tail([*nodes, last], fields | grid.fields("y"), grid)


def is_operand(other: ir.Value, value: ir.Value, dtype: ir.DataType, rank: int) -> bool:
    """Whether `other` comes from a DQ, and can be a residual for `value`."""
    grid = Grid.before(other)
    if grid is None or grid.dtype != dtype or other.graph is not value.graph:
        return False
    if _graph.is_constant(integers_of(other)[1]) or _graph.rank(other) != rank:
        return False
    return not _graph.may_outgrow(_graph.static_dims(value) or [None] * rank, other)


def _tail(value: ir.Value, dtype: ir.DataType, rank: int, allowed: Allowed) -> Tail | None:
    add = next_node(value, allowed)
    if add is None or not _graph.is_standard(add, "Add"):
        return activated_tail(value, dtype, rank, allowed)
    other = _graph.present_inputs(add)[add.inputs[0] is value]
    rest, grid = activated_tail(add.outputs[0], dtype, rank, allowed), Grid.before(other)
    if rest is None or grid is None or not is_operand(other, value, dtype, rank):
        return None
    source, residual = integers_of(other)
    return Tail(
        [source, add, *rest.nodes],
        rest.fields | grid.fields("residual") | {"residual": "before"},
        rest.grid,
        residual,
    )


def _continued(tail: Tail, rank: int, allowed: Allowed) -> Tail | None:
    """What alone reads the tail's result, from its DQ on."""
    node = next_node(tail.nodes[-1].outputs[0], allowed)
    if node is None or Grid.of(node, "DequantizeLinear") != tail.grid:
        return None
    rest = _tail(node.outputs[0], tail.grid.dtype, rank, allowed)
    return rest and dataclasses.replace(rest, nodes=[*tail.nodes, node, *rest.nodes])


def integer_epilogue(
    value: ir.Value, dtype: ir.DataType, rank: int, allowed: Allowed
) -> Tail | None:
    """[Q -> DQ] -> [Add DQ(residual)] -> [activation] -> Q"""
    tail = _tail(value, dtype, rank, allowed)
    if tail is None:
        return None
    if len(tail.nodes) == 1 and (longer := _continued(tail, rank, allowed)):
        lowest, highest = (end - tail.grid.zero for end in RANGES[dtype])
        longer.fields |= {"inner_scale": tail.grid.scale, "inner_min": lowest, "inner_max": highest}
        tail = longer
    # A ReLU between two equal grids commutes with the first rounding.
    longer = None if "activation" in tail.fields else _continued(tail, rank, allowed)
    if (
        longer
        and longer.grid == tail.grid
        and longer.residual is None
        and longer.fields.get("activation") == "relu"
    ):
        return Tail(longer.nodes, tail.fields | longer.fields, tail.grid, tail.residual)
    return tail
