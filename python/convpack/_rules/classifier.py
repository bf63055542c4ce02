"""The layers after a network's last pool. cuBLAS needs more launches for them.

Gemm -> epilogue   =>   FullyConnected
"""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused
from convpack._operators.conv import FILTER_ALIGNMENT
from convpack._operators.pointwise import FullyConnected
from convpack._rules.affine import Affine
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import LARGEST_ATTRIBUTE, Allowed, Match, image_input

# A larger product is bound by its weights, which cuBLAS streams as fast.
_MOST_WEIGHTS = 2**22


def match_gemm(node: ir.Node, allowed: Allowed) -> Match | None:
    x = image_input(node)
    source = x.producer()
    while source is not None and _graph.is_standard(source, "Flatten", "Reshape", "Squeeze"):
        source = image_input(source).producer()
    weights, bias = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "", 0.0)
    if not is_fused(source) or weights is None or bias is None or _graph.attribute(node, "transA"):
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
    return Match(operator, epilogue.nodes, x, constants, epilogue.residual)
