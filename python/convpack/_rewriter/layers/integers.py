"""The weights of a convolution or a product on integers."""

import numpy as np
import onnx_ir as ir

from convpack._graph import PACKED_TYPES, Array
from convpack._rewriter.format.steps import Step, Type
from convpack._rewriter.layers.grids import Dequantized
from convpack._rewriter.layers.layer import Scope, Unsupported, require_rank

# Of one filter, so that a sum of bytes fits 32 bits.
_MOST_WEIGHTS = 2**16


def integer_weights(
    scope: Scope, source: ir.Value, weights: Dequantized, axis: int, filters: int, x: Type
) -> tuple[dict[str, Step], Array]:
    """The settings `w` and `w_zero`, and a scale for each filter. Filters lie along `axis`."""
    integers, dtype = weights.integers, ir.DataType.from_numpy(weights.integers.dtype)
    require_rank(integers.ndim, 2, 3, 4)
    if weights.scale.size != weights.scale.shape[axis]:
        raise Unsupported("its scales are not one for each filter")
    if not np.all((weights.scale > 2.0**-60) & (weights.scale < 2.0**40)):
        raise Unsupported("its weights' scales are out of range")
    bits = max(8, x.dtype.bitwidth)
    if bits < 16 and integers.size > _MOST_WEIGHTS * filters:
        raise Unsupported("its sums could overflow 32 bits")
    centred = integers.astype(np.int32) - weights.zero.astype(np.int32)
    if centred.min() < -(2 ** (bits - 1)) or centred.max() >= 2 ** (bits - 1):
        if dtype.bitwidth > bits:
            raise Unsupported(f"its weights have more than {bits} bits, but its input does not")
        raise Unsupported("its weights are not quantized symmetrically")

    # A transposed layer's groups share the scales.
    scale = np.resize(weights.scale.astype(np.float64), filters)
    if dtype not in PACKED_TYPES:
        narrow = centred.min() >= -128 and centred.max() < 128 and dtype.bitwidth == 8
        stored = centred.astype(np.int8 if narrow or bits == 8 else np.int16)
        return {"w": scope.constant(stored, source)}, scale
    zeros = {"w_zero": scope.floats(np.resize(weights.zero, filters))} if weights.zero.any() else {}
    return {"w": scope.constant(integers, source)} | zeros, scale
