"""Rules that find standard nodes which one convpack operator can replace. They change nothing."""

from collections.abc import Iterator

import onnx_ir as ir

from convpack._rules import batch_norm, classifier, conv, pools, quantized, resize, shift
from convpack._rules.match import Rule
from convpack._shifts.movement import MOVES


def shift_rules(model: ir.Model) -> dict[str, Rule]:
    return dict.fromkeys(MOVES, shift.ShiftFinder(model).match) | {"Conv": shift.match_one_hot}


def fusion_rounds() -> Iterator[dict[str, Rule]]:
    """Convolutions go first: they absorb most norms, and the rest is only worth it beside them."""
    yield {
        "Conv": lambda *arguments: (
            quantized.match_conv(*arguments)
            or shift.match_shift_conv(*arguments)
            or conv.match_conv(*arguments)
        ),
        "ConvTranspose": conv.match_conv_transpose,
        "MatMul": shift.match_shift_matmul,
    }
    yield {
        "BatchNormalization": batch_norm.match_batch_norm,
        "MaxPool": lambda *arguments: (
            quantized.match_max_pool(*arguments) or pools.match_window_pool(*arguments)
        ),
        "AveragePool": pools.match_window_pool,
        "GlobalMaxPool": pools.match_global_pool,
        "GlobalAveragePool": pools.match_global_pool,
        "ReduceMean": pools.match_reduction,
        "ReduceMax": pools.match_reduction,
        "Resize": resize.match_resize,
        "Upsample": resize.match_resize,
        "Gemm": classifier.match_gemm,
    }
