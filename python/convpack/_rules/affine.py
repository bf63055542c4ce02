"""Nodes that scale and shift each channel by constants: a norm, or Mul, Div, Add or Sub."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack._graph import Array, attribute, constant, is_standard
from convpack._rules.match import Unsupported, require_constant


@dataclass(frozen=True)
class Affine:
    """`scale * x + bias`, in float64. Each is one number, or one for each channel."""

    scale: Array | float = 1.0
    bias: Array | float = 0.0

    def then(self, outer: "Affine") -> "Affine":
        return Affine(outer.scale * self.scale, outer.scale * self.bias + outer.bias)

    def is_identity(self) -> bool:
        return bool(np.all(self.scale == 1) and np.all(self.bias == 0))

    def fits_fp32(self) -> bool:
        largest = np.finfo(np.float32).max
        return bool(np.all(np.abs(self.scale) <= largest) and np.all(np.abs(self.bias) <= largest))

    def rows(self, channels: int) -> list[Array]:
        return [np.broadcast_to(row, channels) for row in (self.scale, self.bias)]


def norm_affine(node: ir.Node) -> Affine:
    extra_outputs = any(output.name for output in node.outputs[1:])
    if attribute(node, "training_mode", 0) or extra_outputs:
        raise Unsupported("it is in training mode")
    gamma, beta, mean, variance = (
        require_constant(node, index, "statistics").astype(np.float64) for index in range(1, 5)
    )
    if gamma.ndim != 1 or {beta.shape, mean.shape, variance.shape} != {gamma.shape}:
        raise Unsupported("its statistics are not one for each channel")
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        affine = Affine(scale, beta - mean * scale)
    if not affine.fits_fp32():
        raise Unsupported("its statistics give no finite scale")
    return affine


def affine_of(node: ir.Node, x: ir.Value, layout: str, channels: int) -> Affine | None:
    """What `node` does to `x`, if that is affine in each channel and keeps the shape."""
    if is_standard(node, "BatchNormalization") and node.inputs[0] is x and layout[1] == "C":
        try:
            affine = norm_affine(node)
        except Unsupported:
            return None
        return affine if np.size(affine.scale) == channels else None
    if is_standard(node, "Identity"):
        return Affine()
    if is_standard(node, "Neg"):
        return Affine(-1.0)
    if not is_standard(node, "Mul", "Div", "Add", "Sub"):
        return None
    x_is_first = node.inputs[0] is x
    other = _per_channel(constant(node.inputs[x_is_first]), layout, channels)
    if other is None:
        return None
    match node.op_type:
        case "Mul":
            return Affine(other)
        case "Add":
            return Affine(bias=other)
        case "Sub":
            return Affine(bias=-other) if x_is_first else Affine(-1.0, other)
    return Affine(1 / other) if x_is_first and other.all() else None


def _per_channel(array: Array | None, layout: str, channels: int) -> Array | None:
    if array is None or array.ndim > len(layout):
        return None
    shape = (1,) * (len(layout) - array.ndim) + array.shape
    if array.size != shape[layout.index("C")] or array.size not in (1, channels):
        return None
    values = array.astype(np.float64).reshape(-1)
    return values if np.isfinite(values).all() else None
