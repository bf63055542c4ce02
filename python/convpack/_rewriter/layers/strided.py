"""PyTorch's `as_strided`: a Gather from a flat tensor, at indices that are sums of
Ranges times strides. Where they reach each element once, it is a Reshape and a Transpose."""

import math

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, first_input, is_standard
from convpack._rewriter.canonical.extents import (
    ONE,
    Extent,
    extent,
    extent_of_size,
    extents_of,
    total,
)
from convpack._rewriter.layers.layer import Layer, NoMatch
from convpack._rewriter.layers.scores import number_of
from convpack._rewriter.layers.shaped import Shaped, inverse

_DEEPEST = 16

Strides = dict[int, Extent]
"""By axis, counted from the last. Axes of one element have none."""


def translate_strided(layer: Layer, gather: ir.Node) -> None:
    flat, indices = _graph.present_inputs(gather)
    shape, size = extents_of(indices), extents_of(flat)
    if not shape or not size or len(size) != 1:
        raise NoMatch
    if total(shape) != size[0]:
        raise NoMatch
    finder = _Finder(layer)
    strides = finder.strides(indices, _DEEPEST)
    axes = {stride: len(shape) - 1 - axis for axis, stride in strides.items()}
    order, reach = [axis for axis, each in enumerate(shape) if each == ONE], ONE
    while reach in axes:
        order.insert(0, axes.pop(reach))
        reach *= shape[order[0]]
    if sorted(order) != list(range(len(shape))):
        raise NoMatch
    known = [Shaped.read(layer, x) for x in _graph.present_inputs(flat.producer() or gather)[:1]]
    x = Shaped.read(layer, flat).reshaped([shape[axis] for axis in order], *known)
    layer.outputs[gather.outputs[0]] = x.transposed(inverse(order)).step
    layer.borrow(finder.nodes)


class _Finder:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.nodes: list[ir.Node] = []

    def strides(self, value: ir.Value, room: int) -> Strides:
        """Of indices that start at 0."""
        if (array := _graph.constant(value)) is not None:
            return _of_constant(array)
        node, scope = value.producer(), self.layer.scope
        if node is None or not room or node in self.nodes or not scope.allowed(node):
            raise NoMatch
        self.nodes.append(node)
        inputs, shape = _graph.present_inputs(node), extents_of(value) or ()
        if is_standard(node, "Range") and (number_of(inputs[0]), number_of(inputs[2])) == (0, 1):
            return {0: ONE}
        if is_standard(node, "Add"):
            a, b = (self.strides(x, room - 1) for x in inputs)
            if not a.keys() & b.keys():
                return a | b
        if is_standard(node, "Mul") and len(sizes := scope.sizes.of(inputs[1]) or ()) == 1:
            factor = extent_of_size(next(iter(sizes)))
            if factor is not None:
                return {axis: n * factor for axis, n in self.strides(inputs[0], room - 1).items()}
        if is_standard(node, "Unsqueeze", "Reshape"):
            before = (extents_of(first_input(node)) or ())[::-1]
            old, new = (
                [a for a, n in enumerate(each) if n != ONE] for each in (before, shape[::-1])
            )
            if [before[a] for a in old] == [shape[-1 - a] for a in new]:
                strides = self.strides(inputs[0], room - 1)
                return {b: strides[a] for a, b in zip(old, new, strict=True) if a in strides}
        raise NoMatch


def _of_constant(array: Array) -> Strides:
    strides, expected = {}, np.zeros((), np.int64)
    for axis, size in enumerate(array.shape[::-1]):
        second = math.prod(array.shape[array.ndim - axis :])
        stride = int(array.flat[second]) if size > 1 and array.size else 0
        if stride > 0:
            strides[axis] = extent(stride)
            expected = expected + stride * np.arange(size).reshape(-1, *[1] * axis)
    if not array.size or np.any(array != expected):
        raise NoMatch
    return strides
