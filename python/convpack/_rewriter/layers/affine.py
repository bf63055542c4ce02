"""Nodes that scale and shift each channel by constants: a norm, or Mul, Div, Add or Sub."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, is_standard
from convpack._rewriter.layers.grids import known_floats
from convpack._rewriter.layers.layer import Unsupported, require_constant, require_rank


def fits_fp32(numbers: Array | float) -> bool:
    """Nor may the largest of them vanish."""
    largest, limits = np.abs(numbers).max(), np.finfo(np.float32)
    return bool(largest == 0 or float(limits.tiny) <= largest <= float(limits.max))


@dataclass(frozen=True)
class Affine:
    """`scale * x + bias`, in float64. Each is a number, or an array that broadcasts with x."""

    scale: Array | float = 1.0
    bias: Array | float = 0.0

    def then(self, outer: "Affine") -> "Affine":
        return Affine(outer.scale * self.scale, outer.scale * self.bias + outer.bias)

    def fits_fp32(self) -> bool:
        return fits_fp32(self.scale) and fits_fp32(self.bias)

    def axes(self, rank: int) -> set[int]:
        """Of x, along which it varies."""
        shapes = (np.shape(self.scale), np.shape(self.bias))
        return {rank - len(s) + axis for s in shapes for axis, size in enumerate(s) if size != 1}


def along_channels(numbers: Array, rank: int) -> Array:
    return numbers.reshape(-1, *[1] * (rank - 2))


def norm_affine(node: ir.Node) -> Affine:
    extra_outputs = any(output.name for output in node.outputs[1:])
    if attribute(node, "training_mode", 0) or extra_outputs:
        raise Unsupported("it is in training mode")
    gamma, beta, mean, variance = (
        require_constant(node, index, "statistics").astype(np.float64) for index in range(1, 5)
    )
    x = _graph.first_input(node)
    rank = require_rank(_graph.rank(x), *range(2, 9))
    shapes = {beta.shape, mean.shape, variance.shape, (_graph.static_dims(x)[1] or gamma.size,)}
    if shapes != {gamma.shape}:
        raise Unsupported("its statistics are not one for each channel")
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        affine = Affine(along_channels(scale, rank), along_channels(beta - mean * scale, rank))
    if not affine.fits_fp32():
        raise Unsupported("its statistics give no finite scale")
    return affine


def affine_of(node: ir.Node, x: ir.Value) -> Affine | None:
    """What `node` does to `x`, if that is affine, varies along one axis, and keeps the shape."""
    if is_standard(node, "BatchNormalization") and node.inputs[0] is x:
        try:
            return norm_affine(node)
        except Unsupported:
            return None
    if is_standard(node, "Identity", "Neg"):
        return Affine(-1.0 if node.op_type == "Neg" else 1.0)
    if not is_standard(node, "Mul", "Div", "Add", "Sub"):
        return None
    x_is_first = node.inputs[0] is x
    other = _along_one_axis(node.inputs[x_is_first], x)
    if other is None:
        return None
    match node.op_type:
        case "Mul":
            return Affine(other)
        case "Add":
            return Affine(bias=other)
        case "Sub":
            return Affine(bias=-other) if x_is_first else Affine(-1.0, other)
    return Affine(1 / other) if x_is_first and np.all(other) else None


def _along_one_axis(value: ir.Value | None, x: ir.Value) -> Array | float | None:
    if value is None or value.shape is None or x.shape is None or len(value.shape) > len(x.shape):
        return None
    pairs = zip(_graph.static_dims(value)[::-1], _graph.static_dims(x)[::-1], strict=False)
    wide = [size == own for size, own in pairs if size != 1]
    array = known_floats(value) if wide in ([], [True]) else None
    if array is None or not np.isfinite(numbers := array.astype(np.float64)).all():
        return None
    return float(numbers.item()) if numbers.size == 1 else numbers
