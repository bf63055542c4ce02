"""Turns regions channels-last.

A region is the new nodes, and the carriers that lie between two of them. A new node at its edge
reads or writes NCHW itself. Transpose appears only where a tensor is needed in both layouts, where
a carrier takes one from outside, and where it is faster than a kernel's NCHW path. The model's own
transpositions to and from channels-last cancel.

TensorRT can lay channels-last memory under an NCHW shape, so for it a new node never adds a
Transpose. Inside a region the shapes are NHWC all the same, which leaves it nothing to reformat.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused, operator_of
from convpack._operators.base import (
    Operator,
    can_turn_channels_last,
    channels_first,
    channels_last,
    permutation,
)
from convpack._passes import carriers

_SUFFIX = "/channels_last"


def assign_layouts(model: ir.Model, new_nodes: Collection[ir.Node], for_tensorrt: bool) -> None:
    editor = _graph.Editor(model)
    for graph in list(model.graphs()):
        _Regions(graph, new_nodes, editor, for_tensorrt).turn_channels_last()


def _to_last(rank: int) -> list[int]:
    return permutation(channels_first(rank), channels_last(rank))


def _to_first(rank: int) -> list[int]:
    return permutation(channels_last(rank), channels_first(rank))


def _permuted(shape: ir.Shape | None, order: list[int]) -> ir.Shape | None:
    return None if shape is None else ir.Shape([shape[axis] for axis in order])


def _channels_first_inputs(operator: Operator) -> dict[int, str]:
    layouts = operator.layout_attributes().items()
    return {i: name for i, name in layouts if can_turn_channels_last(getattr(operator, name))}


def _can_turn(node: ir.Node | None, members: Collection[ir.Node]) -> bool:
    """Whether the node's output is channels-first, and need not be."""
    if node is None or node not in members:
        return False
    return not is_fused(node) or can_turn_channels_last(operator_of(node).y_layout)


def _is_one_pixel(value: ir.Value) -> bool:
    """Then both layouts are the same in memory."""
    return set(_graph.static_dims(value)[2:]) == {1}


def _is_packed(value: ir.Value) -> bool:
    """Kernels write such pairs channels-last, and no Transpose takes them on a GPU."""
    return value.dtype in _graph.PACKED_TYPES


class _Regions:
    def __init__(
        self,
        graph: ir.Graph,
        new_nodes: Collection[ir.Node],
        editor: _graph.Editor,
        for_tensorrt: bool,
    ) -> None:
        self._graph, self._editor = graph, editor
        self._for_tensorrt = for_tensorrt
        self._image_inputs = self._find_members(new_nodes)
        self._turned: set[ir.Value] = set()
        self._twins: dict[tuple[ir.Value, int], ir.Value] = {}

    def _find_members(self, new_nodes: Collection[ir.Node]) -> dict[ir.Node, list[int]]:
        members: dict[ir.Node, list[int]] = {}
        for node in self._graph:
            if node in new_nodes:
                members[node] = list(_channels_first_inputs(operator_of(node)))
            elif (images := carriers.image_inputs(node)) and any(
                x is not None and _can_turn(x.producer(), members)
                for x in (node.inputs[i] for i in images)
            ):
                members[node] = images
        for node in reversed(list(members)):
            uses = (use for output in node.outputs for use in output.uses())
            if not is_fused(node) and not any(i in members.get(n, ()) for n, i in uses):
                del members[node]
        return members

    def turn_channels_last(self) -> None:
        for node, images in self._image_inputs.items():
            if is_fused(node):
                self._turn_fused(node)
            else:
                self._turn_carrier(node, images)

    def _turn_fused(self, node: ir.Node) -> None:
        operator = operator_of(node)
        needed = set() if self._for_tensorrt else operator.needs_channels_last()
        rank = len(operator.x_layout)
        for index, attribute in _channels_first_inputs(operator).items():
            value = node.inputs[index]
            assert value is not None
            if value not in self._turned:
                is_worth_it = attribute in needed and not (
                    _is_one_pixel(value) or _is_packed(value)
                )
                if not (is_worth_it or _graph.transposes(value.producer(), _to_first(rank))):
                    continue
                node.replace_input_with(index, self._twin(value, rank, node))
            _graph.set_attribute(node, attribute, channels_last(rank))

        output, rank = node.outputs[0], len(operator.y_layout)
        wanted = [
            self._is_inside(use) or _graph.transposes(use.node, _to_last(rank))
            for use in output.uses()
        ]
        is_wanted = any(wanted) and (all(wanted) or not self._for_tensorrt)
        if can_turn_channels_last(operator.y_layout) and (
            is_wanted or _is_packed(output) or "y_layout" in needed
        ):
            _graph.set_attribute(node, "y_layout", channels_last(rank))
            self._turn_output(output, rank)

    def _turn_carrier(self, node: ir.Node, images: list[int]) -> None:
        rank = _graph.rank(node.outputs[0])
        assert rank is not None
        for index in images:
            value = node.inputs[index]
            if value is not None and value not in self._turned:
                node.replace_input_with(index, self._twin(value, rank, node))
        carriers.permute_axes(node, _to_last(rank), self._editor)
        for output in node.outputs:
            self._turn_output(output, rank)

    def _is_inside(self, use: _graph.Use) -> bool:
        node, index = use
        return index in self._image_inputs.get(node, ())

    def _turn_output(self, value: ir.Value, rank: int) -> None:
        outside = [use for use in value.uses() if not self._is_inside(use)]
        local = [use.node for use in outside if use.node.graph is self._graph]
        shapes = [node for node in local if _graph.is_standard(node, "Shape")]
        undone = [node for node in local if _graph.transposes(node, _to_last(rank))]
        readers = [use for use in outside if use.node not in shapes + undone]
        self._editor.divert(value, _SUFFIX, readers, "Transpose", perm=_to_first(rank))
        for node in shapes:
            self._reorder_shape(node, rank)
        for node in undone:
            node.op_type = "Identity"
            node.attributes.clear()
        value.shape = _permuted(value.shape, _to_last(rank))
        self._turned.add(value)

    def _reorder_shape(self, node: ir.Node, rank: int) -> None:
        """Reading the sizes in another order spares transposing the whole tensor."""
        part = slice(_graph.attribute(node, "start"), _graph.attribute(node, "end"))
        node.attributes.clear()
        order = np.array(_to_first(rank)[part], np.int64)
        indices = self._editor.initializer(self._graph, f"{node.name}/order", order)
        sizes = node.outputs[0]
        self._editor.divert(sizes, _SUFFIX, sizes.uses(), "Gather", indices)
        sizes.shape = ir.Shape([rank])

    def _twin(self, value: ir.Value, rank: int, reader: ir.Node) -> ir.Value:
        """A channels-last copy of a value from outside the region."""
        if (value, rank) not in self._twins:
            name, order = f"{value.name}{_SUFFIX}", _to_last(rank)
            if (array := _graph.constant(value)) is not None:
                array = array.reshape((1,) * (rank - array.ndim) + array.shape).transpose(order)
                twin = self._editor.initializer(self._graph, name, array)
            elif (producer := value.producer()) and _graph.transposes(producer, _to_first(rank)):
                twin = _graph.present_inputs(producer)[0]
            else:
                name, shape = self._editor.name(name), _permuted(value.shape, order)
                node = self._editor.node("Transpose", [value], name, value.dtype, shape, perm=order)
                self._graph.insert_before(reader, node)
                twin = node.outputs[0]
            self._twins[value, rank] = twin
        return self._twins[value, rank]
