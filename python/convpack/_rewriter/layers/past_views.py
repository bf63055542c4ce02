"""Views between a core and the nodes that could be its program.

    MatMul -> Transpose -> Mul(constant) -> Add(r)   becomes   matmul | mul | add r' -> transpose

where r' is r with the views undone.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.canonical.extents import Extents, extents_of
from convpack._rewriter.canonical.sizes import Dim
from convpack._rewriter.format.steps import Step
from convpack._rewriter.layers.affine import Affine
from convpack._rewriter.layers.arrangement import Arrangement, is_rearrangement, order_of
from convpack._rewriter.layers.layer import Layer, Scope
from convpack._rewriter.layers.shaped import Shaped, inverse, require_extents, size_among
from convpack._rewriter.layers.views import rearranged


@dataclass(frozen=True)
class Views:
    nodes: list[ir.Node]
    source: Extents
    source_axis: int
    axis: int | None
    """Where the core's channels end up, if they stay one axis."""
    keeps_pixels: bool
    """Whether the pixels stay in their order, so that a kernel can read an addend as it lies."""
    go_first: bool = False
    """Whether they only swap the rows of a linear layer, and are applied to what it reads."""

    @property
    def end(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def takes(self, affine: Affine) -> bool:
        return affine.axes(_graph.rank(self.end) or 0) <= {self.axis}

    def takes_shape_of(self, value: ir.Value) -> bool:
        return extents_of(value) == extents_of(self.end) and not _graph.is_constant(value)

    def takes_addend(self, value: ir.Value) -> bool:
        return (self.keeps_pixels or self.go_first) and self.takes_shape_of(value)

    def affine_before(self, affine: Affine) -> Affine:
        def moved(numbers: Array | float) -> Array | float:
            ones = [1] * (len(self.source) - self.source_axis - 1)
            return np.reshape(numbers, [-1, *ones]) if np.ndim(numbers) else numbers

        return Affine(moved(affine.scale), moved(affine.bias))

    def undone(self, layer: Layer, value: ir.Value) -> Step:
        x = Shaped.read(layer, value)
        if self.go_first:
            return x.step
        others = [Shaped.read(layer, other) for other in _sources(layer)]
        for node in self.nodes[::-1]:
            if node.op_type == "Transpose":
                x = x.transposed(inverse(order_of(node)))
            else:
                x = x.reshaped(require_extents(_graph.first_input(node)), *others)
        return x.step

    def applied(self, layer: Layer, step: Step) -> Step:
        if self.go_first:
            x = Shaped(step["x"], require_extents(layer.inputs[step["x"]]))
            others = [Shaped.read(layer, value) for value in list(layer.inputs.values())]
            for node in self.nodes:
                if node.op_type == "Transpose":
                    x = x.transposed(order_of(node))
                else:
                    x = x.reshaped((*require_extents(node.outputs[0])[:-1], x.shape[-1]), *others)
            step.settings["x"] = x.step
            return step
        step.dims = tuple(size.fixed for size in self.source)
        for node in self.nodes:
            step = rearranged(layer, node, step)
        return step


def _sources(layer: Layer) -> list[ir.Value]:
    x = _graph.first_input(layer.nodes[0])
    return [x] if extents_of(x) is not None and not _graph.is_constant(x) else []


def views_after(layer: Layer, value: ir.Value, axis: int, earlier: Views | None) -> Views | None:
    """The run of views that alone reads a core's result, whose channels lie along `axis`."""
    scope, source = layer.scope, earlier.source if earlier else extents_of(value)
    nodes = list[ir.Node]()
    while (node := scope.next_reader(value)) and is_rearrangement(node):
        if not scope.has_sizes_of(node):
            return None
        nodes.append(node)
        value = node.outputs[0]
    if not nodes or not source or not _leaves_sizes_known(scope, nodes, _sources(layer)):
        return None
    start = Arrangement.of(source)
    nodes = [*(earlier.nodes if earlier else ()), *nodes]
    end = start.after(nodes)
    place = end.place_of(source, axis)
    keeps_pixels = place is not None and (
        end.with_axis_last(place).spans == start.with_axis_last(axis).spans
    )
    views = Views(nodes, source, axis, place, keeps_pixels)
    return dataclasses.replace(views, go_first=not keeps_pixels and _swaps_rows(layer, views))


def _swaps_rows(layer: Layer, views: Views) -> bool:
    """As after PyTorch's MultiheadAttention. Windows have more axes, and stay as they are."""
    shapes = [views.source, *(extents_of(node.outputs[0]) or () for node in views.nodes)]
    product, addend = layer.anchor, layer.scope.next_node(views.end)
    if not _graph.is_standard(product, "MatMul", "Gemm") or addend is None:
        return False
    if (extents_of(_graph.first_input(product)) or ())[:-1] != views.source[:-1]:
        return False
    orders = [order_of(node) for node in views.nodes if node.op_type == "Transpose"]
    return (
        orders == [[1, 0, 2]]
        and all(len(shape) in (2, 3) and shape[-1] == views.source[-1] for shape in shapes)
        and any(
            views.takes_shape_of(x) for x in _graph.present_inputs(addend) if x is not views.end
        )
    )


def _leaves_sizes_known(scope: Scope, nodes: list[ir.Node], sources: list[ir.Value]) -> bool:
    """Other nodes may measure the tensors that will be gone."""
    known = [Shaped(Step("input"), extents_of(x) or ()) for x in sources]
    return all(
        size_among(size, known) is not None
        for x in map(_graph.first_input, nodes)
        for axis, size in enumerate(extents_of(x) or ())
        if not scope.measurers.get(Dim(x, axis), set()).issubset(nodes)
    )
