"""Operators between a DequantizeLinear (DQ) and a QuantizeLinear (Q).

    DQ -> Conv -> [Q -> DQ] -> [Add DQ(residual)] -> [activation] -> Q   =>   QuantizedConv
    DQ -> MaxPool -> Q                                                   =>   QuantizedMaxPool

Every rounding of the model is kept.
"""

import dataclasses
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators.base import channels_first
from convpack._operators.quantized import MOST_DEPTH, RANGES, QuantizedConv, QuantizedMaxPool
from convpack._rules import pools
from convpack._rules.activation import find_activation
from convpack._rules.conv import filter_fields
from convpack._rules.match import Allowed, Match, Unsupported, image_input, next_node, require_rank


@dataclasses.dataclass(frozen=True)
class _Grid:
    """The values that an 8-bit tensor can stand for."""

    dtype: ir.DataType
    scale: float
    zero: int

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
        return cls(integers.dtype, scale.item(), int(zero.item())) if is_usable else None


def signed_weights(weights: Array | None, zero: Array | None) -> Array | None:
    """As int8 with no zero point, if they are symmetric."""
    if weights is None or zero is None or weights.dtype not in (np.int8, np.uint8):
        return None
    middle = 128 if weights.dtype == np.uint8 else 0
    return (weights.astype(np.int16) - middle).astype(np.int8) if np.all(zero == middle) else None


def _per_filter(node: ir.Node, rank: int) -> tuple[Array, Array | None, Array]:
    """The integers, zero points and scales of a DequantizeLinear of constants."""
    values, scale = _graph.constant(node.inputs[0]), _graph.constant(node.inputs[1])
    if values is None or scale is None:
        raise Unsupported("the model computes its quantized weights at run time")
    if scale.size > 1 and (scale.ndim > 1 or _graph.attribute(node, "axis", 1) % rank):
        raise Unsupported("its scales are not one for each filter")
    return values, _graph.operand(node, 2, "", 0), scale.astype(np.float64).reshape(-1)


def _bias(node: ir.Node, unit: Array, nodes: list[ir.Node]) -> Array:
    """In units of one product."""
    value = _graph.input_at(node, 2)
    if value is None:
        return np.zeros(1)
    if (array := _graph.constant(value)) is not None:
        return np.asarray(array / unit)
    source = value.producer()
    if source is None or not _graph.is_standard(source, "DequantizeLinear"):
        raise Unsupported("the model computes its bias at run time")
    integers, zero, scale = _per_filter(source, 1)
    if zero is None or scale.size not in (1, integers.size):
        raise Unsupported("its weights, bias and group do not fit together")
    nodes.append(source)
    ratio = scale / unit
    return np.asarray(
        (integers.astype(np.float64) - zero) * np.where(abs(ratio - 1) < 1e-6, 1, ratio)
    )


@dataclasses.dataclass
class _Tail:
    """What follows a value in floats, up to a QuantizeLinear."""

    nodes: list[ir.Node]
    fields: dict[str, Any]
    grid: _Grid
    residual: ir.Value | None = None


def _tail(value: ir.Value, dtype: ir.DataType, rank: int, allowed: Allowed) -> _Tail | None:
    nodes: list[ir.Node] = []
    fields: dict[str, Any] = {}
    residual = None
    if (add := next_node(value, allowed)) and _graph.is_standard(add, "Add"):
        other = _graph.present_inputs(add)[add.inputs[0] is value]
        source = other.producer()
        grid = _Grid.of(source, "DequantizeLinear")
        if source is None or grid is None or grid.dtype != dtype or source.graph is not add.graph:
            return None
        residual, own = image_input(source), _graph.static_dims(value) or [None] * rank
        # As in the other operators, a residual that is the larger side would be slow.
        if _graph.is_constant(residual) or _graph.rank(other) != rank:
            return None
        if any(a == 1 and b != 1 for a, b in zip(own, _graph.static_dims(other), strict=True)):
            return None
        fields |= {
            "residual": "before",
            "residual_scale": grid.scale,
            "residual_zero_point": grid.zero,
        }
        nodes, value = [source, add], add.outputs[0]
    if (found := find_activation(value, rank, allowed)) and found[0].after.is_identity():
        fields |= {
            "activation": found[0].name,
            "alpha": float(found[0].alpha),
            "beta": float(found[0].beta),
        }
        nodes, value = nodes + found[1], found[1][-1].outputs[0]
    last = next_node(value, allowed)
    grid = _Grid.of(last, "QuantizeLinear")
    if last is None or grid is None or grid.dtype != dtype:
        return None
    return _Tail(
        [*nodes, last], fields | {"y_scale": grid.scale, "y_zero_point": grid.zero}, grid, residual
    )


def _continued(tail: _Tail, rank: int, allowed: Allowed) -> _Tail | None:
    """What alone reads the tail's result, from its DequantizeLinear on."""
    node = next_node(tail.nodes[-1].outputs[0], allowed)
    if node is None or _Grid.of(node, "DequantizeLinear") != tail.grid:
        return None
    rest = _tail(node.outputs[0], tail.grid.dtype, rank, allowed)
    return rest and dataclasses.replace(rest, nodes=[*tail.nodes, node, *rest.nodes])


def _epilogue(node: ir.Node, dtype: ir.DataType, rank: int, allowed: Allowed) -> _Tail:
    tail = _tail(node.outputs[0], dtype, rank, allowed)
    if tail is None:
        raise Unsupported(f"its result is not quantized to {dtype.name.lower()} with one scale")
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
        return _Tail(longer.nodes, tail.fields | longer.fields, tail.grid, tail.residual)
    return tail


def match_conv(node: ir.Node, allowed: Allowed) -> Match | None:
    source, filters = (value.producer() for value in _graph.present_inputs(node)[:2])
    if filters is None or not _graph.is_standard(filters, "DequantizeLinear"):
        return None
    rank = require_rank(_graph.rank(image_input(filters)), 3, 4)
    integers, zero, scale = _per_filter(filters, rank)
    if integers.dtype not in (np.int8, np.uint8):
        raise Unsupported(f"there is no kernel for weights in {integers.dtype}")
    if (weights := signed_weights(integers, zero)) is None:
        raise Unsupported("its weights are not quantized symmetrically")
    if source is None or (grid := _Grid.of(source, "DequantizeLinear")) is None:
        raise Unsupported("its input is not quantized to 8 bits with one fp32 scale")

    nodes, unit = [source, filters], grid.scale * scale
    if scale.size not in (1, len(weights)) or not np.all((scale > 2.0**-60) & (scale < 2.0**40)):
        raise Unsupported("its weights' scales are out of range")
    given = _graph.input_at(node, 2)
    bias_shape = (
        tuple(size or 0 for size in _graph.static_dims(given))
        if given is not None and given.shape
        else None
    )
    fields = filter_fields(node, weights, bias_shape)
    bias = _bias(node, unit, nodes)
    rows = weights.reshape(len(weights), -1).astype(np.int64)
    if rows.shape[1] > MOST_DEPTH or not np.isfinite(bias).all():
        raise Unsupported("its sums could overflow 32 bits")
    # A bias in floats has a fraction, and that of a dead filter can fill 32 bits by itself.
    whole = np.where(abs(bias) + 255 * abs(rows).sum(1) < 2**31 - 1, np.rint(bias), 0)

    tail, layout = _epilogue(node, grid.dtype, rank, allowed), channels_first(rank)
    operator = QuantizedConv(
        x_layout=layout,
        y_layout=layout,
        residual_layout=layout,
        x_zero_point=grid.zero,
        **fields,
        **tail.fields,
    )
    table = np.array([np.ones_like(whole), bias - whole]) * unit / (operator.inner_scale or 1)
    centred = whole - grid.zero * rows.sum(1)
    constants = [
        operator.pack(weights),
        table.astype(np.float32),
        centred[None].astype(np.int64).astype(np.int32),
    ]
    nodes = list(dict.fromkeys([*nodes, node, *tail.nodes]))
    return Match(operator, nodes, image_input(source), constants, tail.residual)


def match_max_pool(node: ir.Node, allowed: Allowed) -> Match | None:
    source, last = image_input(node).producer(), next_node(node.outputs[0], allowed)
    grid = _Grid.of(source, "DequantizeLinear")
    if source is None or last is None or grid is None or grid != _Grid.of(last, "QuantizeLinear"):
        return None
    plain = pools.match_window_pool(node, allowed)
    fields = dataclasses.asdict(plain.operator)
    del fields["reduction"], fields["count_include_pad"]
    if set(fields["dilations"]) != {1}:
        return None
    return Match(
        QuantizedMaxPool(**fields), [source, node, last], image_input(source), no_gain=plain.no_gain
    )
