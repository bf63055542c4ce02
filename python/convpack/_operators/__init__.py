"""The operators of the `convpack` domain: their attributes, and what each computes."""

import onnx_ir as ir

from convpack._operators.base import DOMAIN, Operator
from convpack._operators.batch_norm import BatchNormAct
from convpack._operators.chains import (
    ConvMaxPool,
    ExpandedDepthwise,
    InvertedResidual,
    SeparableConv,
    SqueezeExcite,
)
from convpack._operators.conv import ConvBiasAct
from convpack._operators.conv_transpose import ConvTransposeBiasAct
from convpack._operators.magnify import Magnify
from convpack._operators.pointwise import ConcatConv, FullyConnected, GatedConv, NormConv
from convpack._operators.pools import GlobalPool, WindowPool
from convpack._operators.quantized import QuantizedConv, QuantizedMaxPool
from convpack._operators.shifts import Shift, ShiftConv

_KINDS = (
    *(ConvBiasAct, ConvTransposeBiasAct, ShiftConv, FullyConnected),
    *(Shift, BatchNormAct, WindowPool, GlobalPool, Magnify),
    *(ConcatConv, NormConv, GatedConv),
    *(QuantizedConv, QuantizedMaxPool),
    *(SqueezeExcite, ExpandedDepthwise, SeparableConv, InvertedResidual, ConvMaxPool),
)

OPERATORS: dict[str, type[Operator]] = {kind.__name__: kind for kind in _KINDS}


def is_fused(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS[node.op_type].from_node(node)
