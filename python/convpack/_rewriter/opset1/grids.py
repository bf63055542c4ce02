"""Gives each integer tensor one scale and zero point again, for its Q and all of its DQs.

A released convolution stores only ratios of scales: that of its input is in its table, and that of
its output is often 1. Any scales with those ratios compute the same. But a region keeps a tensor in
integers only if its writer and its readers agree, so the scales that other nodes state are spread
along the ratios.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from convpack._rewriter.opset1.node import Released

# Of ratios that were stored in fp32.
_ROUNDING = 1e-6


def can_rescale(old: Released) -> bool:
    """Whether a convolution's whole epilogue may be multiplied by any positive number."""
    gives_integers = "bias" in old.inputs and old.node.op_type != "IntegerConvToFloat"
    return gives_integers and old["activation"] in ("identity", "relu", "leaky_relu")


class Grids:
    def __init__(self, nodes: Iterable[ir.Node], released: dict[ir.Node, Released]) -> None:
        scales: dict[ir.Value, float] = {}
        zeros: dict[ir.Value, float] = {}
        same: list[tuple[ir.Value, ir.Value, float]] = []
        ratios: list[tuple[ir.Value, ir.Value, float]] = []
        fallbacks: dict[ir.Value, float] = {}
        for node in nodes:
            if (old := released.get(node)) is None:
                _read_standard(node, scales, zeros, same)
                continue
            if node.op_type == "QuantizedMaxPool":
                same.append((old.inputs["x"], old.output, 1))
            for name, value in (*old.inputs.items(), ("y", old.output)):
                if (zero := old.get(f"{name}_zero_point", None)) is not None:
                    zeros[value] = zero
                if old.get(f"{name}_scale", None) is not None:
                    (fallbacks if can_rescale(old) else scales)[value] = old.scale(f"{name}_scale")
            if can_rescale(old) and "residual" in old.inputs:
                ratio = old["residual_scale"] / old["y_scale"]
                ratios.append((old.output, old.inputs["residual"], ratio))
        self._scales = _spread([*scales.items(), *fallbacks.items()], same + ratios, len(scales))
        self._zeros = _spread(list(zeros.items()), same, len(zeros))

    def follow(self, old: ir.Value, new: ir.Value) -> None:
        for known in (self._scales, self._zeros):
            if old in known:
                known[new] = known[old]

    def zero(self, value: ir.Value) -> int:
        return int(self._zeros.get(value, 0))

    def scale(self, value: ir.Value) -> float:
        return self._scales.get(value, 1.0)

    def scale_near(self, value: ir.Value, needed: float) -> float:
        own = self.scale(value)
        return own if math.isclose(own, needed, rel_tol=_ROUNDING) else needed


def _read_standard(
    node: ir.Node,
    scales: dict[ir.Value, float],
    zeros: dict[ir.Value, float],
    same: list[tuple[ir.Value, ir.Value, float]],
) -> None:
    if node.domain != "" or not node.inputs or (x := node.inputs[0]) is None:
        return
    if node.op_type in ("Transpose", "Identity"):
        same.append((x, node.outputs[0], 1))
    elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        integers = node.outputs[0] if node.op_type == "QuantizeLinear" else x
        for known, operand in zip((scales, zeros), node.inputs[1:], strict=False):
            tensor = None if operand is None else ir.convenience.get_const_tensor(operand)
            if tensor is not None and tensor.size == 1:
                number = float(tensor.numpy().item())
                if known is zeros or 0 < number < math.inf:
                    known[integers] = number


def _spread(
    seeds: list[tuple[ir.Value, float]], links: list[tuple[ir.Value, ir.Value, float]], fixed: int
) -> dict[ir.Value, float]:
    """A link gives its second value's number over its first's. Only the first seeds are binding."""
    neighbours = defaultdict(list)
    for first, second, ratio in links:
        neighbours[first].append((second, ratio))
        neighbours[second].append((first, 1 / ratio))
    known = dict(seeds[:fixed])
    for seed, number in seeds:
        known.setdefault(seed, number)
        pending = [seed]
        for value in pending:
            for other, ratio in neighbours[value]:
                if other not in known:
                    known[other] = known[value] * ratio
                    pending.append(other)
    return known
