"""Spares roundings that ONNX Runtime's quantizer adds, and that cost both time and accuracy."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._quantize.selection import CONVOLUTIONS, MOVES, images_of

Names = set[str | None]

_STEPS = 255
# A tensor keeps its own grid if sharing would cost it more than two bits.
_MOST_COARSENING = 4


@dataclass(frozen=True)
class _Grid:
    scale: float
    zero: int

    @staticmethod
    def of(node: ir.Node) -> "_Grid":
        scale, zero = (_array(value).item() for value in _graph.present_inputs(node)[1:])
        return _Grid(scale, zero)

    @staticmethod
    def covering(grids: Collection["_Grid"]) -> "_Grid":
        low = min(-grid.zero * grid.scale for grid in grids)
        high = max((_STEPS - grid.zero) * grid.scale for grid in grids)
        scale = (high - low) / _STEPS
        return _Grid(scale, round(-low / scale))


def spare_roundings(model: ir.Model, in_floats: ir.Graph) -> None:
    # The quantizer drops these nodes, and leaves their work to the ends of a range.
    clipped, rectified = (
        {node.outputs[0].name for node in _of_type(in_floats, op_type)}
        for op_type in ("Clip", "Relu")
    )
    _add_before_rounding(model.graph, clipped | rectified)
    _share_grids(model, clipped, rectified)
    _graph.remove_unused_initializers(model)


def _add_before_rounding(graph: ir.Graph, limited: Names) -> None:
    """A convolution's kernel adds a residual to its sums, and then rounds once."""
    places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(graph)}
    for add in _of_type(graph, "Add"):
        dqs = _of_type((x.producer() for x in images_of(add)), "DequantizeLinear")
        qs = _of_type((_graph.first_input(dq).producer() for dq in dqs), "QuantizeLinear")
        sources = [_graph.first_input(q).producer() for q in qs]
        if len(set(qs)) < 2 or not _of_type(add.successors(), "QuantizeLinear"):
            continue
        last = max((0, 1), key=lambda i: places.get(sources[i], -1))
        conv, q, dq = sources[last], qs[last], dqs[last]
        if conv is None or not _graph.is_standard(conv, "Conv") or _name(q) in limited:
            continue
        if all(_graph.sole_consumer(node.outputs[0]) for node in (conv, q, dq)):
            add.replace_input_with(last, conv.outputs[0])
            graph.remove([dq, q], safe=True)


def _share_grids(model: ir.Model, clipped: Names, rectified: Names) -> None:
    """The parts of a concatenation are written in place only if they have its grid."""
    graph, editor = model.graph, _graph.Editor(model)
    for group in _groups(graph):
        group = [q for q in group if _name(q) not in clipped]
        if len(grids := {_Grid.of(q) for q in group}) < 2:
            continue
        shared = _Grid.covering(grids)
        for q in group:
            is_close = shared.scale <= _MOST_COARSENING * _Grid.of(q).scale
            if is_close and (shared.zero == 0 or _name(q) not in rectified):
                _set_grid(editor, q, shared)


def _name(q: ir.Node) -> str:
    return (_graph.first_input(q).name or "").removesuffix("_QuantizeLinear_Input")


def _array(value: ir.Value) -> _graph.Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def _groups(graph: ir.Graph) -> list[list[ir.Node]]:
    """Of the QuantizeLinear nodes that moves of data connect."""
    neighbours: dict[ir.Node, list[ir.Node]] = {}
    for node in graph:
        if not _graph.is_standard(node, *MOVES):
            continue
        sources = _of_type(map(_behind_views, images_of(node)), "DequantizeLinear")
        before = (_graph.first_input(dq).producer() for dq in sources)
        ends = _of_type([*before, *node.successors()], "QuantizeLinear")
        for q in ends:
            neighbours.setdefault(q, []).append(ends[0])
            neighbours[ends[0]].append(q)
    groups = []
    while neighbours:
        group, reached = [], [next(iter(neighbours))]
        while reached:
            if (q := reached.pop()) in neighbours:
                group.append(q)
                reached += neighbours.pop(q)
        groups.append(group)
    return groups


def _behind_views(value: ir.Value) -> ir.Node | None:
    while views := _of_type([value.producer()], "Reshape", "Flatten", "Transpose"):
        value = _graph.first_input(views[0])
    return value.producer()


def _of_type(nodes: Iterable[ir.Node | None], *op_types: str) -> list[ir.Node]:
    return [node for node in nodes if node is not None and _graph.is_standard(node, *op_types)]


def _set_grid(editor: _graph.Editor, q: ir.Node, grid: _Grid) -> None:
    def set_constant(node: ir.Node, index: int, array: _graph.Array) -> None:
        name = _graph.present_inputs(node)[index].name or ""
        node.replace_input_with(index, editor.initializer(node.graph, name, array))

    ratio = grid.scale / _Grid.of(q).scale
    for node in (q, *q.successors()):
        set_constant(node, 1, np.array(grid.scale, np.float32))
        set_constant(node, 2, np.array(grid.zero, np.uint8))
    # Runtimes take a bias's scale to be that of the input times that of the weights.
    readers = (reader for dq in q.successors() for reader in dq.successors())
    for reader in readers:
        if _graph.is_standard(reader, *CONVOLUTIONS):
            biases = (x.producer() for x in _graph.present_inputs(reader)[2:])
            for dq in _of_type(biases, "DequantizeLinear"):
                steps, scale = map(_array, _graph.present_inputs(dq)[:2])
                set_constant(dq, 0, np.rint(steps / ratio).astype(np.int32))
                set_constant(dq, 1, (scale * ratio).astype(np.float32))
