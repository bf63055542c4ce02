"""Tensors of indices that count upwards along one axis, and repeat along all others."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, Extent, extent, extents_of
from convpack._rewriter.format.steps import END
from convpack._rewriter.layers.cuts import cut_of
from convpack._rewriter.layers.layer import Unsupported
from convpack._rewriter.layers.scores import number_of

NOT_A_SLICE = "its indices are not those of a slice"

_DEEPEST = 8


class Run(NamedTuple):
    part: slice
    length: Extent
    axis: int = -1
    """Along which it counts, from the last."""
    cut_from: Extent | None = None
    """The length of the Range that it is a part of, if it is no constant."""


def coordinates_of(indices: ir.Value) -> list[Run]:
    """One for each place along the last axis of a ScatterND's indices."""
    array, node = _graph.constant(indices), indices.producer()
    if array is not None and array.ndim:
        return [_of_constant(array[..., i : i + 1]) for i in range(array.shape[-1])]
    parts, rank = [indices], _graph.rank(indices) or 0
    if node and is_standard(node, "Concat") and attribute(node, "axis") in (-1, rank - 1):
        parts = _graph.present_inputs(node)
    if any(_graph.static_dims(part)[-1:] != [1] for part in parts):
        raise Unsupported(NOT_A_SLICE)
    return list(map(run_of, parts))


def run_of(value: ir.Value, room: int = _DEEPEST) -> Run:
    if (array := _graph.constant(value)) is not None:
        return _of_constant(array)
    node, shape = value.producer(), extents_of(value)
    if node is None or shape is None or not room:
        raise Unsupported(NOT_A_SLICE)
    if is_standard(node, "Range"):
        start, _, step = _graph.present_inputs(node)
        if (number_of(start), number_of(step)) == (0, 1):
            return Run(slice(0, END), shape[0], cut_from=shape[0])
    elif len(shape) == 1 and (cut := cut_of(value, 0)) and cut.part.step == 1:
        whole = run_of(cut.x, room - 1)
        if whole.part == slice(0, END) and (whole.cut_from,) == extents_of(cut.x):
            return whole._replace(part=slice(cut.part.start, cut.part.stop), length=shape[0])
    elif is_standard(node, "Expand", "Identity"):
        return run_of(first_input(node), room - 1)
    elif is_standard(node, "Unsqueeze", "Reshape"):
        run, before = run_of(first_input(node), room - 1), extents_of(first_input(node)) or ()
        old, new = (
            [axis - len(each) for axis, size in enumerate(each) if size != ONE]
            for each in (before, shape)
        )
        if [before[axis] for axis in old] == [shape[axis] for axis in new]:
            return run._replace(axis=dict(zip(old, new, strict=True)).get(run.axis, -1))
    raise Unsupported(NOT_A_SLICE)


def _of_constant(array: Array) -> Run:
    if not array.size:
        raise Unsupported(NOT_A_SLICE)
    first = int(array.flat[0])
    axis = next((a - array.ndim for a in range(array.ndim) if np.diff(array, axis=a).any()), None)
    count = 1 if axis is None else array.shape[axis]
    expected = np.arange(first, first + count).reshape(-1, *[1] * (-1 - (axis or -1)))
    if np.any(array != expected) or first < 0 < first + count:
        raise Unsupported(NOT_A_SLICE)
    return Run(slice(first, first + count or END), extent(count), axis or -1)
