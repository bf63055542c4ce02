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
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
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
    """A size as a float, which may have been multiplied in fp32 or divided by a whole number.

    Below 2^24 floats hold whole numbers exactly, and round no quotient across one.
    """

    of: "Expression"
    factor: float = 1.0
    divisor: int = 1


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
    "floor_div": operator.floordiv,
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
        if node.op_type == "OneHot":
            return [_one_hot(node, *arrays)]
        if not all(array.size for array in arrays):  # Nothing below would check the operator.
            raise _Unknown
        each = np.frompyfunc(functools.partial(_element, node), len(operands), 1)
        return [_objects(each(*operands))]


def _one_hot(node: ir.Node, indices: Array, depth: Array, values: Array) -> Array:
    """TorchScript writes the repeats of `repeat_interleave` so."""
    index, count = operator.index(indices.item()), operator.index(depth.item())
    if attribute(node, "axis", -1) != -1 or not 0 <= index < count <= _MOST_ELEMENTS:
        raise _Unknown
    return np.where(np.arange(count) == index, values[1:], values[:1]).reshape(*indices.shape, -1)


def _element(node: ir.Node, a: Any, *others: Any) -> Any:
    kind, dtype = node.op_type, _graph.first_input(node).dtype
    if kind == "Where" and isinstance(a, bool):
        return others[not a]
    if dtype is None or dtype not in (*_INTEGERS, *_FLOATS):
        raise _Unknown
    if kind == "Cast":
        return _cast(a, ir.DataType(attribute(node, "to")))
    if dtype in _FLOATS:
        return _in_floats(kind, dtype, a, *others)
    return _in_integers("" if attribute(node, "fmod") else kind, a, *others)


def _in_integers(kind: str, a: Any, *others: Any) -> Any:
    if kind == "Clip" and others:
        for op, bound in zip(("max", "min"), others, strict=False):
            a = a if bound is None else combined(op, a, bound)
        return a
    if kind == "Equal":
        # Exporters compare the target of an Expand with -1.
        if isinstance(a, int) and isinstance(others[0], int):
            return a == others[0]
        if _is_natural(a) and isinstance(others[0], int) and others[0] < 0:
            return False
    if kind in ("Neg", "Abs"):
        negated = combined("sub", 0, a)
        return negated if kind == "Neg" else combined("max", a, negated)
    if kind.lower() not in _ARITHMETIC:
        raise _Unknown
    return functools.reduce(functools.partial(combined, kind.lower()), others, a)


def _is_natural(a: Any) -> bool:
    if isinstance(a, Arithmetic) and a.op != "sub" and a.depth < 8:
        return all(map(_is_natural, a.operands))
    return isinstance(a, Dim) or (isinstance(a, int) and a >= 0)


def _cast(a: Any, to: ir.DataType) -> Any:
    if to in _FLOATS:
        if isinstance(a, int | float):
            return float(np.array(a, to.numpy()))
        return a if isinstance(a, _Real) else _Real(a)
    # An exporter's "to the end" would not survive 32 bits.
    if to not in _INTEGERS or (isinstance(a, int | float) and abs(a) >= 2 ** (to.bitwidth - 1)):
        raise _Unknown
    if not isinstance(a, _Real):
        return int(a) if isinstance(a, float) else a
    if a.factor == 1:
        return combined("div", a.of, a.divisor)
    if not isinstance(a.of, Dim):  # It could be negative, and round up.
        raise _Unknown
    return _floored(a)


def _floored(a: _Real) -> Expression:
    if a.factor != 1:
        return Scaled(a.of, a.factor, _depth_over(a.of))
    if a.divisor == 1 or isinstance(a.of, Dim):
        return combined("div", a.of, a.divisor)
    return combined("floor_div", a.of, a.divisor)


def _whole(a: Any) -> Expression | None:
    if isinstance(a, _Real) and (a.factor, a.divisor) == (1, 1):
        return a.of
    if isinstance(a, float) and a.is_integer() and abs(a) < 2**24:
        return int(a)
    if a is not None:
        raise _Unknown
    return None


def _in_floats(kind: str, dtype: ir.DataType, a: Any, *others: Any) -> Any:
    if kind == "Floor" and isinstance(a, _Real):
        return _Real(_floored(a))
    if kind == "Ceil" and isinstance(a, _Real) and a.factor == 1:
        op = "div" if isinstance(a.of, Dim) else "floor_div"
        return _Real(combined(op, combined("add", a.of, a.divisor - 1), a.divisor))
    if kind in ("Floor", "Ceil"):
        return float(math.floor(a) if kind == "Floor" else math.ceil(a))
    if kind in ("Mul", "Div") and isinstance(a, float) and isinstance(others[0], float):
        return float(np.array(a * others[0] if kind == "Mul" else a / others[0], dtype.numpy()))
    if kind == "Div":
        size, divisor = _whole(a), _whole(others[0])
        if size is None or not isinstance(divisor, int) or divisor < 1:
            raise _Unknown
        return _Real(size, divisor=divisor)
    if kind == "Mul":
        size, factor = (others[0], a) if isinstance(a, float) else (a, others[0])
        if isinstance(factor, float) and not factor.is_integer():
            # A double's product is the same where the factor has few digits.
            is_exact = dtype == ir.DataType.FLOAT or (factor * 16).is_integer()
            if not is_exact or not 0 < factor < 2**20 or (whole := _whole(size)) is None:
                raise _Unknown
            return _Real(whole, factor)
    if kind not in ("Add", "Sub", "Mul", "Min", "Max", "Clip", "Neg", "Abs"):
        raise _Unknown
    result = _in_integers(kind, *map(_whole, (a, *others)))
    return float(result) if isinstance(result, int) else _Real(result)
