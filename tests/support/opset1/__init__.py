"""The frozen writer of the released operators. Their functions are the kernels' oracle."""

import onnx_ir as ir

from support.opset1.base import DOMAIN, Operator
from support.opset1.batch_norm import BatchNormAct, TrainingBatchNorm
from support.opset1.chains import (
    ConvMaxPool,
    ExpandedDepthwise,
    InvertedResidual,
    SeparableConv,
    SqueezeExcite,
)
from support.opset1.conv import ConvBiasAct, VolumeConv
from support.opset1.conv_transpose import ConvTransposeBiasAct
from support.opset1.magnify import Magnify
from support.opset1.pointwise import ConcatConv, FullyConnected, GatedConv, NormConv
from support.opset1.pools import GlobalPool, WindowPool
from support.opset1.quantized import (
    IntegerConv,
    IntegerConvToFloat,
    IntegerConvTranspose,
    IntegerShiftConv,
    QuantizedConv,
)
from support.opset1.requantizers import (
    Dequantize,
    IntegerElementwise,
    IntegerGlobalPool,
    IntegerPool,
    Quantize,
    QuantizedMaxPool,
)
from support.opset1.shifts import Shift, ShiftConv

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


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS[node.op_type].from_node(node)
