"""Joins layers into the steps of one region."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convpack._rewriter.format.steps import (
    Instruction,
    Step,
    StepList,
    Type,
    in_order,
    output_step,
)
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.narrowing import narrowed


@dataclass(frozen=True)
class Region:
    layers: Sequence[Layer]
    steps: list[Step]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def join(layers: Sequence[Layer], wanted: Collection[ir.Value]) -> Region:
    """Of the layers' results, those in `wanted` become its outputs."""
    steps, results = StepList(), dict[ir.Value, Step]()
    inputs: dict[tuple[ir.Value, Type], Step] = {}

    def read(value: ir.Value, declared: Step) -> Step:
        if value not in results:
            return steps.add(inputs.setdefault((value, declared.type), declared))
        # A float may be held in any type that keeps its values. Integers are the stored numbers.
        step = results[value]
        is_reread = declared.type.dtype.is_integer() and step.type != declared.type
        return steps.add(_reinterpreted(step, declared.type)) if is_reread else step

    for layer in layers:
        copies: dict[Step, Step] = {}
        for step in in_order(layer.outputs.values()):
            if step.kind == "input":
                copies[step] = read(layer.inputs[step], step.reading(copies.__getitem__))
            else:
                is_shared = step.kind == "constant"
                copies[step] = steps.add(step if is_shared else step.reading(copies.__getitem__))
        for value, step in layer.outputs.items():
            results[value] = copies[step]
            if copies[step].kind not in ("input", "constant"):
                copies[step].result = copies[step].result or value.name or ""
    outputs = [value for value in results if value in wanted]
    for value in outputs:
        step = results[value]
        if value.dtype is not None and step.type.dtype != value.dtype:
            step = steps.converted(step, Type(value.dtype))
        steps.add(output_step(step))
    return Region(layers, narrowed(steps.finished()), [value for value, _ in inputs], outputs)


def _reinterpreted(x: Step, to: Type) -> Step:
    """The same integers, standing for other values."""
    scale = np.float32((to.scale or 1.0) / (x.type.scale or 1.0))
    offset = np.float32((x.type.zero - to.zero) * (to.scale or 1.0))
    program = [Instruction("affine", (x, float(scale), float(offset)))]
    return Step("map", to, program=program, name=x.name, dims=x.dims)
