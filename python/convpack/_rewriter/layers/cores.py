"""The cores that have no weights."""

from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input
from convpack._rewriter.canonical.opset import old_nearest_mode
from convpack._rewriter.canonical.sizes import Expression, dim_of
from convpack._rewriter.format.steps import END, Instruction, Result, Step
from convpack._rewriter.layers.affine import Affine, along_channels
from convpack._rewriter.layers.layer import (
    Layer,
    Unsupported,
    require_axes,
    require_constant,
    require_float,
    require_integers,
    require_rank,
    require_sizes,
)
from convpack._rewriter.layers.programs import Program, translate_elementwise
from convpack._rewriter.layers.views import reshaped
from convpack._rewriter.layers.window import read_window

_COORDINATES = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"}
_COORDINATES |= {"align_corners", "asymmetric"}
_MOST_INDICES = 2**14
_UP_TO_FIVE = range(1, 6)


def _rank(node: ir.Node, *supported: int) -> int:
    require_float(first_input(node))
    return require_rank(_graph.rank(first_input(node)), *supported or range(1, 9))


def _core(layer: Layer, kind: str, start: Affine | None = None, **settings: Any) -> None:
    node = layer.anchor
    step = layer.step(kind, node.outputs[0], x=layer.read(node.inputs[0]), **settings)
    program = Program(layer, node.outputs[0], Result(0))
    program.pending = start or Affine()
    program.absorb_epilogue(axis=1)
    program.finish(step)


def _core_then_reshape(layer: Layer, kind: str, shape: list[Expression], **settings: Any) -> None:
    x, y = first_input(layer.anchor), layer.anchor.outputs[0]
    step = layer.step(kind, y, x=layer.read(x), **settings)
    step.dims = ()
    if x.dtype == ir.DataType.FLOAT16:
        step.settings["in"] = "f16"
    before = [dim_of(x, 0)] if 0 not in settings.get("axes", [settings.get("axis")]) else []
    layer.outputs[y] = reshaped(layer, step, y, shape, before)


def translate_pool(layer: Layer, node: ir.Node) -> None:
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        raise Unsupported("the model reads its indices")
    kernel = tuple(attribute(node, "kernel_shape", ()))
    require_rank(len(kernel) + 2, _rank(node, 3, 4, 5))
    window, ceil_mode = read_window(node, kernel), attribute(node, "ceil_mode", 0)
    if any(pad >= size for pad, size in zip(window["pads"], kernel * 2, strict=True)):
        raise Unsupported("its padding is as wide as its window")
    if ceil_mode and attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unsupported("runtimes disagree on ceil_mode together with auto_pad")
    for axis, size in enumerate(_graph.static_dims(first_input(node))[2:]):
        span = (kernel[axis] - 1) * window["dilations"][axis] + 1
        if size and not window["same"] and size + sum(window["pads"][axis :: len(kernel)]) < span:
            raise Unsupported("runtimes disagree on an input that is smaller than its window")
    # Before opset 19, ONNX Runtime divides by the whole window even if the input is smaller.
    counting = 2 if layer.scope.opset < 19 and not ceil_mode else 1
    _core(
        layer,
        "pool",
        reduction="max" if node.op_type == "MaxPool" else "average",
        kernel=kernel,
        **window,
        ceil_mode=int(bool(ceil_mode)),
        count_padding=counting if attribute(node, "count_include_pad") else 0,
    )


def translate_reduction(layer: Layer, node: ir.Node) -> None:
    if node.op_type.startswith("Global"):
        axes = list(range(2, _rank(node, *range(3, 9))))
        reduction = "max" if node.op_type == "GlobalMaxPool" else "mean"
    else:
        rank, given = _rank(node), require_integers(node, 1, "axes", [])
        if not given and attribute(node, "noop_with_empty_axes"):
            raise Unsupported("it reduces nothing")
        axes = sorted(require_axes(given or range(rank), rank))
        reduction = node.op_type.removeprefix("Reduce").lower()
    if reduction in ("l2", "sumsquare"):
        _sum_of_squares(layer, node, tuple(axes))
        return
    if attribute(node, "keepdims", 1):
        _core(layer, "reduce", reduction=reduction, axes=tuple(axes))
        return
    x = first_input(node)
    shape = [dim_of(x, axis) for axis in range(_rank(node)) if axis not in axes]
    _core_then_reshape(layer, "reduce", shape, reduction=reduction, axes=tuple(axes))


def _sum_of_squares(layer: Layer, node: ir.Node, axes: tuple[int, ...]) -> None:
    x, y = first_input(node), node.outputs[0]
    step = layer.step("reduce", y, x=layer.read(x), reduction="sum_squares", axes=axes)
    step.program = [Instruction("sqrt", (Result(0),))] * (node.op_type == "ReduceL2")
    layer.outputs[y] = step
    if not attribute(node, "keepdims", 1):
        shape = [dim_of(x, axis) for axis in range(_rank(node)) if axis not in axes]
        step.dims, layer.outputs[y] = (), reshaped(layer, step, y, shape)


def translate_batch_norm(layer: Layer, node: ir.Node) -> None:
    if not attribute(node, "training_mode", 0):
        translate_elementwise(layer, node)
        return
    rank = _rank(node, 2, 3, 4)
    gamma, beta = (require_constant(node, i, "scale and bias").astype(np.float64) for i in (1, 2))
    if gamma.ndim != 1 or gamma.shape != beta.shape:
        raise Unsupported("its scale and bias are not one for each channel")
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise Unsupported("the model reads its running statistics")
    start = Affine(along_channels(gamma, rank), along_channels(beta, rank))
    _core(layer, "batch_norm", start, epsilon=float(attribute(node, "epsilon", 1e-5)))
    for step in layer.outputs.values():
        step.settings.pop("in", None)  # The standard node has its variance in fp32 too.


def translate_resize(layer: Layer, node: ir.Node) -> None:
    x, rank, is_old = first_input(node), _rank(node, *_UP_TO_FIVE), layer.scope.opset < 11
    mode = attribute(node, "mode", "nearest")
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    nearest = attribute(node, "nearest_mode", "round_prefer_floor")
    if is_old:
        coordinates, nearest = "asymmetric", old_nearest_mode(node)
    is_plain = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    is_plain &= not attribute(node, "antialias") and not attribute(node, "exclude_outside")
    is_plain &= mode in ("linear", "cubic") or (mode == "nearest" and nearest is not None)
    if not is_plain or coordinates not in _COORDINATES:
        raise Unsupported("there is no kernel for its way of sampling")
    axes = require_axes(attribute(node, "axes") or range(rank), rank)
    given: list[Any] = require_sizes(layer.scope, node, 3, "sizes")
    amounts: list[Any]
    if given:
        name, amounts = "sizes", [dim_of(x, axis) for axis in range(rank)]
    else:
        given = require_constant(node, 1 if is_old else 2, "scales").astype(float).tolist()
        name, amounts = "scales", [1.0] * rank
    if len(given) != len(axes) or not all(0 < n < END for n in given if isinstance(n, int | float)):
        raise Unsupported(f"its {name} are out of range")
    for axis, amount in zip(axes, given, strict=True):
        amounts[axis] = amount
    settings: dict[str, Any] = {name: layer.sizes(amounts) if name == "sizes" else tuple(amounts)}
    _core(
        layer,
        "resize",
        mode=mode,
        coordinates=coordinates,
        nearest=nearest if mode == "nearest" else None,
        cubic=attribute(node, "cubic_coeff_a", -0.75) if mode == "cubic" else None,
        **settings,
    )


def translate_pad(layer: Layer, node: ir.Node) -> None:
    rank, mode = _rank(node, *_UP_TO_FIVE), attribute(node, "mode", "constant")
    given = require_sizes(layer.scope, node, 1, "pads")
    axes = require_axes(require_integers(node, 3, "axes", range(rank)), rank)
    fill = _graph.operand(node, 2, "value", 0.0) if mode == "constant" else np.zeros(())
    if fill is None:
        raise Unsupported("the model computes its value at run time")
    if len(given) != 2 * len(axes) or fill.size != 1 or np.isnan(fill.item()):
        raise Unsupported("its pads or its value are out of range")
    pads: list[Expression] = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        pads[axis], pads[rank + axis] = given[index], given[len(axes) + index]
    if mode != "constant" and any(isinstance(pad, int) and pad < 0 for pad in pads):
        raise Unsupported("runtimes disagree on a crop in its mode")
    _core(layer, "pad", mode=mode, pads=layer.sizes(pads), value=float(fill.item()) or None)


def translate_gather(layer: Layer, node: ir.Node) -> None:
    x, y, rank = first_input(node), node.outputs[0], _rank(node)
    (axis,) = require_axes([attribute(node, "axis", 0)], rank)
    indices = require_constant(node, 1, "indices")
    dims = [dim_of(x, each) for each in range(rank)]
    shape = [*dims[:axis], *indices.shape, *dims[axis + 1 :]]
    size = dims[axis]
    if not 0 < indices.size <= _MOST_INDICES:
        raise Unsupported("it has too many indices")
    if isinstance(size, int) and not -size <= indices.min() <= indices.max() < size:
        raise Unsupported("its indices are out of range")
    if indices.size == 1:
        start = int(indices.item())
        bounds = {"axis": axis, "start": start, "end": start + 1 or END, "step": 1}
        part = Step("slice", settings={"x": layer.read(x)} | bounds, name=layer.name)
        layer.outputs[y] = reshaped(layer, part, y, shape, dims[:axis])
        return
    require_rank(rank, *_UP_TO_FIVE)
    settings = {"axis": axis, "indices": tuple(indices.reshape(-1).tolist())}
    if indices.ndim == 1:
        _core(layer, "gather", None, **settings)
    else:
        _core_then_reshape(layer, "gather", shape, **settings)
