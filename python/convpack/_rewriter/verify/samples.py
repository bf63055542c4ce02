"""Random input for one layer."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.format.steps import PRODUCTS, RANGES, VIEWS, Step, Type, in_order
from convpack._rewriter.layers.layer import Layer

Dims = Sequence[int | None]

# For open axes, from the last. They are even, and no two are alike.
_GUESSES = (10, 8, 6, 4, 2, 2, 2, 2)


def sample_shapes(
    layer: Layer, inputs: Sequence[ir.Value], known: Mapping[str, Dims]
) -> tuple[dict[ir.Value, list[int]], list[ir.Value]]:
    """The shapes to feed, and the inputs that may take that of the result instead."""
    steps = in_order(layer.outputs.values())
    last = steps[-1]
    constants = [x["shape"] for x in last.operands() if x.kind == "constant"]
    shapes = {
        value: _guessed(
            _merged(known.get(value.name or "") or (), _graph.static_dims(value)),
            constants if last.kind == "map" else [],
        )
        for value in inputs
    }
    shapes |= {
        value: list(shape) for value, shape in layer.sample_shapes.items() if value in shapes
    }
    is_shifted = any(step.kind == "shift" for step in steps)
    has_views = not is_shifted and any(step.kind in VIEWS for step in steps)
    if last.kind == "map" or "x" not in last.settings or has_views:
        return shapes, []
    x = next(layer.inputs[step] for step in steps if step.kind == "input") if layer.inputs else None
    addends = [layer.inputs[step] for step in last.operands() if step.kind == "input"]
    if x is None or any(sum(size > 1 for size in shape) > 1 for shape in constants):
        return shapes, []
    axis = len(shapes[x]) - 1 if last.kind == "matmul" else 1
    spans_pixels = any(
        math.prod(shape) > 1 and shape[::-1][len(shapes[x]) - 1 - axis :][:1] != (math.prod(shape),)
        for shape in constants
    )
    if last.kind in PRODUCTS and not layer.sample_shapes and not spans_pixels and x not in addends:
        shapes[x] = _small_input(last, shapes[x], is_shifted)
    elif last.kind in PRODUCTS and not layer.sample_shapes and last.kind == "conv":
        shapes[x][1] = last["w"]["shape"][1] * last["group"]
    return shapes, [value for value in addends if value is not x]


def _merged(of_run: Dims, fixed: Dims) -> Dims:
    """A layer relies on the fixed sizes, even on those that the shapes of a run lack."""
    if len(of_run) != len(fixed):
        return of_run or fixed
    return [size if own is None else own for own, size in zip(of_run, fixed, strict=True)]


def _guessed(dims: Dims, constants: Sequence[tuple[int, ...]]) -> list[int]:
    def guess(from_end: int) -> int:
        sizes = (shape[-1 - from_end] for shape in constants if from_end < len(shape))
        return next((size for size in sizes if size > 1), _GUESSES[min(from_end, 7)])

    return [guess(len(dims) - 1 - axis) if size is None else size for axis, size in enumerate(dims)]


def _small_input(step: Step, shape: list[int], is_shifted: bool) -> list[int]:
    """With room for a few windows, and with no two axes alike."""
    weights = step["w"]["shape"]
    if step.kind == "matmul":
        depth = weights[1 if step.get("transposed") else 0]
        return shape if is_shifted else [*(min(size, 5) for size in shape[:-1]), depth]
    channels = weights[1] * step["group"] if step.kind == "conv" else weights[0]
    axes, sizes = len(weights) - 2, []
    for axis, least in enumerate((4, 7, 10)[-axes:]):
        span = (weights[2 + axis] - 1) * step["dilations"][axis] + 1
        pads, stride = sum(step["pads"][axis::axes]), step["strides"][axis]
        if step.kind == "conv":
            sizes.append(max(least, span - pads + min(stride, 32) + least // 2))
        else:
            sizes.append(max(least // 2, (pads - span) // stride + 3))
    return [2, channels, *sizes]


@functools.cache
def _pool() -> Array:
    """Of a prime length, so that repeating it lines up with no axis."""
    return np.random.default_rng(0).standard_normal(2**18 - 5, np.float32)


def random_input(
    value: ir.Value, shape: Sequence[int], grid: Type | None, spread: float, seed: int
) -> Array:
    """In fp32. For integers, and floats on a grid, `spread` is a part of their range."""
    normal = np.resize(np.roll(_pool(), seed * 7919), shape)
    if value.dtype == ir.DataType.BOOL:
        return (normal > 0).astype(np.float32)
    dtype = grid.dtype if grid else value.dtype
    if dtype not in RANGES:
        return normal if dtype is None or dtype.is_floating_point() else np.zeros_like(normal)
    lowest, highest = RANGES[dtype]
    zero = grid.zero if grid else (lowest + highest) // 2
    integers = np.clip(
        np.rint(normal * max(spread * (highest - lowest), 1) + zero), lowest, highest
    )
    if grid is None or value.dtype == dtype:
        return np.asarray(integers, np.float32)
    return np.asarray((integers - zero).astype(np.float32) * np.float32(grid.scale or 1))
