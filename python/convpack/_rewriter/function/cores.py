"""Each core in standard operators. Each takes x in the type to compute in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack._graph import FLOAT_TYPES, HALF_TYPES
from convpack._rewriter.format.steps import END, Step
from convpack._rewriter.function.attention import attended
from convpack._rewriter.function.body import FLOAT
from convpack._rewriter.function.shift import shifted
from convpack._rewriter.function.tensors import Tensors


def _window(step: Step) -> dict[str, Any]:
    """Old opsets lack some attributes, so a default is left out."""
    same = step.get("same")
    return {
        "strides": step["strides"],
        "dilations": step["dilations"] if set(step["dilations"]) != {1} else None,
        "pads": None if same else step["pads"],
        "auto_pad": same and f"SAME_{same.upper()}",
    }


def _filter_axis(step: Step) -> int:
    return int(
        step.kind == "conv_transpose" or (step.kind == "matmul" and not step.get("transposed"))
    )


def _for_each_filter(tensors: Tensors, step: Step, setting: str) -> ir.Value:
    filters = step["w"]["shape"][_filter_axis(step)]
    filters *= step["group"] if step.kind == "conv_transpose" else 1
    body, value = tensors.body, tensors.stored[step[setting]]
    is_full = step[setting]["shape"] == (filters,)
    return value if is_full else body.op("Expand", value, body.ints([filters]))


def _applied(tensors: Tensors, step: Step, op_type: str, w: ir.Value, setting: str) -> ir.Value:
    if setting not in step.settings:
        return w
    body, shape, numbers = (
        tensors.body,
        step["w"]["shape"],
        _for_each_filter(tensors, step, setting),
    )
    if step.kind == "conv_transpose":
        groups = body.reshape(w, [step["group"], shape[0] // step["group"], shape[1], -1])
        numbers = body.reshape(numbers, [step["group"], 1, shape[1], 1])
        return body.reshape(body.op(op_type, groups, numbers), shape)
    along = [-1 if axis == _filter_axis(step) else 1 for axis in range(len(shape))]
    return body.op(op_type, w, body.reshape(numbers, along))


def _weights(tensors: Tensors, step: Step) -> ir.Value:
    """Times the scale. A runtime folds that, or else fuses the DequantizeLinear."""
    body, w = tensors.body, tensors.stored[step["w"]]
    if step["w"].type.dtype in FLOAT_TYPES:
        return (
            _applied(tensors, step, "Mul", body.cast(w, FLOAT), "scale") if step.get("scale") else w
        )
    scale, zero = step.get("scale"), step.get("w_zero")
    if scale is None or (step.kind == "conv_transpose" and step["group"] > 1):
        floats = body.op("DequantizeLinear", w, body.number(1, FLOAT), gives=FLOAT)
        return _applied(
            tensors, step, "Mul", _applied(tensors, step, "Sub", floats, "w_zero"), "scale"
        )
    if scale["shape"] == (1,) and (zero is None or zero["shape"] == (1,)):
        axis, grid = None, [body.reshape(tensors.stored[x], []) for x in (scale, zero) if x]
    else:
        axis = _filter_axis(step)
        grid = [
            _for_each_filter(tensors, step, name) for name in ("scale", "w_zero") if step.get(name)
        ]
    # ONNX Runtime fuses integer layers only where the zero point is written out.
    zeros = grid[1] if zero else body.op("Sub", grid[0], grid[0])
    zeros = body.cast(zeros, body.types[w])
    return body.op("DequantizeLinear", w, grid[0], zeros, gives=FLOAT, axis=axis)


def _product(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    body, stored = tensors.body, step["w"].type.dtype
    dtype = body.types[x]
    if stored in HALF_TYPES and step["x"].type.dtype != stored:
        x = body.cast(body.cast(x, stored), dtype)
    w = body.cast(_weights(tensors, step), dtype)
    bias = [body.cast(_for_each_filter(tensors, step, "bias"), dtype)] if step.get("bias") else []
    if step.kind == "conv":
        return body.op("Conv", x, w, *bias, group=step["group"], **_window(step))
    if step.kind == "conv_transpose":
        attributes = _window(step) | {"output_padding": step["output_padding"]}
        return body.op("ConvTranspose", x, w, *bias, group=step["group"], **attributes)
    if tensors.ranks[step["x"]] == 2 and (bias or body.opset >= 11):
        return body.op("Gemm", x, w, *bias, transB=step.get("transposed"))
    y = body.op("MatMul", x, body.op("Transpose", w) if step.get("transposed") else w)
    return body.op("Add", y, *bias) if bias else y


def _pool(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    attributes = _window(step) | {
        "kernel_shape": step["kernel"],
        "ceil_mode": step["ceil_mode"] or None,
    }
    if step["reduction"] == "max":
        return tensors.body.op("MaxPool", x, **attributes)
    counts = min(step["count_padding"], 1)
    return tensors.body.op("AveragePool", x, count_include_pad=counts, **attributes)


def _reduce(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    rank, reduction = tensors.ranks[step["x"]], step["reduction"]
    pool = {"mean": "GlobalAveragePool", "max": "GlobalMaxPool"}.get(reduction)
    if pool and 3 <= rank <= 5 and sorted(step["axes"]) == list(range(2, rank)):
        return tensors.body.op(pool, x)
    op_type = "SumSquare" if reduction == "sum_squares" else reduction.title()
    return tensors.body.reduce(f"Reduce{op_type}", x, step["axes"])


def _softmax(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    body, axes = tensors.body, sorted(step["axes"])
    trailing = list(range(axes[0], tensors.ranks[step["x"]]))
    if axes == (trailing if body.opset < 13 else axes[:1]):
        return body.op("LogSoftmax" if step.get("log") else "Softmax", x, axis=axes[0])
    x = body.op("Sub", x, body.reduce("ReduceMax", x, axes))
    powers = body.op("Exp", x)
    total = body.reduce("ReduceSum", powers, axes)
    if step.get("log"):
        return body.op("Sub", x, body.op("Log", total))
    return body.op("Div", powers, total)


def _batch_norm(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    body, axes = tensors.body, [0, *range(2, tensors.ranks[step["x"]])]
    x = body.op("Sub", x, body.reduce("ReduceMean", x, axes))
    variance = body.reduce("ReduceMean", body.op("Mul", x, x), axes)
    return body.op("Div", x, body.op("Sqrt", body.op("Add", variance, step["epsilon"])))


def _resize(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    body = tensors.body
    nothing = body.array(np.zeros(0, np.float32)) if 11 <= body.opset < 13 else None
    scales = body.array(np.array(step["scales"], np.float32)) if step.get("scales") else nothing
    if body.opset < 11:
        return body.op("Resize" if body.opset == 10 else "Upsample", x, scales, mode=step["mode"])
    sizes = [body.ints(tensors.sizes(step["sizes"]))] if step.get("sizes") else []
    return body.op(
        "Resize",
        x,
        nothing,
        scales,
        *sizes,
        mode=step["mode"],
        coordinate_transformation_mode=step["coordinates"],
        nearest_mode=step.get("nearest"),
        cubic_coeff_a=step.get("cubic"),
    )


def _pad(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    return tensors.body.pad(x, tensors.sizes(step["pads"]), step["mode"], step.get("value", 0.0))


def _gather(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    return tensors.body.op("Gather", x, tensors.body.ints(step["indices"]), axis=step["axis"])


def _roll(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    body = tensors.body
    for axis, shift in enumerate(step["shifts"]):
        cut: int | ir.Value = -shift
        dims = step["x"].dims or (None,) * len(step["shifts"])
        if abs(shift) > (dims[axis] or 1) and body.opset >= 10:
            size = body.op("Gather", body.shape(x), body.ints([axis]))
            cut = body.op("Mod", body.ints([-shift]), size)
        if shift:
            parts = body.slice(x, axis, cut, END), body.slice(x, axis, 0, cut)
            x = body.op("Concat", *parts, axis=axis)
    return x


def _pair(tensors: Tensors, step: Step, x: ir.Value) -> ir.Value:
    return tensors.body.op("MatMul", x, tensors.read(step["y"], tensors.body.types[x]))


WRITERS: dict[str, Callable[[Tensors, Step, ir.Value], ir.Value]] = {
    "conv": _product,
    "conv_transpose": _product,
    "matmul": _product,
    "shift": lambda tensors, step, x: shifted(tensors.body, step, x),
    "pool": _pool,
    "reduce": _reduce,
    "softmax": _softmax,
    "batch_norm": _batch_norm,
    "resize": _resize,
    "pad": _pad,
    "gather": _gather,
    "roll": _roll,
    "product": _pair,
    "attention": attended,
}
