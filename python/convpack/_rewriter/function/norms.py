"""Norms in standard operators: as one node wherever the opset has one."""

import numpy as np
import onnx_ir as ir

from convpack._rewriter.format.steps import Result, Step
from convpack._rewriter.function.body import FLOAT, Body
from convpack._rewriter.function.tensors import Tensors

_NODES = {"deviation": ("LayerNormalization", 17), "rms": ("RMSNormalization", 23)}


def normalized(tensors: Tensors, step: Step, x: ir.Value) -> tuple[ir.Value, int]:
    """The result, and how many of the step's instructions it includes."""
    body, axes, rank = tensors.body, sorted(step["axes"]), tensors.ranks[step["x"]]
    dims, measure = step["x"].dims or (None,) * rank, step["measure"]
    op_type, since = _NODES.get(measure, ("", 0))
    if step.get("groups"):
        return _in_groups(body, step, x, axes, rank), 0
    is_instance = measure == "deviation" and axes == list(range(2, rank))
    if (
        op_type
        and body.opset >= since
        and axes == list(range(axes[0], rank))
        and not (is_instance and dims[1] and rank > 3)
    ):
        own = _own_constants(tensors, step, dims[axes[0] :], body.types[x], measure == "deviation")
        sizes = body.slice(body.shape(x), 0, axes[0], rank) if not own else None
        own = own or [_filled(body, sizes, 1, body.types[x])]
        return body.op(op_type, x, *own, axis=axes[0], epsilon=step["epsilon"]), int(not sizes)
    if is_instance and dims[1]:
        own = _own_constants(tensors, step, (dims[1], *[1] * len(axes)), body.types[x], True)
        flat = [body.reshape(numbers, [-1]) for numbers in own] if len(own) == 2 else []
        return _instance_norm(body, x, dims[1], step["epsilon"], flat), int(bool(flat))
    return _written(body, step, x, axes), 0


def _filled(body: Body, shape: ir.Value | None, number: float, dtype: ir.DataType) -> ir.Value:
    value = ir.tensor(np.full(1, number, np.float32))
    return body.cast(body.op("ConstantOfShape", shape, gives=FLOAT, value=value), dtype)


def _own_constants(
    tensors: Tensors, step: Step, shape: tuple[int | None, ...], dtype: ir.DataType, bias: bool
) -> list[ir.Value]:
    """The scale and any bias of its first instruction, if the node can take them."""
    names = ("mul", "affine") if bias else ("mul",)
    later = (x for instruction in step.program[1:] for x in instruction.operands)
    if not step.program or step.program[0].name not in names or Result(0) in later:
        return []
    x, *others = step.program[0].operands
    constants = [c for c in others if isinstance(c, Step) and c.kind == "constant"]
    fits = x == Result(0) and [c["shape"] for c in constants] == [shape] * len(others)
    return [tensors.read(c, dtype) for c in constants] if fits else []


def _instance_norm(
    body: Body, x: ir.Value, channels: int, epsilon: float, own: list[ir.Value]
) -> ir.Value:
    own = own or [_filled(body, body.ints([channels]), n, body.types[x]) for n in (1, 0)]
    return body.op("InstanceNormalization", x, *own, epsilon=epsilon)


def _in_groups(body: Body, step: Step, x: ir.Value, axes: list[int], rank: int) -> ir.Value:
    shape, groups = body.shape(x), step["groups"]
    if step["measure"] == "deviation" and axes == list(range(2, rank)):
        y = _instance_norm(body, body.reshape(x, [0, groups, -1]), groups, step["epsilon"], [])
    else:
        rest = body.slice(shape, 0, 2, rank)
        split = body.op("Reshape", x, body.op("Concat", body.ints([0, groups, -1]), rest, axis=0))
        y = _written(body, step, split, sorted([2, *(axis + (axis > 0) for axis in axes)]))
    return body.op("Reshape", y, shape)


def _written(body: Body, step: Step, given: ir.Value, axes: list[int]) -> ir.Value:
    """In fp32, since squares overflow fp16, and in the spelling that ONNX Runtime fuses."""
    x = body.cast(given, FLOAT)
    if step["measure"] == "l2":
        divisor = body.op("Max", body.reduce("ReduceL2", x, axes), step["epsilon"])
    else:
        if step["measure"] == "deviation":
            x = body.op("Sub", x, body.reduce("ReduceMean", x, axes))
        squares = body.reduce("ReduceMean", body.op("Pow", x, 2.0), axes)
        divisor = body.op("Sqrt", body.op("Add", squares, step["epsilon"]))
    return body.cast(body.op("Div", x, divisor), body.types[given])
