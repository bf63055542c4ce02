"""The matrix product, the sum of two arrays, and the embedding lookup."""

import itertools
import math
from typing import Any

from convpack._arrays.arrays import TYPES, View
from convpack._arrays.call import NUMBERS, Call
from convpack._arrays.convolution import gradient_types
from convpack._arrays.images import Window, array_result, put_result, whole
from convpack._arrays.repeats import repeatable
from convpack._errors import ArgumentError


@repeatable
def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    beta: float = 0,
    addend: Any = None,
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`alpha * a @ b + beta * addend`, where the addend defaults to `out`."""
    call = Call(stream, tf32)
    left = _matrix(call.input("a", a, NUMBERS), transpose_a)
    right = _matrix(call.input("b", b, [left.dtype]), transpose_b)
    (rows, depth), columns = left.shape, right.shape[1]
    if right.shape[0] != depth:
        raise ArgumentError("b", f"has a depth of {right.shape[0]}, but 'a' has {depth}")
    # With the depth as the images, it is a weight gradient. Otherwise it is a 1x1 convolution.
    is_gradient = not depth or (left.strides[0] == 1 and left.strides[1] > 1)
    if is_gradient:
        call.put(right, left.reordered((1, 0)))
    else:
        call.put(left, right.reordered((1, 0)), None)
    product = array_result(
        call, out, [left.dtype], (rows, columns), alpha, left.scale * right.scale, beta, addend
    )
    Window((), 1, 0).put(call)
    call.words += (1, 0)
    if rows and columns:
        call.run("conv_weight_gradient" if is_gradient else "conv")
    return product


@repeatable
def add(
    x: Any, addend: Any, *, alpha: float = 1, beta: float = 1, out: Any = None, stream: Any = None
) -> Any:
    """`alpha * x + beta * addend`, of one shape with up to five axes. `out` may be either of them.

    With no addend, it scales x alone, which brings a Fixed to another scale.
    """
    call = Call(stream)
    source = call.input("x", x, NUMBERS)
    if len(source.shape) > 5:
        raise ArgumentError("x", f"has the shape {source.shape}, but may have five axes at most")
    added = (
        None
        if addend is None
        else _with_channels(call.input("addend", addend, [source.dtype], source.shape))
    )
    order = sorted(range(len(source.shape)), key=lambda axis: -source.strides[axis])
    view = _with_channels(
        call.output("out", out, [source.dtype], source.shape, order, ["x", "addend"])
    )
    call.put(_with_channels(source))
    total = put_result(
        call, out, view, alpha, source.scale, 0 if added is None else beta, added if beta else None
    )
    if 0 not in source.shape:
        call.run("add")
    return total


@repeatable
def embedding(table: Any, indices: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The rows of `table` at `indices`. An index outside the table gives zeros."""
    call = Call(stream)
    rows = _matrix(call.input("table", table, NUMBERS))
    positions = call.input("indices", indices, ("int32", "int64"))
    view = call.output("out", out, [rows.dtype], (*positions.shape, rows.shape[1]))
    call.put(rows)
    result = put_result(call, out, _as_rows(view), 1, rows.scale, 0, None)
    _finish(call, "embedding", positions, rows.shape[1])
    return result


@repeatable
def embedding_gradient(
    dy: Any,
    indices: Any,
    rows: int,
    *,
    alpha: float = 1,
    beta: float = 0,
    addend: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `embedding` for a table of so many rows. It repeats bit for bit."""
    call = Call(stream)
    incoming = call.input("dy", dy, NUMBERS)
    positions = call.input("indices", indices, ("int32", "int64"))
    if not incoming.shape or incoming.shape[:-1] != positions.shape:
        raise ArgumentError(
            "dy",
            f"has the shape {incoming.shape}, but the indices have {positions.shape}",
        )
    call.put(_as_rows(incoming))
    shape = (whole("rows", rows, 1, 2**30), incoming.shape[-1])
    table = array_result(
        call, out, gradient_types(incoming), shape, alpha, incoming.scale, beta, addend
    )
    _finish(call, "embedding_gradient", positions, shape[1])
    return table


def _matrix(view: View, transposed: bool = False) -> View:
    if len(view.shape) != 2:
        raise ArgumentError(view.name, f"has the shape {view.shape}, but must have two axes")
    return view.reordered((1, 0)) if transposed else view


def _with_channels(view: View) -> View:
    missing = max(0, 2 - len(view.shape))
    return view.restrided((1,) * missing + view.shape, (0,) * missing + view.strides)


def _as_rows(view: View) -> View:
    """All axes but the last as one."""
    axes = [
        (size, stride)
        for size, stride in zip(view.shape[:-1], view.strides, strict=False)
        if size > 1
    ]
    if view.reach() and any(
        outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)
    ):
        raise ArgumentError(
            view.name, f"has the strides {view.strides}, but its rows must lie at even distances"
        )
    return view.restrided(
        (math.prod(view.shape[:-1]), view.shape[-1]), (axes[-1][1] if axes else 0, view.strides[-1])
    )


def _finish(call: Call, name: str, positions: View, columns: int) -> None:
    call.put_dense(positions)
    call.words.append(TYPES[positions.dtype][1])
    if columns:
        call.run(name)
