"""Pools. They are rewritten to keep a region channels-last, not for their own speed.

MaxPool, AveragePool                                       =>   WindowPool
Global pools, and ReduceMean or ReduceMax over the image   =>   GlobalPool
"""

import onnx_ir as ir

from convpack import _graph
from convpack._operators.base import Operator, channels_first
from convpack._operators.pools import GlobalPool, WindowPool
from convpack._passes.carriers import follows_fused_node
from convpack._rules.match import (
    Allowed,
    Match,
    Unsupported,
    image_input,
    require_float,
    require_rank,
)
from convpack._rules.window import read_window


def match_window_pool(node: ir.Node, allowed: Allowed) -> Match:
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        raise Unsupported("the model reads its indices")
    kernel_shape = tuple(_graph.attribute(node, "kernel_shape", ()))
    layout = channels_first(require_rank(len(kernel_shape) + 2, 3, 4))
    pool = WindowPool(
        x_layout=layout,
        y_layout=layout,
        reduction=_reduction(node),
        ceil_mode=_graph.attribute(node, "ceil_mode", 0),
        count_include_pad=_graph.attribute(node, "count_include_pad", 0),
        **read_window(node, kernel_shape),
    )
    if any(pad >= size for pad, size in zip(pool.pads, kernel_shape * 2, strict=True)):
        raise Unsupported("its padding is as wide as its window")
    if pool.ceil_mode and _graph.attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unsupported("runtimes disagree on ceil_mode together with auto_pad")
    return _match(pool, node)


def match_global_pool(node: ir.Node, allowed: Allowed) -> Match:
    layout = channels_first(require_rank(_graph.rank(image_input(node)), 3, 4))
    return _match(GlobalPool(x_layout=layout, y_layout=layout, reduction=_reduction(node)), node)


def match_reduction(node: ir.Node, allowed: Allowed) -> Match | None:
    x, axes = image_input(node), _graph.operand(node, 1, "axes")
    rank = _graph.rank(x)
    if rank not in (3, 4) or axes is None or sorted(axes % rank) != list(range(2, rank)):
        return None
    # Most reductions have nothing to do with images, such as the mean in a layer norm.
    if not follows_fused_node(x):
        return None
    layout = channels_first(rank)
    y_layout = layout if _graph.attribute(node, "keepdims", 1) else "NC"
    return _match(GlobalPool(x_layout=layout, y_layout=y_layout, reduction=_reduction(node)), node)


def _reduction(node: ir.Node) -> str:
    return "max" if "Max" in node.op_type else "average"


def _match(pool: Operator, node: ir.Node) -> Match:
    x = image_input(node)
    require_float(x.dtype)
    no_gain = None if follows_fused_node(x) else "its input is not channels-last anyway"
    return Match(pool, [node], x, no_gain=no_gain)
