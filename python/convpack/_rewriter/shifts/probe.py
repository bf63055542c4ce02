"""Runs a subgraph on a tensor of its own indices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx.reference
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.shifts.movement import MOVES, Operands, as_indices, data_ports
from convpack._rewriter.shifts.subgraph import Subgraph

_MOST_ELEMENTS = 2**28

Shapes = Mapping[ir.Value, tuple[int, ...]]


class Undecided(Exception):
    """What the subgraph does at some size cannot be told, so it must be left alone."""


def own_indices(shape: tuple[int, ...]) -> Array:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Undecided
    return np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)


@dataclass
class Trace:
    result: Array | None = None
    steps: dict[ir.Node, Operands] = field(default_factory=dict)
    """Each node's operands. Large ones keep only their shapes."""


class Probe:
    def __init__(self, subgraph: Subgraph, y: ir.Value, opset: int) -> None:
        self._subgraph, self._y, self._opset = subgraph, y, opset
        self._evaluators: dict[ir.Node, onnx.reference.ReferenceEvaluator] = {}
        self._last_reader = {x: node for node in subgraph.nodes for x in node.inputs}

    def run(self, shapes: Shapes) -> Trace:
        """The result is None if the model itself would fail at these sizes."""
        x, trace = self._subgraph.x, Trace()
        arrays = {value: np.broadcast_to(np.int32(0), shape) for value, shape in shapes.items()}
        arrays[x] = own_indices(shapes[x])
        for node in self._subgraph.nodes:
            operands = [
                None if v is None else arrays.get(v, _graph.constant(v)) for v in node.inputs
            ]
            trace.steps[node] = [
                a if a is None or a.size <= 8 else np.broadcast_to(a.flat[0], a.shape)
                for a in operands
            ]
            try:
                arrays.update(zip(node.outputs, self._step(node, operands), strict=True))
            except (ValueError, IndexError):
                return trace
            except Exception as error:  # The reference operators raise whatever NumPy does.
                raise Undecided from error
            for value in _graph.present_inputs(node):
                if self._last_reader[value] is node:
                    arrays.pop(value, None)
        trace.result = arrays[self._y]
        return trace

    def _step(self, node: ir.Node, operands: Operands) -> list[Array]:
        moves_data = node.outputs[0] in self._subgraph.moved
        if moves_data:
            for port in data_ports(node) or ():
                if node.inputs[port] not in self._subgraph.moved:
                    operands[port] = as_indices(np.asarray(operands[port]))
        first = np.asarray(operands[0])
        if _graph.reads_sizes(node):
            part = slice(_graph.attribute(node, "start"), _graph.attribute(node, "end"))
            return [
                np.array(first.shape[part] if node.op_type == "Shape" else first.size, np.int64)
            ]
        if node.op_type == "ConstantOfShape":
            fill = _graph.attribute(node, "value", ir.tensor(np.zeros(1, np.float32)))
            return [np.broadcast_to(fill.numpy().reshape(()), tuple(first))]
        if moves_data or node.op_type in MOVES.keys() - {"Sub", "Mul", "Cast", "Pad", "ScatterND"}:
            result = MOVES[node.op_type](node, first, operands)
            return result if isinstance(result, list) else [np.asarray(result)]
        return self._with_reference(node, operands)

    def _with_reference(self, node: ir.Node, operands: Operands) -> list[Array]:
        if node not in self._evaluators:
            proto = ir.serde.serialize_node(node)
            self._evaluators[node] = onnx.reference.ReferenceEvaluator(proto, {"": self._opset})
        feeds = {
            v.name or "": a for v, a in zip(node.inputs, operands, strict=True) if v is not None
        }
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in self._evaluators[node].run(None, feeds)]
