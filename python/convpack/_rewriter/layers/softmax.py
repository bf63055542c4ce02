"""Softmax and log-softmax, as one node or written out.

[Sub(x, ReduceMax(x))] -> Softmax
                       -> Exp -> Div by its ReduceSum
                       -> Sub of the Log of that sum, or of its ReduceLogSumExp
"""

from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard
from convpack._rewriter.format.steps import Result
from convpack._rewriter.layers.layer import (
    Layer,
    NoMatch,
    Scope,
    require_axes,
    require_float,
    require_rank,
)
from convpack._rewriter.layers.programs import Program
from convpack._rewriter.layers.statistics import reduced_axes

SOFTMAX_ANCHORS = ("Softmax", "LogSoftmax", "Exp", "ReduceLogSumExp")


@dataclass(frozen=True)
class Softmax:
    x: ir.Value
    axes: tuple[int, ...]
    is_log: bool
    nodes: list[ir.Node]


def find_softmax(scope: Scope, node: ir.Node) -> Softmax:
    x = first_input(node)
    if node.op_type in ("Exp", "ReduceLogSumExp"):
        found = _written(scope, node)
    else:
        require_float(x)
        rank, is_old = require_rank(_graph.rank(x), *range(1, 9)), scope.opset < 13
        (axis,) = require_axes([attribute(node, "axis", 1 if is_old else -1)], rank)
        axes = tuple(range(axis, rank)) if is_old else (axis,)
        found = Softmax(x, axes, node.op_type == "LogSoftmax", [node])
    shift = x.producer()
    if shift is None or not is_standard(shift, "Sub") or not scope.is_free(shift):
        return found
    x, largest = first_input(shift), scope.own_producer(_graph.present_inputs(shift)[1])
    if largest is None or _axes_kept(largest, "ReduceMax", x) != found.axes:
        return found
    nodes = [largest, shift, *found.nodes]
    return Softmax(x, found.axes, found.is_log, nodes) if scope.is_closed(nodes) else found


def _axes_kept(node: ir.Node, op_type: str, x: ir.Value) -> tuple[int, ...] | None:
    is_wanted = is_standard(node, op_type) and node.inputs[0] is x
    return reduced_axes(node) if is_wanted and attribute(node, "keepdims", 1) else None


def _written(scope: Scope, first: ir.Node) -> Softmax:
    x, nodes = first_input(first), [first]
    axes, is_log = _axes_kept(first, "ReduceLogSumExp", x), first.op_type != "Exp"
    for node in () if is_log else first.outputs[0].consumers():
        if scope.is_free(node) and (axes := _axes_kept(node, "ReduceSum", first.outputs[0])):
            nodes.append(node)
            break
    last = scope.next_node(nodes[-1].outputs[0])
    if last is not None and last.op_type == "Log" and not is_log:
        nodes, is_log, last = [*nodes, last], True, scope.next_node(last.outputs[0])
    operands = [x if is_log else first.outputs[0], nodes[-1].outputs[0]]
    if (
        last is None
        or last.op_type != ("Sub" if is_log else "Div")
        or list(last.inputs) != operands
    ):
        raise NoMatch
    if not axes or x.dtype not in _graph.FLOAT_TYPES or not scope.is_closed([*nodes, last]):
        raise NoMatch
    return Softmax(x, axes, is_log, [*nodes, last])


def translate_softmax(layer: Layer, node: ir.Node) -> None:
    found = find_softmax(layer.scope, node)
    layer.nodes, y = list(found.nodes), found.nodes[-1].outputs[0]
    log = 1 if found.is_log else None
    step = layer.step("softmax", y, x=layer.read(found.x), axes=found.axes, log=log)
    program = Program(layer, y, Result(0))
    program.absorb_epilogue(axis=1)
    program.finish(step)
