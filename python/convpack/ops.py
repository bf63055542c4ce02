"""The kernels as plain functions, on any array with DLPack or `__cuda_array_interface__`.

Each works on the caller's stream and does not wait for it. docs/training.md is the reference.
"""

from convpack._ops.convolution import conv, conv_input_gradient, conv_weight_gradient
from convpack._ops.fixed import Fixed, next_scale
from convpack._ops.matrix import add, embedding, embedding_gradient, matmul
from convpack._ops.norm import batch_norm, batch_norm_gradient, channel_sums
from convpack._ops.pool import pool, pool_gradient
from convpack._ops.shift import (
    Shift,
    shift_conv,
    shift_conv_input_gradient,
    shift_conv_weight_gradient,
)

__all__ = [
    "Fixed",
    "Shift",
    "add",
    "batch_norm",
    "batch_norm_gradient",
    "channel_sums",
    "conv",
    "conv_input_gradient",
    "conv_weight_gradient",
    "embedding",
    "embedding_gradient",
    "matmul",
    "next_scale",
    "pool",
    "pool_gradient",
    "shift_conv",
    "shift_conv_input_gradient",
    "shift_conv_weight_gradient",
]
