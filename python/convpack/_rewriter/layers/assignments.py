"""Assignments to a slice, such as `x[:, :8] = y`, which exporters write as scatters.

They become a concatenation of y and what lies around it, on one axis after another.
"""

from collections.abc import Sequence

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, extents_of
from convpack._rewriter.format.steps import END, Size, Step
from convpack._rewriter.layers.index_runs import NOT_A_SLICE, Run, coordinates_of, run_of
from convpack._rewriter.layers.layer import Layer, Unsupported, require_axes, require_float
from convpack._rewriter.layers.shaped import require_extents

_MOST_INDEX_NODES = 256

Box = dict[int, slice]
"""The part of each axis that is not taken whole."""


def translate_assignment(layer: Layer, node: ir.Node) -> None:
    x, indices, updates = _graph.present_inputs(node)
    require_float(x)
    if attribute(node, "reduction", "none") != "none":
        raise Unsupported("it combines its updates with what they replace")
    is_nd = node.op_type == "ScatterND"
    box = _box_of_coordinates(x, indices) if is_nd else _box_along_axis(node, x, indices)
    values, views = _before_views(layer, updates)
    layer.borrow([*views, *_index_nodes(layer, [indices, *(v.inputs[1] for v in views)])])

    around = [layer.read(x)]
    for axis, part in box.items():
        around.append(_sliced(around[-1], axis, part.start, part.stop))
    target = around.pop()
    if 0 in target.dims:
        raise Unsupported("its slice is empty")
    may_be_empty = any(target.dims[axis] is None for axis in box)
    if may_be_empty and layer.scope.opset < 14 and _graph.rank(values) != len(target.dims):
        raise Unsupported("its slice may be empty, which a Reshape can say only from opset 14")
    sizes = tuple(
        size or Step("dim", settings={"x": target, "axis": axis})
        for axis, size in enumerate(target.dims)
    )
    y = _like(target, "reshape", x=layer.read(values), shape=sizes, allow_zero=1)
    for axis, part in reversed(box.items()):
        whole = around.pop()
        rest = _sliced(_sliced(whole, axis, part.start, END), axis, sizes[axis], END)
        parts = [_sliced(whole, axis, 0, part.start), y, rest]
        xs = tuple(each for each in parts if each.dims[axis] != 0)
        y = _like(whole, "concat", xs=xs, axis=axis)
    y.name = layer.name
    layer.outputs[node.outputs[0]] = y


def _like(like: Step, kind: str, **settings: object) -> Step:
    return Step(kind, like.type, dict(settings), dims=like.dims)


def _sliced(x: Step, axis: int, start: Size, end: int) -> Step:
    if (start, end) == (0, END):
        return x
    step, dims = _like(x, "slice", x=x, axis=axis, start=start, end=end, step=1), list(x.dims)
    size = dims[axis]
    if size is not None and isinstance(start, int):
        dims[axis] = len(range(size)[start:end])
    else:
        dims[axis] = 0 if end == 0 else None
    step.dims = tuple(dims)
    return step


def _box_of_coordinates(x: ir.Value, indices: ir.Value) -> Box:
    """The updates are in the box's order if each coordinate runs along an axis of its own."""
    runs, shape = coordinates_of(indices), extents_of(indices) or ()
    along = [(run.axis, run.length) for run in runs if run.length != ONE]
    long_axes = [(axis - len(shape), size) for axis, size in enumerate(shape[:-1]) if size != ONE]
    if along != long_axes or len(runs) > len(require_extents(x)):
        raise Unsupported(NOT_A_SLICE)
    return _box(x, list(enumerate(runs)))


def _box_along_axis(node: ir.Node, x: ir.Value, indices: ir.Value) -> Box:
    run, shape = run_of(indices), list(require_extents(x))
    (axis,) = require_axes([attribute(node, "axis", 0)], len(shape))
    shape[axis] = run.length
    if tuple(shape) != extents_of(indices) or (run.length != ONE and run.axis != axis - len(shape)):
        raise Unsupported(NOT_A_SLICE)
    return _box(x, [(axis, run)])


def _box(x: ir.Value, runs: Sequence[tuple[int, Run]]) -> Box:
    box, shape = {}, require_extents(x)
    for axis, run in runs:
        size = shape[axis]
        if run.cut_from is not None:
            fits = run.cut_from == size
        else:
            fits = not size.fixed or len(range(size.fixed)[run.part]) == run.length.fixed
        if not fits:
            raise Unsupported(NOT_A_SLICE)
        if run.length != size:
            box[axis] = run.part
    return box


def _before_views(layer: Layer, updates: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """TorchScript gives the updates a shape that it takes from the indices."""
    views: list[ir.Node] = []
    while (node := updates.producer()) and layer.scope.is_free(node):
        if not is_standard(node, "Reshape", "Expand") or first_input(node).shape is None:
            break
        if node.op_type == "Expand" and not _keeps_sizes(node):
            break
        views.append(node)
        updates = first_input(node)
    return updates, views


def _keeps_sizes(expand: ir.Node) -> bool:
    before = extents_of(first_input(expand))
    return before is not None and before == extents_of(expand.outputs[0])


def _index_nodes(layer: Layer, values: Sequence[ir.Value | None]) -> list[ir.Node]:
    """Those that compute these integers, but for the ones that only compute sizes."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    for value in pending:
        node = value.producer() if value and value.dtype not in _graph.FLOAT_TYPES else None
        if node is None or node in found:
            continue
        if len(found) == _MOST_INDEX_NODES or not layer.scope.allowed(node):
            raise Unsupported(NOT_A_SLICE)
        found[node] = None
        pending += node.inputs
    return [node for node in found if node.outputs[0] not in layer.scope.sizes]
