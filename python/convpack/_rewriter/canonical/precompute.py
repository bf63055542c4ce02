"""Computes beforehand what depends on no input's values, and folding has left.

That is a position embedding that is resized or projected, a decoder's first queries, a mask of
ones, and anything else that a model repeats for each image before it works on it.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from convpack import _graph, _runtime
from convpack._graph import Array
from convpack._limits import LARGEST_FOLDED_CONSTANT, MOST_GATHERED, MOST_HELD, MOST_PRECOMPUTED
from convpack._rewriter.canonical import compact
from convpack._rewriter.canonical.compact import NotComputed
from convpack._rewriter.canonical.origins import ORIGIN, Origin, origin_of
from convpack._rewriter.canonical.shapes import Dims, dims_of

# As for a whole model: rounding grows through layers, whose sums depend on the batch's size.
_TOLERANCE = 1e-3

# Indices stay as they are written, since that tells what a Gather or a ScatterND does.
_STORED_TYPES = (*_graph.FLOAT_TYPES, ir.DataType.DOUBLE, ir.DataType.BOOL)
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


class _Cost(enum.IntEnum):
    """Of the dearest node on the way to a value, at run time."""

    NOTHING = 0
    INSTRUCTIONS = 1
    LAUNCH = 2


@dataclass
class _Computed:
    array: Array | None
    """None once every node that reads it has been computed."""
    cost: _Cost
    origin: Origin
    readers_left: int


def precompute(model: ir.Model, allowed: Callable[[ir.Node], bool]) -> bool:
    """Needs inferred shapes, and leaves them to be inferred again. Gives whether any node went."""
    if not _runtime.is_installed():
        return False
    work = _Precomputation(model)
    for node in model.graph:
        if _graph.is_standard(node, *compact.OPERATORS) and allowed(node):
            work.compute(node)
    return work.store()


class _Precomputation:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph, self._editor = model, model.graph, _graph.Editor(model)
        self._evaluator = compact.Evaluator(model.opset_imports[""], self._array_of)
        self._computed: dict[ir.Value, _Computed] = {}
        self._constants: dict[ir.Value, Array] = {}  # Many nodes may look into one large table.
        self._held = self._written = 0
        self._open_sizes = {
            size: (x, axis)
            for x in self._graph.inputs
            for axis, size in enumerate(dims_of(x))
            if isinstance(size, str)
        }
        self._sizes: dict[tuple[int | str | None, ...], ir.Value] = {}

    def _array_of(self, value: ir.Value) -> Array:
        if (known := self._computed.get(value)) and known.array is not None:
            return known.array
        if value not in self._constants:
            array = _graph.constant(value)
            # An empty one is how a Resize leaves an input out.
            if array is None or (array.size and not _is_usable(value)):
                raise NotComputed
            self._constants[value] = compact.compacted(array) if array.size else array
        return self._constants[value]

    def _has_known_sizes(self, value: ir.Value) -> bool:
        return all(isinstance(size, int) or size in self._open_sizes for size in dims_of(value))

    def _is_worth_storing(self, y: ir.Value, array: Array, cost: _Cost) -> bool:
        # A program joins a row and a column sooner than it reads their whole table.
        gains = cost == _Cost.LAUNCH or array.size <= LARGEST_FOLDED_CONSTANT
        can = y.dtype in _STORED_TYPES and self._has_known_sizes(y) and not y.is_graph_output()
        return gains and can

    def compute(self, node: ir.Node) -> None:
        inputs = _graph.present_inputs(node)
        if not all(x in self._computed or _graph.is_constant(x) for x in compact.data_of(node)):
            return
        if self._written > MOST_PRECOMPUTED or not all(map(_is_usable, node.outputs)):
            return
        are_indices = node.outputs[0].dtype in _INDEX_TYPES
        room = LARGEST_FOLDED_CONSTANT if are_indices else MOST_HELD
        try:
            results = list(zip(node.outputs, self._evaluator.results(node, room), strict=True))
        except NotComputed:
            return
        size = sum(array.size for _, array in results)
        self._written += size
        if self._held + size > MOST_HELD or not all(_stands_for(*pair) for pair in results):
            return
        self._held += size
        sources = [self._computed[x] for x in inputs if x in self._computed]
        origins = [*(x.origin for x in sources), *(x.meta.get(ORIGIN) for x in inputs)]
        cost = max([_cost_of(node), *(x.cost for x in sources)])
        for y, array in results:
            readers = sum(not _graph.is_standard(reader, "Shape") for reader, _ in y.uses())
            origin = origin_of(node, y, origins, _TOLERANCE)
            self._computed[y] = _Computed(array, cost, origin, readers)
        if all(self._is_worth_storing(y, array, cost) for y, array in results):
            for source in sources:
                self._release(source)

    def _release(self, source: _Computed) -> None:
        source.readers_left -= 1
        if not source.readers_left and source.array is not None:
            self._held -= source.array.size
            source.array = None

    def store(self) -> bool:
        room, before = MOST_GATHERED, list(self._graph)
        for value, known in self._computed.items():
            if known.cost == _Cost.NOTHING or not self._has_known_sizes(value):
                continue
            self._replace_measurers(value)
            array = known.array if known.readers_left else None
            if array is not None and self._is_worth_storing(value, array, known.cost):
                needed = array.size if array.size > LARGEST_FOLDED_CONSTANT else 0
                if needed <= room:
                    room -= needed
                    self._replace(value, array, known.origin)
        _graph.remove_unused(self._graph.all_nodes())
        _graph.remove_unused_initializers(self._model)
        return list(self._graph) != before

    def _replace_measurers(self, value: ir.Value) -> None:
        for node in value.consumers():
            if _graph.is_standard(node, "Shape") and not node.outputs[0].is_graph_output():
                part = slice(_graph.attribute(node, "start"), _graph.attribute(node, "end"))
                node.outputs[0].replace_all_uses_with(self._listed(dims_of(value)[part], value))

    def _replace(self, value: ir.Value, array: Array, origin: Origin) -> None:
        # Only a whole constant can be a layer's weights.
        is_whole = _graph.elements_of(value) <= max(array.size, LARGEST_FOLDED_CONSTANT)
        if is_whole:
            array = np.broadcast_to(array, [size or 1 for size in _graph.static_dims(value)])
        new = self._editor.initializer(self._graph, f"{origin.name}/once", array)
        new.meta[ORIGIN] = replace(origin, is_repeated=not is_whole)
        if not is_whole:
            inputs = [new, self._listed(dims_of(value), value)]
            new = self._insert("Expand", inputs, f"{origin.name}/repeated", value)
        value.replace_all_uses_with(new)

    def _listed(self, dims: Dims, before: ir.Value) -> ir.Value:
        """From the sizes of the model's inputs. Values ask in order, so later ones can share it."""
        if (known := self._sizes.get(tuple(dims))) is not None:
            return known
        if all(isinstance(size, int) for size in dims):
            made = self._editor.initializer(self._graph, "sizes", np.array(dims, np.int64))
        elif len(dims) > 1:
            parts = [self._listed([size], before) for size in dims]
            made = self._insert("Concat", parts, "sizes", before, axis=0)
        else:
            x, axis = self._open_sizes[str(dims[0])]
            whole = self._insert("Shape", [x], "sizes", before)
            made = self._insert("Gather", [whole, self._listed([axis], before)], "size", before)
        self._sizes[tuple(dims)] = made
        return made

    def _insert(
        self, op_type: str, inputs: list[ir.Value], wish: str, before: ir.Value, **attributes: int
    ) -> ir.Value:
        node = self._editor.node(op_type, inputs, self._editor.name(wish), None, None, **attributes)
        self._graph.insert_before(self._computed[before].origin.node, node)
        return node.outputs[0]


def _is_usable(value: ir.Value) -> bool:
    has_elements = value.shape is not None and 0 not in dims_of(value)
    return has_elements and value.dtype in (*_STORED_TYPES, *_INDEX_TYPES)


def _cost_of(node: ir.Node) -> _Cost:
    if node.op_type in compact.VIEWS:
        return _Cost.NOTHING
    return _Cost.INSTRUCTIONS if node.op_type in compact.ELEMENTWISE else _Cost.LAUNCH


def _stands_for(value: ir.Value, array: Array) -> bool:
    has_type = value.dtype is not None and array.dtype == value.dtype.numpy()
    return has_type and compact.broadcasts_to(array, dims_of(value))
