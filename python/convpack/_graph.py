"""Small questions about nodes and values that every pass asks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
PACKED_TYPES = (ir.DataType.INT4, ir.DataType.UINT4)
FLOAT_TYPES = (ir.DataType.FLOAT, *HALF_TYPES)


def is_standard(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def reads_sizes(node: ir.Node) -> bool:
    return is_standard(node, "Shape", "Size")


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def first_input(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    assert x is not None
    return x


def present_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def is_constant(value: ir.Value) -> bool:
    """An initializer that is also a graph input is only a default, which callers may override."""
    return value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or not is_constant(value):
        return None
    return value.const_value.numpy()


def operand(node: ir.Node, index: int, name: str, default: Any = None) -> Array | None:
    """What is an attribute in older opsets and an input in newer ones; None if not constant."""
    value = input_at(node, index)
    if value is not None:
        return constant(value)
    found = attribute(node, name, default)
    return None if found is None else np.asarray(found)


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else value.shape.rank()


def static_dims(value: ir.Value) -> list[int | None]:
    """None for each size that is not fixed. Some exporters write those as -1."""
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape or ()]


def elements_of(value: ir.Value) -> float:
    """Infinite unless every size is fixed."""
    dims = [None] if value.shape is None else static_dims(value)
    return math.prod(math.inf if size is None else size for size in dims)


def constant_value(name: str, array: Array) -> ir.Value:
    tensor = ir.Tensor(np.array(array, order="C", copy=None), name=name)
    return ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The only node that reads `value`, in the graph that computes it."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def is_per_tensor(node: ir.Node) -> bool:
    """Whether it is a QuantizeLinear or a DequantizeLinear with one scale."""
    if not is_standard(node, "QuantizeLinear", "DequantizeLinear") or attribute(node, "block_size"):
        return False
    scale = constant(node.inputs[1])
    return scale is not None and scale.size == 1


def transposes(node: ir.Node | None, order: list[int]) -> bool:
    if node is None or not is_standard(node, "Transpose"):
        return False
    return list(attribute(node, "perm", ())) == order


def remove_unused(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Remove whichever of `nodes`, given in order of execution, nothing needs; and return those.

    onnx_ir's own pass also drops unused outputs, which turns a training batch norm into an
    inference one.
    """
    removed = []
    for node in reversed(list(nodes)):
        is_needed = any(value.uses() or value.is_graph_output() for value in node.outputs)
        if node.graph is not None and not is_needed:
            for inner in (inner for graph in subgraphs(node) for inner in graph.all_nodes()):
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
            node.graph.remove(node, safe=True)
            removed.append(node)
    return removed[::-1]


def remove_unused_initializers(model: ir.Model) -> None:
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def twin(value: ir.Value) -> ir.Value:
    """A value to take its place, as another node's output."""
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props),
    )


def replace_node(old: ir.Node, new: ir.Node) -> None:
    graph = old.graph
    assert graph is not None
    graph.insert_after(old, new)
    for before, after in zip(old.outputs, new.outputs, strict=True):
        before.replace_all_uses_with(after, replace_graph_outputs=True)
    graph.remove(old, safe=True)


def with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]


def all_reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and those of the nodes in its subgraphs."""
    return [value for inner in with_inner_nodes(node) for value in present_inputs(inner)]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.as_graph()
        elif found.type == ir.AttributeType.GRAPHS:
            yield from found.as_graphs()


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def nodes_with_functions(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def count_nodes(model: ir.Model) -> int:
    """Constant nodes are left out, since they are only a way to store weights."""
    return sum(not is_standard(node, "Constant") for node in model.graph.all_nodes())


class Editor:
    """Adds values and nodes to a model, under names that no graph of it has used."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {value.name for graph in model.graphs() for value in values_of(graph)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._counter = itertools.count(2)

    def name(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._counter)}"
        self._taken.add(name)
        return name

    def initializer(self, graph: ir.Graph | None, wish: str, array: Array) -> ir.Value:
        assert graph is not None
        value = constant_value(self.name(wish), array)
        graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        name: str,
        dtype: ir.DataType | None,
        shape: ir.Shape | None,
        **attributes: Any,
    ) -> ir.Node:
        """A standard node, not yet in a graph, whose output has the free name `name`."""
        output = ir.val(name, dtype, shape)
        node_name = self.name(f"{name}/{op_type}")
        return ir.node(op_type, inputs, attributes, outputs=[output], name=node_name)
