"""The kernels as plain functions, on any array with DLPack or `__cuda_array_interface__`.

Each works on the caller's stream and does not wait for it. docs/training.md is the reference.
"""

from convpack._arrays.convolution import conv, conv_input_gradient, conv_weight_gradient
from convpack._arrays.fixed import Fixed, next_scale
from convpack._arrays.matrix import add, embedding, embedding_gradient, matmul
from convpack._arrays.norm import batch_norm, batch_norm_gradient, channel_sums
from convpack._arrays.pool import pool, pool_gradient
from convpack._arrays.shift import (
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
