"""A layer: a few of the user's nodes, and the steps that compute the same."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.canonical.sizes import Dim, Expression, Scaled, SizeTable
from convpack._rewriter.format.steps import (
    MOST_AXES,
    MOST_ELEMENTS,
    TYPE_NAMES,
    Size,
    Step,
    Type,
    constant_step,
    copy_step,
    in_order,
)
from convpack._rewriter.layers.grids import known_floats
from convpack._rewriter.shifts.finder import FoundShift
from convpack._rewriter.shifts.probe import Shapes

_LARGEST_COMPARED = 2**16


class Unsupported(Exception):
    """The message finishes the sentence "this node is left because ...", for the user."""


class NoMatch(Exception):
    """The nodes are not what a translator looks for, so others may take them."""


@dataclass
class Scope:
    """What is known of the whole model while its nodes are translated."""

    opset: int
    allowed: Callable[[ir.Node], bool]
    sizes: SizeTable
    shifts: dict[ir.Value, FoundShift]
    grids: dict[ir.Value, Type] = field(default_factory=dict)
    taken: set[ir.Node] = field(default_factory=set)
    exact: set[ir.Node] = field(default_factory=set)
    """Nodes whose last bits a threshold further on can see, so that no algebra may touch them."""
    places: dict[ir.Node, int] = field(default_factory=dict)
    """In the order of execution."""
    measurers: dict[Dim, set[ir.Node]] = field(default_factory=dict)
    """The nodes whose operands follow from each open size."""
    _constants: dict[Hashable, Step] = field(default_factory=dict)

    def is_free(self, node: ir.Node) -> bool:
        return node.domain == "" and node not in self.taken and self.allowed(node)

    def next_node(self, value: ir.Value) -> ir.Node | None:
        """The value's only reader, if a layer may absorb it."""
        node = _graph.sole_consumer(value)
        return node if node is not None and self.is_free(node) else None

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """Of its elements, and not only of its sizes."""
        return [node for node in value.consumers() if not _graph.reads_sizes(node)]

    def next_reader(self, value: ir.Value) -> ir.Node | None:
        """As `next_node`, but others may read its sizes."""
        readers = self.readers(value)
        if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
            return None
        return readers[0] if self.is_free(readers[0]) else None

    def is_closed(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether no other node reads the elements of what any but the last computes."""
        return all(
            node.graph is nodes[-1].graph
            and not y.is_graph_output()
            and all(reader in nodes for reader in self.readers(y))
            for node in nodes[:-1]
            for y in node.outputs
        )

    def has_sizes_of(self, view: ir.Node) -> bool:
        """Whether its other inputs are constants, or follow from sizes."""
        others = _graph.present_inputs(view)[1:]
        if view.op_type in ("Reshape", "Expand"):
            return all(self.sizes.of(value) is not None for value in others)
        return all(map(_graph.is_constant, others)) and view.outputs[0].shape is not None

    def own_producer(self, value: ir.Value) -> ir.Node | None:
        """The node that computes it for one reader alone, if a layer may absorb it."""
        node = value.producer()
        return node if node and self.is_free(node) and _graph.sole_consumer(value) else None

    def constant(self, array: Array, source: ir.Value | None = None) -> Step:
        """Weights that several nodes share are stored once."""
        is_large = array.size > _LARGEST_COMPARED
        content = (source or object()) if is_large else array.tobytes()
        return self._constants.setdefault((array.dtype, array.shape, content), constant_step(array))

    def floats(self, array: Array | float) -> Step:
        return self.constant(np.asarray(array, np.float32))


class Layer:
    def __init__(self, scope: Scope, anchor: ir.Node) -> None:
        self.scope, self.anchor = scope, anchor
        self.nodes = [anchor]
        """In order of execution, without those that only compute sizes or weights."""
        self.inputs: dict[Step, ir.Value] = {}
        self.outputs: dict[ir.Value, Step] = {}
        self.sample_shapes: Shapes = {}
        """Of what the nodes read, if they do not run at just any open sizes."""
        self.borrowed: set[ir.Node] = set()
        """Those of its nodes that other layers may have too."""
        self.shaped_like: dict[ir.Value, Step] = {}
        """Steps with the sizes of values that the layer does not compute."""
        self.place: ir.Node | None = None
        """The node in whose place it runs, if not its last one."""
        self._sizes: dict[Expression, Size] = {}

    @property
    def name(self) -> str:
        return self.anchor.name or ""

    def borrow(self, nodes: Sequence[ir.Node]) -> None:
        """Nodes before its own. Those that no other node reads become its own too."""
        fresh = [node for node in dict.fromkeys(nodes) if node not in self.nodes]
        self.nodes = sorted([*fresh, *self.nodes], key=self.scope.places.__getitem__)
        for node in sorted(fresh, key=self.scope.places.__getitem__, reverse=True):
            reader = self.scope.next_reader(node.outputs[0])
            if reader not in self.nodes or reader in self.borrowed:
                self.borrowed.add(node)

    def read(self, value: ir.Value | None, grid: Type | None = None) -> Step:
        """`grid` says what integers stand for, if their producer does not."""
        assert value is not None
        dtype, dims = require_tensor(value), tuple(_graph.static_dims(value))
        if (array := known_floats(value)) is not None and dtype in _graph.FLOAT_TYPES:
            return self.scope.constant(array, value)
        if array is not None and dtype == ir.DataType.BOOL:
            return copy_step(self.scope.floats(array), Type(dtype))
        kind = (grid or self.scope.grids.get(value)) if dtype.is_integer() else None
        step = Step("input", kind or Type(dtype), {"rank": len(dims)}, dims=dims)
        self.inputs[step] = value
        return step

    def drop_unread_inputs(self) -> None:
        steps = set(in_order(self.outputs.values()))
        self.inputs = {step: value for step, value in self.inputs.items() if step in steps}

    def size(self, size: Expression) -> Size:
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            if isinstance(size, Dim):
                x = self.shaped_like.get(size.value) or self.read(size.value)
                step = Step("dim", settings={"x": x, "axis": size.axis})
            elif isinstance(size, Scaled):
                step = Step("scaled", settings={"of": (self.size(size.of),), "factor": size.factor})
            else:
                step = Step("size", settings={"op": size.op, "of": self.sizes(size.operands)})
            self._sizes[size] = step
        return self._sizes[size]

    def sizes(self, sizes: Sequence[Expression]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def step(self, kind: str, like: ir.Value, **settings: object) -> Step:
        """With the type and the sizes of `like`. Settings of None are left out."""
        given = {name: setting for name, setting in settings.items() if setting is not None}
        dims = tuple(_graph.static_dims(like))
        return Step(kind, Type(require_tensor(like)), given, name=self.name, dims=dims)


def require_tensor(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise Unsupported("its element type cannot be inferred")
    if not isinstance(value.type, ir.TensorType) or value.dtype not in TYPE_NAMES:
        kind = value.dtype.name.lower() if isinstance(value.type, ir.TensorType) else "sequences"
        raise Unsupported(f"there is no kernel for {kind}")
    dims = _graph.static_dims(value)
    require_rank(_graph.rank(value), *range(MOST_AXES + 1))
    if 0 in dims:
        raise Unsupported("it has an empty tensor")
    if math.prod(size or 1 for size in dims[1:]) > MOST_ELEMENTS:
        raise Unsupported("one image of it is too large")
    return value.dtype


def require_float(value: ir.Value) -> ir.DataType:
    dtype = require_tensor(value)
    if dtype not in _graph.FLOAT_TYPES:
        raise Unsupported(f"there is no kernel for {dtype.name.lower()}")
    return dtype


def require_rank(rank: int | None, *supported: int) -> int:
    if rank is None:
        raise Unsupported("the rank of its tensors cannot be inferred")
    if rank not in supported:
        raise Unsupported(f"there is no kernel for it with {rank} axes")
    return rank


def require_constant(node: ir.Node, index: int, what: str) -> Array:
    value = _graph.input_at(node, index)
    array = known_floats(value)
    if array is not None:
        return array
    if value is not None and value.is_graph_input():
        raise Unsupported(f"callers can set its {what}, through an input of the graph")
    producer = value.producer() if value is not None else None
    if producer is not None and producer.op_type == "DequantizeLinear":
        raise Unsupported(f"there is no kernel for the way that its {what} are quantized")
    raise Unsupported(f"the model computes its {what} at run time")


def require_integers(
    node: ir.Node, index: int, name: str, default: Sequence[int] | None = None
) -> list[int]:
    """What is an attribute in older opsets, and an input in newer ones."""
    array = _graph.operand(node, index, name, default)
    if array is None:
        raise Unsupported(f"the model computes its {name} at run time")
    return [int(number) for number in array.flat]


def require_sizes(scope: Scope, node: ir.Node, index: int, name: str) -> list[Expression]:
    """Likewise, but they may follow from the sizes of tensors."""
    value = _graph.input_at(node, index)
    sizes = list(_graph.attribute(node, name, ())) if value is None else scope.sizes.of(value)
    if sizes is None:
        raise Unsupported(f"its {name} cannot be told from the sizes of tensors")
    return sizes


def require_axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) < len(axes):
        raise Unsupported("its axes are out of range")
    return [axis % rank for axis in axes]
