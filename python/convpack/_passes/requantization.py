"""Changes to a QDQ model that keep every value, and let more of it stay in integers.

Q is a QuantizeLinear, and DQ a DequantizeLinear.
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused
from convpack._rules.grids import Grid, integers_of
from convpack._rules.match import Allowed, image_input
from convpack._rules.shift import pointwise_strides
from convpack._shifts.movement import data_ports

_PIXEL_CHANNELS = 4


def drop_idle_roundings(model: ir.Model, allowed: Allowed) -> None:
    """The quantizer puts a Q and a DQ between any two moves of data, which would hide a shift."""
    grids: dict[ir.Value, Grid] = {}
    for node in list(model.graph.all_nodes()):
        if (
            (ports := data_ports(node)) and node.op_type not in ("Sub", "Mul", "Pad")
        ) or _pads_with_zeros(node):
            found = {
                grids.get(value)
                for port in ports or [0]
                if (value := node.inputs[port]) is not None
            }
            if len(found) == 1 and (grid := found.pop()):
                grids |= dict.fromkeys(node.outputs, grid)
        elif grid := Grid.of(node, "DequantizeLinear"):
            grids[y := node.outputs[0]] = grid
            source = image_input(node).producer()
            if (
                source is None
                or Grid.of(source, "QuantizeLinear") != grid
                or grids.get(image_input(source)) != grid
            ):
                continue
            # Other operators become ours only after a DQ.
            is_idle = all(data_ports(n) or _graph.is_standard(n, "Gemm") for n in y.consumers())
            if is_idle and allowed(source) and allowed(node) and not y.is_graph_output():
                y.replace_all_uses_with(image_input(source))
                _graph.remove_unused([source, node])


def _pads_with_zeros(node: ir.Node) -> bool:
    fill = _graph.operand(node, 2, "value", 0.0) if _graph.is_standard(node, "Pad") else None
    return fill is not None and not fill.any()


def _own_pair(value: ir.Value, allowed: Allowed) -> tuple[ir.Node, ir.Node, Grid] | None:
    """The Q and the DQ that compute `value` for its one reader alone."""
    grid = Grid.before(value)
    if grid is None or not _graph.sole_consumer(value):
        return None
    second, integers = integers_of(value)
    first = integers.producer()
    if (
        first is None
        or Grid.of(first, "QuantizeLinear") != grid
        or not _graph.sole_consumer(integers)
    ):
        return None
    return (first, second, grid) if allowed(first) and allowed(second) else None


def _quantized_convs(model: ir.Model, allowed: Allowed) -> list[tuple[ir.Node, ir.Node]]:
    """With the DQ of the weights."""
    convs = [n for n in model.graph.all_nodes() if _graph.is_standard(n, "Conv") and allowed(n)]
    pairs = ((conv, _graph.present_inputs(conv)[1].producer()) for conv in convs)
    return [
        (conv, filters)
        for conv, filters in pairs
        if filters and _graph.is_standard(filters, "DequantizeLinear")
    ]


def _rename(nodes: list[ir.Node], suffix: str, editor: _graph.Editor) -> None:
    """A name keeps its meaning."""
    for node in nodes:
        node.outputs[0].name = editor.name(f"{node.outputs[0].name}/{suffix}")


def quantize_before_shifts(model: ir.Model, allowed: Allowed, editor: _graph.Editor) -> None:
    """Shift -> Q -> DQ -> 1x1 Conv   =>   Q -> DQ -> Shift -> 1x1 Conv"""
    for conv, filters in _quantized_convs(model, allowed):
        pair = _own_pair(image_input(conv), allowed)
        if pair is None or pointwise_strides(conv, _graph.static_dims(filters.outputs[0])) is None:
            continue
        first, second, grid = pair
        shift, graph = image_input(first).producer(), conv.graph
        if (
            shift is None
            or not is_fused(shift)
            or shift.op_type != "Shift"
            or not _graph.sole_consumer(shift.outputs[0])
        ):
            continue
        layouts = {_graph.attribute(shift, name) for name in ("x_layout", "y_layout")}
        if (
            graph is None
            or grid.dtype.bitwidth != 8
            or layouts != {"NCHW"}
            or not _graph.attribute(shift, "ceil_mode")
        ):
            continue
        x = image_input(shift)
        conv.replace_input_with(0, shift.outputs[0])
        _rename([first, second, shift], "reordered", editor)
        if Grid.before(x) == grid:
            _graph.remove_unused([first, second])
            continue
        first.replace_input_with(0, x)
        shift.replace_input_with(0, second.outputs[0])
        graph.insert_before(shift, [first, second])
        for node in (first, second):
            node.outputs[0].shape = None if x.shape is None else x.shape.copy()


def _follows_quantized(value: ir.Value) -> bool:
    """Then its Q may be part of the operator before it."""
    node = value.producer()
    return node is not None and any(map(Grid.before, _graph.present_inputs(node)))


def pad_first_layers(model: ir.Model, allowed: Allowed, editor: _graph.Editor) -> None:
    """With four channels a pixel is one word of bytes, or two whole bytes of four bits."""
    for conv, filters in _quantized_convs(model, allowed):
        pair, weights = _own_pair(image_input(conv), allowed), _graph.constant(filters.inputs[0])
        zero = _graph.operand(filters, 2, "", 0)
        if pair is None or weights is None or zero is None or weights.ndim not in (3, 4):
            continue
        first, second, grid = pair
        x, extra = image_input(first), _PIXEL_CHANNELS - weights.shape[1]
        is_per_filter = _graph.is_per_tensor(filters) or (
            _graph.attribute(filters, "axis", 1) % weights.ndim == 0
            and not _graph.attribute(filters, "block_size")
        )
        if (
            extra <= 0
            or grid.dtype.bitwidth > 8
            or _graph.attribute(conv, "group", 1) > 1
            or not is_per_filter
        ):
            continue
        if x.shape is None or _follows_quantized(x) or not _graph.sole_consumer(filters.outputs[0]):
            continue
        zeros = np.broadcast_to(
            zero.reshape(-1, *[1] * (weights.ndim - 1)), (len(weights), extra, *weights.shape[2:])
        )
        padded = np.concatenate([weights, zeros.astype(weights.dtype)], 1)
        filters.replace_input_with(0, editor.initializer(conv.graph, f"{conv.name}/padded", padded))
        filters.outputs[0].shape = ir.Shape(padded.shape)

        pads = np.zeros((2, weights.ndim), np.int64)
        pads[1, 1] = extra
        shape = ir.Shape([x.shape[0], _PIXEL_CHANNELS, *x.shape[2:]])
        amounts = editor.initializer(conv.graph, f"{conv.name}/pads", pads.ravel())
        pad = editor.node("Pad", [x, amounts], editor.name(f"{x.name}/padded"), x.dtype, shape)
        assert conv.graph is not None
        conv.graph.insert_before(first, pad)
        first.replace_input_with(0, pad.outputs[0])
        _rename([first, second, filters], "padded", editor)
        first.outputs[0].shape, second.outputs[0].shape = shape.copy(), shape.copy()
