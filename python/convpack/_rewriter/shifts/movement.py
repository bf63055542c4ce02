"""The operators that only move elements, in NumPy, on tensors of indices.

An index is 1 or more. 0 is a zero, and FOREIGN is any other value that is no element of the
input. Where ONNX refuses its operands, these raise ValueError or IndexError.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute

FOREIGN = -1

Operands = list[Array | None]


def data_ports(node: ir.Node) -> list[int] | None:
    """The inputs whose elements the node moves; None if it does anything else."""
    if node.domain != "" or node.op_type not in MOVES:
        return None
    inputs = _graph.present_inputs(node)
    match node.op_type:
        case "Concat":
            return list(range(len(inputs)))
        case "ScatterND":
            return [0, 2] if attribute(node, "reduction", "none") == "none" else None
        case "Cast":
            return [0] if inputs[0].dtype == attribute(node, "to") else None
        # `x - x` and `x * 0` are common ways to write zeros in the shape of x.
        case "Sub":
            producers = [value.producer() for value in inputs]
            are_slices = all(p is not None and _graph.is_standard(p, "Slice") for p in producers)
            return [0, 1] if are_slices or inputs[0] is inputs[1] else None
        case "Mul":
            factors = (_graph.constant(value) for value in inputs)
            return [0, 1] if any(f is not None and not f.any() for f in factors) else None
    return [0]


def as_indices(constant: Array) -> Array:
    # A tensor of zeros is usually one element, broadcast, and can stay so.
    distinct = constant[tuple(slice(None if stride else 1) for stride in constant.strides)]
    return np.broadcast_to(np.where(distinct == 0, np.int32(0), np.int32(FOREIGN)), constant.shape)


def integers(node: ir.Node, operands: Operands, index: int, name: str) -> list[int] | None:
    """What is an input in newer opsets, and an attribute in older ones."""
    array = operands[index] if index < len(operands) else None
    values = attribute(node, name) if array is None else array.reshape(-1).tolist()
    return None if values is None else list(values)


def slice_bounds(node: ir.Node, operands: Operands) -> list[tuple[int, int, int, int]]:
    """The axis, start, end and step of each cut."""
    starts = integers(node, operands, 1, "starts") or []
    ends = integers(node, operands, 2, "ends") or []
    axes = integers(node, operands, 3, "axes") or range(len(starts))
    steps = integers(node, operands, 4, "steps") or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(node: ir.Node, x: Array, operands: Operands) -> Array:
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in slice_bounds(node, operands):
        # Going backwards from before the first element, ONNX starts at it, and Python is done.
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(cuts)]


def _pad(node: ir.Node, x: Array, operands: Operands) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    axes = integers(node, operands, 3, "axes") or list(range(x.ndim))
    widths[axes] = np.reshape(integers(node, operands, 1, "pads") or [], (2, -1)).T
    fill = operands[2] if len(operands) > 2 else None
    is_zero = not attribute(node, "value", 0) and (fill is None or not fill.any())
    crops = np.maximum(-widths, 0)
    if (crops.sum(1) > x.shape).any():
        raise NotImplementedError("runtimes disagree on a crop that is larger than its axis")
    x = x[tuple(slice(a, size - b) for (a, b), size in zip(crops, x.shape, strict=True))]
    mode = attribute(node, "mode", "constant")
    options = {"constant_values": 0 if is_zero else FOREIGN} if mode == "constant" else {}
    return np.asarray(np.pad(x, np.maximum(widths, 0), mode, **options))


def _split(node: ir.Node, x: Array, operands: Operands) -> list[Array]:
    axis, parts = attribute(node, "axis", 0), len(node.outputs)
    sizes = integers(node, operands, 1, "split")
    if sizes is not None and sum(sizes) != x.shape[axis]:
        raise ValueError("the parts do not add up")
    return np.split(x, np.cumsum(sizes or [-(-x.shape[axis] // parts)] * parts)[:-1], axis)


def _reshape(node: ir.Node, x: Array, operands: Operands) -> Array:
    shape = integers(node, operands, 1, "shape") or []
    if not attribute(node, "allowzero", 0):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


def _flatten(node: ir.Node, x: Array, operands: Operands) -> Array:
    axis = attribute(node, "axis", 1)
    return x.reshape(int(np.prod(x.shape[:axis])), int(np.prod(x.shape[axis:])))


def _squeeze(node: ir.Node, x: Array, operands: Operands) -> Array:
    axes = integers(node, operands, 1, "axes")
    return x.squeeze(tuple(axes) if axes else None)


def _expand(node: ir.Node, x: Array, operands: Operands) -> Array:
    shape = tuple(integers(node, operands, 1, "shape") or ())
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


def _scatter(node: ir.Node, x: Array, operands: Operands) -> Array:
    indices, updates = _arrays(operands[1:])
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _subtract(node: ir.Node, x: Array, operands: Operands) -> Array:
    (y,) = _arrays(operands[1:])
    return np.where((x == y) & (x != FOREIGN), 0, np.where(y == 0, x, FOREIGN))


def _multiply(node: ir.Node, x: Array, operands: Operands) -> Array:
    return np.broadcast_to(np.int32(0), np.broadcast_shapes(*(a.shape for a in _arrays(operands))))


def _arrays(operands: Operands) -> list[Array]:
    return [array for array in operands if array is not None]


MOVES: dict[str, Callable[[ir.Node, Array, Operands], Array | list[Array]]] = {
    "Identity": lambda node, x, _: x,
    "Cast": lambda node, x, _: x,
    "Slice": _slice,
    "Pad": _pad,
    "Split": _split,
    "Concat": lambda node, _, xs: np.concatenate(_arrays(xs), attribute(node, "axis")),
    "Gather": lambda node, x, xs: np.take(x, _arrays(xs)[1], attribute(node, "axis", 0)),
    "ScatterND": _scatter,
    "Transpose": lambda node, x, _: x.transpose(attribute(node, "perm")),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node, x, xs: np.expand_dims(x, integers(node, xs, 1, "axes") or ()),
    "Expand": _expand,
    "Sub": _subtract,
    "Mul": _multiply,
}
