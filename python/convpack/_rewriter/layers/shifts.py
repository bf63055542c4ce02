"""Steps for the shifts that were found, alone or with the product after them.

shift -> [Q -> DQ] -> [Slice of the ends] -> [Transpose] -> 1x1 Conv or MatMul
"""

import dataclasses
from typing import Any

import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, first_input, is_standard
from convpack._rewriter.format.steps import Step, Type, copy_step
from convpack._rewriter.layers.grids import grid_of
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.shifts.deduce import permutation
from convpack._rewriter.shifts.finder import FoundShift

_TO_NHWC, _TO_NCHW = permutation("NCHW", "NHWC"), permutation("NHWC", "NCHW")


def translate_shift(layer: Layer, y: ir.Value) -> None:
    found = layer.scope.shifts[y]
    layer.nodes = []
    layer.outputs[y] = _shifted(layer, found, found.layout, layer.scope.grids.get(found.x))


def _shifted(layer: Layer, found: FoundShift, layout: str, grid: Type | None) -> Step:
    """In `layout`. Rounding to a grid commutes with a shift, and costs less before it."""
    layer.nodes[:0] = found.nodes
    layer.sample_shapes = found.shapes
    name, x = found.nodes[-1].name or "", layer.read(found.x)
    x = copy_step(x, grid, name) if grid else x
    if found.layout == "NHWC":
        x = Step("transpose", x.type, {"x": x, "perm": tuple(_TO_NCHW)}, name=name)
    settings = {"x": x} | dataclasses.asdict(found.shift)
    settings |= {"in": "f16"} if found.x.dtype == ir.DataType.FLOAT16 else {}
    y = Step("shift", x.type, settings, name=name)
    if layout == "NHWC":
        return Step("transpose", y.type, {"x": y, "perm": tuple(_TO_NHWC)}, name=name)
    return y


def absorb_shift(layer: Layer, kind: str, settings: dict[str, Any], weights: Array) -> Step | None:
    """What a pointwise product reads, if that is a shift which nothing else reads."""
    scope, x = layer.scope, first_input(layer.anchor)
    if not scope.shifts or _graph.rank(x) != 4 or not _is_pointwise(kind, settings, weights):
        return None
    layout = wanted = "NHWC" if kind == "matmul" else "NCHW"
    grid, crops = scope.grids.get(x), [1, 1]
    between: list[ir.Node] = []
    while x not in scope.shifts and (node := scope.own_producer(x)):
        if _graph.transposes(node, _TO_NHWC if layout == "NHWC" else _TO_NCHW):
            layout = "NCHW" if layout == "NHWC" else "NHWC"
        elif layout == wanted == "NCHW" and (cut := _cut_ends(node)):
            crops = [a + b for a, b in zip(crops, cut, strict=True)]
        elif not grid or grid != (
            grid_of(node, "QuantizeLinear") or grid_of(node, "DequantizeLinear")
        ):
            return None
        between.insert(0, node)
        x = first_input(node)
    found = scope.shifts.get(x)
    if found is None or found.layout != layout or not _graph.sole_consumer(x):
        return None
    if crops != [1, 1]:
        if (tuple(crops), found.shift.strides) != (settings["strides"], (1, 1)):
            return None
        shift = dataclasses.replace(found.shift, strides=tuple(crops), ceil_mode=0)
        found, settings["strides"] = dataclasses.replace(found, shift=shift), (1, 1)
    layer.nodes[:0] = between
    return _shifted(layer, found, wanted, grid)


def _is_pointwise(kind: str, settings: dict[str, Any], weights: Array) -> bool:
    if kind != "conv":
        return kind == "matmul"
    return weights.shape[2:] == (1, 1) and settings["group"] == 1 and not any(settings["pads"])


def _cut_ends(node: ir.Node) -> list[int] | None:
    """The last rows and columns that a Slice drops, if that is all it does.

    Dropping one less than the stride makes the output's size round down.
    """
    if not is_standard(node, "Slice"):
        return None
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (
        _graph.operand(node, 1 + i, name, 1 if name == "steps" else None)
        for i, name in enumerate(names)
    )
    if starts is None or ends is None or axes is None or steps is None:
        return None
    if starts.any() or (ends >= 0).any() or (axes % 4 < 2).any() or (steps != 1).any():
        return None
    return [-int(ends[axes % 4 == axis].sum()) for axis in (2, 3)]
