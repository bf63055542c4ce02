"""The operators of the `convpack` domain: their attributes, and what each computes."""

import onnx_ir as ir

from convpack._operators.base import DOMAIN, Operator
from convpack._operators.batch_norm import BatchNormAct, TrainingBatchNorm
from convpack._operators.chains import (
    ConvMaxPool,
    ExpandedDepthwise,
    InvertedResidual,
    SeparableConv,
    SqueezeExcite,
)
from convpack._operators.conv import ConvBiasAct, VolumeConv
from convpack._operators.conv_transpose import ConvTransposeBiasAct
from convpack._operators.integers import Quantized
from convpack._operators.magnify import Magnify
from convpack._operators.pointwise import ConcatConv, FullyConnected, GatedConv, NormConv
from convpack._operators.pools import GlobalPool, WindowPool
from convpack._operators.quantized import (
    IntegerConv,
    IntegerConvToFloat,
    IntegerConvTranspose,
    IntegerShiftConv,
    QuantizedConv,
)
from convpack._operators.requantizers import (
    Dequantize,
    IntegerElementwise,
    IntegerGlobalPool,
    IntegerPool,
    Quantize,
    QuantizedMaxPool,
)
from convpack._operators.shifts import Shift, ShiftConv

_KINDS = (
    *(ConvBiasAct, ConvTransposeBiasAct, ShiftConv, FullyConnected),
    *(Shift, BatchNormAct, WindowPool, GlobalPool, Magnify),
    *(ConcatConv, NormConv, GatedConv),
    *(VolumeConv, TrainingBatchNorm),
    *(QuantizedConv, IntegerConv, IntegerConvToFloat, IntegerConvTranspose, IntegerShiftConv),
    *(QuantizedMaxPool, IntegerPool, IntegerGlobalPool, IntegerElementwise, Quantize, Dequantize),
    *(SqueezeExcite, ExpandedDepthwise, SeparableConv, InvertedResidual, ConvMaxPool),
)

OPERATORS: dict[str, type[Operator]] = {kind.__name__: kind for kind in _KINDS}


def is_fused(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN


def is_quantized(node: ir.Node) -> bool:
    return is_fused(node) and issubclass(OPERATORS[node.op_type], Quantized)


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS[node.op_type].from_node(node)
