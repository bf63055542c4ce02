"""What a rule takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators.base import Operator

# Far above any real model. The library refuses larger attributes.
LARGEST_ATTRIBUTE = 2**20


class Unsupported(Exception):
    """The message finishes the sentence "this node is left because ...", for the user."""


@dataclass
class Match:
    operator: Operator
    nodes: list[ir.Node]
    """In order of execution. The last one's output is replaced, and those then unused go."""
    x: ir.Value
    constants: list[Array] = field(default_factory=list)
    residual: ir.Value | None = None
    no_gain: str | None = None
    """Why the standard nodes are expected to be as fast, if they are."""
    shapes: Mapping[ir.Value, tuple[int, ...]] | None = None
    """Of all that the nodes read, if they do not run on just any."""
    output_shape: ir.Shape | None = None
    """If the rule knows it better than shape inference did."""
    sides: Sequence[ir.Value] = ()
    dtype: ir.DataType | None = None
    """Of the result, if it is not that of x."""


# Whether the user lets a rule absorb a node.
Allowed = Callable[[ir.Node], bool]

# None means that the node is not what the rule is about, which is not worth reporting.
Rule = Callable[[ir.Node, Allowed], Match | None]


def image_input(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    assert x is not None
    return x


def next_node(value: ir.Value, allowed: Allowed) -> ir.Node | None:
    """The value's only reader, if a rule may absorb it."""
    node = _graph.sole_consumer(value)
    return node if node is not None and allowed(node) else None


def require_float(dtype: ir.DataType | None) -> ir.DataType:
    if dtype is None:
        raise Unsupported("its element type cannot be inferred")
    if dtype not in _graph.FLOAT_TYPES:
        raise Unsupported(f"there is no kernel for {dtype.name.lower()}")
    return dtype


def require_rank(rank: int | None, *supported: int) -> int:
    if rank is None:
        raise Unsupported("the rank of its input cannot be inferred")
    if rank not in supported:
        raise Unsupported(f"there is no kernel for inputs with {rank} axes")
    return rank


def require_constant(node: ir.Node, index: int, what: str) -> Array:
    value = _graph.input_at(node, index)
    array = _graph.constant(value)
    if array is not None:
        return array
    if value is not None and value.is_graph_input():
        raise Unsupported(f"callers can set its {what}, through an input of the graph")
    producer = value.producer() if value is not None else None
    if producer is not None and producer.op_type == "DequantizeLinear":
        raise Unsupported("there is no quantized kernel for it")
    raise Unsupported(f"the model computes its {what} at run time")
