"""Rules that find standard nodes which one convpack operator can replace. They change nothing."""

from collections.abc import Iterator

import onnx_ir as ir

from convpack._rules import (
    batch_norm,
    classifier,
    conv,
    pools,
    quantized,
    requantizers,
    resize,
    shift,
)
from convpack._rules.match import Rule
from convpack._shifts.movement import MOVES

_ELEMENTWISE = (
    "Add",
    "Mul",
    "Relu",
    "Clip",
    "LeakyRelu",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Gelu",
)


def shift_rules(model: ir.Model) -> dict[str, Rule]:
    return dict.fromkeys(MOVES, shift.ShiftFinder(model).match) | {"Conv": shift.match_one_hot}


def _first_of(*rules: Rule) -> Rule:
    return lambda node, allowed: next(filter(None, (rule(node, allowed) for rule in rules)), None)


def fusion_rounds(for_tensorrt: bool) -> Iterator[dict[str, Rule]]:
    """Convolutions go first: they absorb most norms, and the rest is only worth it beside them."""
    yield {
        "Conv": _first_of(quantized.match_conv, shift.match_shift_conv, conv.match_conv),
        "ConvTranspose": _first_of(quantized.match_conv, conv.match_conv_transpose),
        "MatMul": shift.match_shift_matmul,
    }
    elementwise = () if for_tensorrt else _ELEMENTWISE
    yield {
        "BatchNormalization": batch_norm.match_batch_norm,
        **dict.fromkeys(
            ("MaxPool", "AveragePool"), _first_of(requantizers.match_pool, pools.match_window_pool)
        ),
        **dict.fromkeys(
            ("GlobalMaxPool", "GlobalAveragePool"),
            _first_of(requantizers.match_pool, pools.match_global_pool),
        ),
        **dict.fromkeys(("ReduceMean", "ReduceMax"), pools.match_reduction),
        **dict.fromkeys(("Resize", "Upsample"), resize.match_resize),
        **dict.fromkeys(elementwise, requantizers.match_elementwise),
        "Gemm": classifier.match_gemm,
    }
    if not for_tensorrt:  # It reads these to find which of its own layers are quantized.
        yield {
            "QuantizeLinear": requantizers.match_quantize,
            "DequantizeLinear": requantizers.match_dequantize,
        }
