"""The layers after a network's last pool. cuBLAS needs more launches for them.

Gemm -> epilogue   =>   FullyConnected
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators import is_fused
from convpack._operators.conv import FILTER_ALIGNMENT
from convpack._operators.pointwise import FullyConnected
from convpack._rules.affine import Affine
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import LARGEST_ATTRIBUTE, Allowed, Match, image_input

# A larger product is bound by its weights, which cuBLAS streams as fast.
_MOST_WEIGHTS = 2**22

_PASSING = ("Flatten", "Reshape", "Squeeze", "QuantizeLinear", "DequantizeLinear")


def _floats(value: ir.Value | None, dequantizers: list[ir.Node]) -> Array | None:
    """A constant, quantized or not. ONNX Runtime would dequantize an int32 bias on the CPU."""
    node = None if value is None else value.producer()
    if node is None or not _graph.is_standard(node, "DequantizeLinear"):
        return np.zeros(()) if value is None else _graph.constant(value)
    integers, scale = map(_graph.constant, node.inputs[:2])
    zero = _graph.operand(node, 2, "", 0)
    if integers is None or scale is None or zero is None or scale.dtype != np.float32:
        return None
    if (
        scale.ndim > 1
        or not ir.DataType.from_numpy(integers.dtype).is_integer()
        or _graph.attribute(node, "block_size")
    ):
        return None
    shape = [1] * integers.ndim
    if scale.size > 1:
        shape[_graph.attribute(node, "axis", 1)] = -1
    dequantizers.append(node)
    centred = integers.astype(np.int64) - zero.astype(np.int64).reshape(
        shape if zero.size > 1 else ()
    )
    return np.asarray(centred.astype(np.float32) * scale.reshape(shape))


def match_gemm(node: ir.Node, allowed: Allowed) -> Match | None:
    x = image_input(node)
    source = x.producer()
    while source is not None and _graph.is_standard(source, *_PASSING):
        source = image_input(source).producer()
    if not is_fused(source) or _graph.attribute(node, "transA"):
        return None
    nodes: list[ir.Node] = []
    weights, bias = (_floats(_graph.input_at(node, index), nodes) for index in (1, 2))
    if weights is None or bias is None:
        return None
    if weights.ndim != 2 or ir.DataType.from_numpy(weights.dtype) not in _graph.FLOAT_TYPES:
        return None
    weights = weights if _graph.attribute(node, "transB") else weights.T
    filters, channels = weights.shape
    if bias.shape not in ((), (1,), (filters,), (1, filters)) or channels % FILTER_ALIGNMENT:
        return None
    if not 0 < weights.size <= _MOST_WEIGHTS or max(weights.shape) > LARGEST_ATTRIBUTE:
        return None
    bias = bias.astype(np.float64).reshape(-1) * _graph.attribute(node, "beta", 1.0)
    start = Affine(_graph.attribute(node, "alpha", 1.0), bias)
    epilogue = Epilogue(node, "NC", filters, start, allowed)
    operator = FullyConnected(channels=channels, filters=filters, **epilogue.fields())
    constants = [operator.pack(weights), epilogue.table()]
    return Match(operator, nodes + epilogue.nodes, x, constants, epilogue.residual)
