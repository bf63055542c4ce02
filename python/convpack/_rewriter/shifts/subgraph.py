"""Finds the nodes that compute a value from nothing but one tensor's elements, and from sizes."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._graph import reads_sizes
from convpack._rewriter.shifts.movement import MOVES, data_ports

# What exporters compute indices and sizes with.
_INDEX_OPS = {
    *MOVES,
    *("Add", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Clip", "Floor", "Ceil", "ReduceProd"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "Where"),
    *("Range", "ConstantOfShape", "Tile", "CastLike"),
}
_MOST_NODES = 5000


@dataclass(frozen=True)
class Subgraph:
    x: ir.Value
    nodes: list[ir.Node]
    """In order of execution."""
    moved: set[ir.Value]
    """The values that hold elements of `x`."""
    measured: list[ir.Value]
    """Other tensors, of which only the sizes are read."""


class Explorer:
    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self._order: dict[ir.Node | None, int] = {None: -1}
        self._from_sizes: set[ir.Value] = set()
        for position, node in enumerate(nodes):
            self._order[node] = position
            is_index_op = node.domain == "" and node.op_type in _INDEX_OPS
            if reads_sizes(node) or (
                is_index_op and not any(map(self.is_data, _graph.present_inputs(node)))
            ):
                self._from_sizes.update(node.outputs)

    def is_data(self, value: ir.Value) -> bool:
        """Whether it depends on more than constants and sizes."""
        return value not in self._from_sizes and not _graph.is_constant(value)

    def moved_inputs(self, node: ir.Node | None) -> list[ir.Value]:
        """Empty unless the node moves data, and is steered by no data."""
        ports = None if node is None else data_ports(node)
        if node is None or ports is None:
            return []
        data = [(i, x) for i, x in enumerate(node.inputs) if x is not None and self.is_data(x)]
        return [x for _, x in data] if all(i in ports for i, _ in data) else []

    def bottlenecks(self, y: ir.Value) -> list[ir.Value]:
        """`y`, and going upstream each value through which all of its elements pass."""
        found: list[ir.Value] = []
        frontier = {y}
        pending = [(0, 0, y)]
        for step in range(_MOST_NODES):
            if len(frontier) == 1 and not frontier & set(found[-1:]):
                found += frontier
            value = heapq.heappop(pending)[2]
            producer = value.producer()
            sources = self.moved_inputs(producer) if value.graph is y.graph else []
            if not sources:
                break
            frontier.remove(value)
            for index, source in enumerate(dict.fromkeys(sources)):
                if source not in frontier:
                    frontier.add(source)
                    position = self._order.get(source.producer(), -1)
                    heapq.heappush(pending, (-position, step * _MOST_NODES + index, source))
        return found

    def _is_moved_from(self, value: ir.Value, x: ir.Value) -> bool:
        """Whether all the data in `value` came from `x`, by moves alone."""
        pending, seen = [value] if self.is_data(value) else [], {x}
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                sources = self.moved_inputs(value.producer())
                if not sources:
                    return False
                pending += sources
        return True

    def between(self, x: ir.Value, y: ir.Value) -> Subgraph | None:
        """For two bottlenecks of one value. None if the nodes are too many."""
        nodes: set[ir.Node] = set()
        measured: list[ir.Value] = []
        moved, pending = {x}, [y]
        while pending:
            value = pending.pop()
            producer = value.producer()
            if value is x or producer is None:
                continue
            if self.is_data(value):
                moved.update(producer.outputs)
            if producer in nodes:
                continue
            nodes.add(producer)
            for source in _graph.present_inputs(producer):
                is_measured = reads_sizes(producer) and not self._is_moved_from(source, x)
                (measured if is_measured else pending).append(source)
            if len(nodes) > _MOST_NODES:
                return None
        others = [value for value in dict.fromkeys(measured) if value not in moved]
        return Subgraph(x, sorted(nodes, key=self._order.__getitem__), moved, others)
