"""A Q to fp8 (e4m3) and the DQ after it, which together round a float tensor."""

from collections.abc import Callable

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input

FLOAT8 = ir.DataType.FLOAT8E4M3FN


def float8_scale(node: ir.Node | None, op_type: str) -> float | None:
    """Of a Q or a DQ, as `op_type` asks, that has one scale and saturates."""
    if node is None or not _graph.is_standard(node, op_type) or not _graph.is_per_tensor(node):
        return None
    scale, zero = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "", 0)
    source, result = first_input(node), node.outputs[0]
    narrow, wide = (result, source) if op_type == "QuantizeLinear" else (source, result)
    if scale is None or zero is None or narrow.dtype != FLOAT8 or float(zero.item()) != 0:
        return None
    is_usable = wide.dtype in _graph.FLOAT_TYPES and 2.0**-40 < float(scale.item()) < 2.0**40
    is_usable = is_usable and attribute(node, "precision", 0) in (0, ir.DataType.FLOAT)
    return float(scale.item()) if is_usable and attribute(node, "saturate", 1) else None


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
