"""The rest of a region in integers. Q is a QuantizeLinear, and DQ a DequantizeLinear.

DQ -> pool -> Q                                =>   QuantizedMaxPool, IntegerPool, IntegerGlobalPool
DQ -> [Add or Mul of a DQ] -> [activation] -> Q   =>   IntegerElementwise
[Pad of channels] -> Q                         =>   Quantize
DQ                                             =>   Dequantize
"""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused
from convpack._operators.base import Operator, channels_first
from convpack._operators.requantizers import (
    Dequantize,
    IntegerElementwise,
    IntegerGlobalPool,
    IntegerPool,
    Quantize,
    QuantizedMaxPool,
)
from convpack._passes.carriers import follows_fused_node
from convpack._rules import pools
from convpack._rules.activation import activation_of
from convpack._rules.conv import zero_padding
from convpack._rules.grids import Grid, activated_tail, can_write, integers_of, is_operand
from convpack._rules.match import Allowed, Match, image_input, next_node


def _channels(value: ir.Value) -> int | None:
    return [*_graph.static_dims(value), None, None][1]


def _is_worth_it(value: ir.Value, grid: Grid) -> bool:
    """ONNX Runtime takes other types than those of 8 bits to the CPU."""
    return grid.dtype.bitwidth != 8 or follows_fused_node(value)


def match_pool(node: ir.Node, allowed: Allowed) -> Match | None:
    x, last = image_input(node), next_node(node.outputs[0], allowed)
    before, after = Grid.before(x), Grid.of(last, "QuantizeLinear")
    if (
        last is None
        or before is None
        or after is None
        or before.dtype != after.dtype
        or not can_write(last, _channels(x), allowed)
    ):
        return None
    is_global = node.op_type.startswith("Global")
    plain = (pools.match_global_pool if is_global else pools.match_window_pool)(node, allowed)
    fields = dataclasses.asdict(plain.operator)
    if set(fields.get("dilations", [1])) != {1}:
        return None
    operator: Operator
    if node.op_type == "MaxPool" and before == after and before.dtype.bitwidth == 8:
        del fields["reduction"], fields["count_include_pad"]
        operator = QuantizedMaxPool(**fields)
    else:
        operator = (IntegerGlobalPool if is_global else IntegerPool)(
            **fields, **before.fields("x"), **after.fields("y")
        )
    source, integers = integers_of(x)
    return Match(
        operator,
        [source, node, last],
        integers,
        no_gain=None if _is_worth_it(x, before) else plain.no_gain,
    )


def match_elementwise(node: ir.Node, allowed: Allowed) -> Match | None:
    """At an Add, a Mul, or an activation of one node."""
    rank, inputs = _graph.rank(node.outputs[0]), _graph.present_inputs(node)
    if rank not in (2, 3, 4) or rank is None:
        return None
    is_binary = node.op_type in ("Add", "Mul")
    for x, other in (inputs, inputs[::-1]) if is_binary else [(inputs[0], inputs[0])]:
        grid, second = Grid.before(x), Grid.before(other)
        if grid is None or second is None or not _is_worth_it(x, grid):
            continue
        if not (is_operand(x, x, grid.dtype, rank) and is_operand(other, x, grid.dtype, rank)):
            continue
        tail = activated_tail(node.outputs[0], grid.dtype, rank, allowed)
        own: dict[str, Any]
        if is_binary:
            own = second.fields("residual") | {
                "operation": "add" if node.op_type == "Add" else "multiply"
            }
        elif (found := activation_of(node, rank)) and tail and len(tail.nodes) == 1:
            own = found.fields()
        else:
            return None
        if (
            tail is None
            or (x is other and is_binary)
            or not can_write(tail.nodes[-1], _channels(x), allowed)
        ):
            return None
        layouts: dict[str, Any] = dict.fromkeys(
            ("x_layout", "y_layout", "residual_layout"), channels_first(rank)
        )
        operator = IntegerElementwise(**layouts, **grid.fields("x"), **own, **tail.fields)
        (first, integers), (source, residual) = integers_of(x), integers_of(other)
        return Match(
            operator,
            list(dict.fromkeys([first, source, node, *tail.nodes])),
            integers,
            residual=residual if is_binary else None,
        )
    return None


def match_quantize(node: ir.Node, allowed: Allowed) -> Match | None:
    x, y, grid = image_input(node), node.outputs[0], Grid.of(node, "QuantizeLinear")
    rank = _graph.rank(x)
    if (
        grid is None
        or rank is None
        or rank not in (2, 3, 4)
        or _graph.is_constant(x)
        or not can_write(node, _channels(x), allowed)
    ):
        return None
    if not (_is_worth_it(x, grid) or any(map(is_fused, y.consumers()))):
        return None
    nodes, extra, source = [node], 0, x.producer()
    if source is not None and _graph.sole_consumer(x) and allowed(source):
        pads = zero_padding(source, rank)
        if pads is not None and 0 < pads[1, 1] == pads.sum():
            nodes, extra, x = [source, node], int(pads[1, 1]), image_input(source)
    layout = channels_first(rank)
    operator = Quantize(x_layout=layout, y_layout=layout, extra_channels=extra, **grid.fields("y"))
    return Match(operator, nodes, x, [np.zeros((1, 2), grid.dtype.numpy())], dtype=grid.dtype)


def match_dequantize(node: ir.Node, allowed: Allowed) -> Match | None:
    x, grid = image_input(node), Grid.of(node, "DequantizeLinear")
    rank = _graph.rank(x)
    if (
        grid is None
        or rank is None
        or rank not in (2, 3, 4)
        or _graph.is_constant(x)
        or not _is_worth_it(x, grid)
    ):
        return None
    layout = channels_first(rank)
    return Match(
        Dequantize(x_layout=layout, y_layout=layout, **grid.fields("x")),
        [node],
        x,
        dtype=ir.DataType.FLOAT,
    )
