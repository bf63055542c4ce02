"""A Q to fp8 (e4m3) and the DQ after it, which together round a float tensor."""

from collections.abc import Callable

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute
from convpack._rewriter.layers.grids import conversion_of

FLOAT8 = ir.DataType.FLOAT8E4M3FN


def float8_scale(node: ir.Node | None, op_type: str) -> float | None:
    """Of a Q or a DQ, as `op_type` asks, that has one scale and saturates."""
    found = conversion_of(node, op_type)
    if node is None or found is None or found.narrow != FLOAT8 or float(found.zero.item()) != 0:
        return None
    is_usable = found.wide in _graph.FLOAT_TYPES and attribute(node, "saturate", 1)
    return float(found.scale.item()) if is_usable else None


def rounding_at(
    node: ir.Node | None, next_node: Callable[[ir.Value], ir.Node | None]
) -> tuple[list[ir.Node], float] | None:
    """The two nodes and their scale, if `node` is the first of such a pair."""
    if node is None or (scale := float8_scale(node, "QuantizeLinear")) is None:
        return None
    back = next_node(node.outputs[0])
    if back is None or float8_scale(back, "DequantizeLinear") != scale:
        return None
    return [node, back], scale
