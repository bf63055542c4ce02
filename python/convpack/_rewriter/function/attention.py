"""Attention in standard operators."""

import math

import numpy as np
import onnx_ir as ir

from convpack._rewriter.format.steps import Step
from convpack._rewriter.function.body import BOOL, FLOAT, Body
from convpack._rewriter.function.tensors import Tensors


def attended(tensors: Tensors, step: Step, q: ir.Value) -> ir.Value:
    body, rank = tensors.body, tensors.ranks[step["x"]]
    dtype = body.types[q]
    k, v = (tensors.read(step[name], dtype) for name in ("k", "v"))
    bias = tensors.read(step["bias"], dtype) if step.get("bias") else None
    mask = tensors.read(step["mask"], BOOL) if step.get("mask") else None
    if step.was_one_node:
        addend = mask if bias is None else bias
        options = {"scale": step["scale"], "is_causal": step.get("causal")}
        return body.op("Attention", q, k, v, *filter(None, [addend]), **options)
    keys = body.op("Transpose", k, perm=[*range(rank - 2), rank - 1, rank - 2])
    # A small factor comes first and a large one last, so that fp16 does not overflow in between.
    before, after = (step["scale"], 1.0) if abs(step["scale"]) < 1 else (1.0, step["scale"])
    scores = body.scaled(body.op("MatMul", body.scaled(q, before), keys), after)
    if bias is not None:
        scores = body.op("Add", scores, bias)
    if mask is not None:
        scores = _filled(body, mask, scores, step["fill"])
    if step.get("causal"):
        queries, keys = (_indices(body, x, rank - 2) for x in (q, k))
        is_later = body.op("Less", body.reshape(queries, [-1, 1]), keys, gives=BOOL)
        scores = _filled(body, body.op("Not", is_later), scores, -math.inf)
    weights = body.op("Softmax", scores, axis=rank - 1)
    if step.get("nan_to_zero"):
        is_nan = body.op("IsNaN", weights, gives=BOOL)
        weights = body.op("Where", is_nan, body.number(0, dtype), weights, gives=dtype)
    return body.op("MatMul", weights, v)


def _filled(body: Body, keep: ir.Value, scores: ir.Value, fill: float) -> ir.Value:
    dtype = body.types[scores]
    return body.op("Where", keep, scores, body.number(fill, dtype), gives=dtype)


def _indices(body: Body, x: ir.Value, axis: int) -> ir.Value:
    """Along that axis, as floats. Opset 9 has no Range."""
    size = body.op("Gather", body.shape(x), body.ints([axis]))
    ones = body.op("ConstantOfShape", size, gives=FLOAT, value=ir.tensor(np.ones(1, np.float32)))
    if body.opset >= 11:
        return body.op("CumSum", ones, body.array(np.array(0, np.int64)))
    return body.cast(body.reshape(body.op("NonZero", ones, gives=ir.DataType.INT64), [-1]), FLOAT)
