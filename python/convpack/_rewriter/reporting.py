"""Describes a rewrite in terms of the user's own nodes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from convpack import _graph
from convpack._report import FusedNode, FusedRegion, LeftNode
from convpack._rewriter.arithmetic import KnownShapes, count_products
from convpack._rewriter.format.nodes import is_region
from convpack._rewriter.format.steps import CORES, PRODUCTS, Step, in_order
from convpack._rewriter.join import Region
from convpack._rewriter.layers.layer import Layer

SKIPPED = "it matches --skip"

_WITHOUT_KERNEL = {
    "ConvInteger": "it is quantized dynamically",
    "MatMulInteger": "it is quantized dynamically",
    "QLinearConv": "its weights are not symmetric constants, or it has three dimensions",
    **dict.fromkeys(("If", "Loop", "Scan"), "control flow ends a region"),
    **dict.fromkeys(("NonZero", "NonMaxSuppression"), "the size of its result depends on the data"),
}
_PLAIN_NAMES = {"shift": "Shift", "batch_norm": "TrainingBatchNorm", "softmax": "Softmax"}
_PLAIN_NAMES |= {"pad": "Pad", "gather": "Gather", "roll": "Roll", "norm": "Norm"}
_PLAIN_NAMES |= {"product": "Product", "attention": "Attention"}


def fused_nodes(regions: Sequence[Region]) -> list[FusedNode]:
    return [
        FusedNode(layer.name, operator, tuple(node.op_type for node in layer.nodes))
        for region in regions
        for layer in region.layers
        if (operator := _operator(layer))
    ]


def fused_region(name: str, region: Region) -> FusedRegion:
    names = (node.name or "" for layer in region.layers for node in layer.nodes)
    return FusedRegion(name, tuple(dict.fromkeys(names)))


def _operator(layer: Layer) -> str | None:
    """None if it computes nothing."""
    cores = [step for step in in_order(layer.outputs.values()) if step.kind in CORES]
    if not cores or (layer.anchor.op_type == "Concat" and all(core.copied() for core in cores)):
        return None
    step = cores[-1]
    x, bits = layer.scope.grids.get(_graph.first_input(layer.anchor)), step.type.dtype.bitwidth
    in_integers = x is not None and step.type.is_grid
    if step.kind in PRODUCTS:
        return _product(step, any(core.kind == "shift" for core in cores))
    if step.kind == "pool":
        is_plain = step["reduction"] == "max" and x == step.type and bits == 8
        return (
            "WindowPool" if not in_integers else "QuantizedMaxPool" if is_plain else "IntegerPool"
        )
    if step.kind == "reduce":
        rank = len(step["x"].dims)
        is_pool = step["axes"] == tuple(range(2, rank)) and step["reduction"] in ("mean", "max")
        return "Reduce" if not is_pool else "IntegerGlobalPool" if in_integers else "GlobalPool"
    if step.kind == "resize":
        pairs = zip(step.dims, step["x"].dims, strict=False)
        factors = step.get("scales") or [a / b if a and b else 0.5 for a, b in pairs][2:]
        is_whole = step["mode"] != "cubic" and all(factor.is_integer() for factor in factors)
        return "Magnify" if is_whole else "Resize"
    if step.kind != "map":
        return _PLAIN_NAMES[step.kind]
    if layer.anchor.op_type == "QuantizeLinear":
        return "Quantize"
    if layer.anchor.op_type == "BatchNormalization":
        return "BatchNormAct"
    return "IntegerElementwise" if in_integers else "Elementwise"


def _product(step: Step, is_shifted: bool) -> str:
    if step["w"].type.dtype.is_floating_point():
        if is_shifted:
            return "ShiftConv"
        conv = "VolumeConv" if len(step["w"].dims) == 5 else "ConvBiasAct"
        return {"matmul": "FullyConnected", "conv": conv}.get(step.kind, "ConvTransposeBiasAct")
    if step.kind != "conv":
        return "FullyConnected" if step.kind == "matmul" else "IntegerConvTranspose"
    if is_shifted:
        return "IntegerShiftConv"
    if not step.type.is_grid:
        return "IntegerConvToFloat"
    widths = {each.type.dtype.bitwidth for each in (step, step["w"], step["x"])}
    return "QuantizedConv" if widths == {8} else "IntegerConv"


def left_nodes(model: ir.Model, reasons: Mapping[ir.Node, str]) -> list[LeftNode]:
    return [
        LeftNode(node.name or "", node.op_type, _reason(node, reasons))
        for node in model.graph.all_nodes()
        if not is_region(node) and not _graph.is_standard(node, "Constant")
    ]


def _reason(node: ir.Node, reasons: Mapping[ir.Node, str]) -> str:
    if reasons.get(node) == SKIPPED:
        return SKIPPED
    if node.domain != "":
        return "it is not a standard operator"
    is_known = node.op_type in _WITHOUT_KERNEL
    indices = (ir.DataType.INT64, ir.DataType.INT32)
    if not is_known and all(value.dtype in indices for value in node.outputs):
        return "it computes sizes or indices"
    return reasons.get(node) or _WITHOUT_KERNEL.get(node.op_type, "there is no kernel for it")


def share_of_arithmetic(
    model: ir.Model, regions: Sequence[Region], shapes: KnownShapes
) -> float | None:
    """None if the model has no products, or had regions before."""
    taken = {node for region in regions for layer in region.layers for node in layer.nodes}
    total = count_products(model.graph.all_nodes(), shapes)
    is_measurable = total and not any(map(is_region, model.graph.all_nodes()))
    return count_products(taken, shapes) / total if is_measurable else None


def added_nodes(before: ir.Model, after: ir.Model) -> dict[str, int]:
    old, new = (Counter(node.op_type for node in m.graph.all_nodes()) for m in (before, after))
    return {op_type: (new - old)[op_type] for op_type in ("Cast", "Transpose")}


def kept_types(refused: Mapping[str, str]) -> list[str]:
    """One warning for each reason."""
    counts, first = (
        Counter(refused.values()),
        {why: name for name, why in reversed(list(refused.items()))},
    )
    return [
        f"node {first[why]!r} keeps its type, because {why}"
        + (f", and so do {count - 1} more" if count > 1 else "")
        for why, count in counts.items()
    ]
