"""The small tensors that an export computes from sizes, as expressions in those sizes."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute
from convpack._rewriter.shifts.movement import MOVES

_MOST_ELEMENTS, _DEEPEST = 64, 64
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
_MOVES = {"Identity", "Slice", "Split", "Concat", "Gather", "Transpose", "Reshape"}
_MOVES |= {"Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Dim:
    value: ir.Value
    axis: int


@dataclass(frozen=True, eq=False)
class Arithmetic:
    op: str
    """As in a `size` step."""
    operands: tuple["Expression", "Expression"]
    depth: int


@dataclass(frozen=True, eq=False)
class Scaled:
    """A product in fp32, rounded down."""

    of: "Expression"
    factor: float
    depth: int


@dataclass(frozen=True)
class _Real:
    """A product in fp32 that has not been rounded yet."""

    of: "Expression"
    factor: float = 1.0


Expression = int | Dim | Arithmetic | Scaled


class _Unknown(Exception):
    pass


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "mod": operator.mod,
}


def dim_of(value: ir.Value, axis: int) -> Expression:
    size = _graph.static_dims(value)[axis]
    return Dim(value, axis) if size is None else size


def combined(op: str, a: Expression, b: Expression) -> Expression:
    if isinstance(a, int) and isinstance(b, int):
        return _ARITHMETIC[op](a, b)
    if b == {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op):
        return a
    if a == {"add": 0, "mul": 1}.get(op):
        return b
    return Arithmetic(op, (a, b), _depth_over(a, b))


def product(sizes: list[Expression]) -> Expression:
    start: Expression = 1
    return functools.reduce(functools.partial(combined, "mul"), sizes, start)


def _depth_over(*operands: Any) -> int:
    depth: int = 1 + max(getattr(operand, "depth", 0) for operand in operands)
    if depth > _DEEPEST or not all(isinstance(operand, Expression) for operand in operands):
        raise _Unknown
    return depth


def _objects(items: Any) -> Array:
    return np.asarray(items, dtype=object)


class SizeTable:
    def __init__(self) -> None:
        self._arrays: dict[ir.Value, Array] = {}

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._arrays

    def of(self, value: ir.Value | None) -> list[Expression] | None:
        """Its elements, if each is a number or follows from sizes."""
        array = None if value is None else self._array(value)
        items = [] if array is None else array.reshape(-1).tolist()
        is_usable = array is not None and all(isinstance(item, Expression) for item in items)
        return items if is_usable else None

    def numbers(self, value: ir.Value) -> Array | None:
        """If it only depends on sizes that the model fixes."""
        array = self._arrays.get(value)
        if array is None or value.dtype is None:
            return None
        if not all(isinstance(item, int | float) for item in array.flat):
            return None
        try:
            return array.astype(value.dtype.numpy())
        except OverflowError:
            return None

    def note(self, node: ir.Node) -> None:
        if node.domain != "" or not node.inputs or node.inputs[0] is None:
            return
        if not _graph.reads_sizes(node) and not any(x in self._arrays for x in node.inputs):
            return
        try:
            results = self._evaluate(node)
        except (_Unknown, ValueError, IndexError, TypeError, ArithmeticError):
            return
        for value, result in zip(node.outputs, results, strict=False):
            if result.size <= _MOST_ELEMENTS:
                self._arrays[value] = result

    def _array(self, value: ir.Value) -> Array | None:
        if value in self._arrays:
            return self._arrays[value]
        tensor = value.const_value
        if tensor is None or not _graph.is_constant(value) or tensor.size > _MOST_ELEMENTS:
            return None
        return _objects(tensor.numpy().tolist()).reshape(tensor.shape.numpy())

    def _evaluate(self, node: ir.Node) -> list[Array]:
        x = _graph.first_input(node)
        if _graph.reads_sizes(node):
            if x.shape is None:
                raise _Unknown
            dims = [dim_of(x, axis) for axis in range(len(x.shape))]
            part = slice(attribute(node, "start"), attribute(node, "end"))
            return [_objects(dims[part] if node.op_type == "Shape" else product(dims))]
        operands = [None if value is None else self._array(value) for value in node.inputs]
        arrays = [array for array in operands if array is not None]
        if len(arrays) < len(_graph.present_inputs(node)):
            raise _Unknown
        if node.op_type in _MOVES:
            if node.op_type != "Concat":
                operands[1:] = [a if a is None else a.astype(np.int64) for a in operands[1:]]
            moved = MOVES[node.op_type](node, arrays[0], operands)
            return moved if isinstance(moved, list) else [_objects(moved)]
        if node.op_type == "ReduceProd" and arrays[0].ndim == 1 and x.dtype in _INTEGERS:
            if attribute(node, "noop_with_empty_axes"):
                raise _Unknown
            return [
                _objects(product(arrays[0].tolist())).reshape([1] * attribute(node, "keepdims", 1))
            ]
        each = np.frompyfunc(functools.partial(_element, node), len(arrays), 1)
        return [_objects(each(*arrays))]


def _element(node: ir.Node, a: Any, *others: Any) -> Any:
    kind, dtype = node.op_type, _graph.first_input(node).dtype
    if kind == "Where" and isinstance(a, bool):
        return others[not a]
    if kind == "Cast" and dtype in (*_INTEGERS, ir.DataType.FLOAT):
        return _cast(a, ir.DataType(attribute(node, "to")))
    if dtype == ir.DataType.FLOAT:
        return _in_floats(kind, a, *others)
    if dtype not in _INTEGERS:
        raise _Unknown
    if kind == "Equal":
        # Exporters compare the target of an Expand with -1.
        if isinstance(a, int) and isinstance(others[0], int):
            return a == others[0]
        if isinstance(a, Dim) and isinstance(others[0], int) and others[0] < 0:
            return False
    if kind in ("Neg", "Abs"):
        negated = combined("sub", 0, a)
        return negated if kind == "Neg" else combined("max", a, negated)
    if kind.lower() not in _ARITHMETIC or attribute(node, "fmod"):
        raise _Unknown
    return functools.reduce(functools.partial(combined, kind.lower()), others, a)


def _cast(a: Any, to: ir.DataType) -> Any:
    if to == ir.DataType.FLOAT:
        if isinstance(a, int | float):
            return float(np.float32(a))
        return a if isinstance(a, _Real) else _Real(a)
    # An exporter's "to the end" would not survive 32 bits.
    if to not in _INTEGERS or (isinstance(a, int | float) and abs(a) >= 2 ** (to.bitwidth - 1)):
        raise _Unknown
    if not isinstance(a, _Real):
        return int(a) if isinstance(a, float) else a
    if a.factor != 1 and not isinstance(a.of, Dim):  # It could be negative, and round up.
        raise _Unknown
    return _floored(a)


def _floored(a: _Real) -> Expression:
    return a.of if a.factor == 1 else Scaled(a.of, a.factor, _depth_over(a.of))


def _in_floats(kind: str, a: Any, b: Any = None) -> Any:
    if kind == "Floor":
        return _Real(_floored(a)) if isinstance(a, _Real) else float(math.floor(a))
    if kind == "Div" and isinstance(b, float) and math.frexp(b)[0] == 0.5:
        kind, b = "Mul", 1 / b
    a, b = (b, a) if isinstance(b, _Real) else (a, b)
    if kind != "Mul" or not isinstance(b, float):
        raise _Unknown
    if isinstance(a, float):
        return float(np.float32(a) * np.float32(b))
    if a.factor != 1 or not 0 < b < 2**20:
        raise _Unknown
    return _Real(a.of, b)
