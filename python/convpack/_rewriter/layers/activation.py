"""Finds the activation that follows a value.

    x -> HardSwish                          \\
    x -> HardSigmoid -> Mul(x)               >  hard_swish(1/6, 1/2)
    x -> Add(3) -> Clip -> Mul(x) -> Div(6) /

The model's own constants become its operands, so nothing is rounded to a textbook value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from convpack._graph import constant
from convpack._rewriter.layers.affine import Affine, fits_fp32
from convpack._rewriter.layers.formula import Formula, Gate, NotAFormula, evaluate

_MOST_NODES = 16


@dataclass(frozen=True)
class Activation:
    name: str
    """Of an instruction."""
    numbers: tuple[float, ...] = ()
    """Its operands after x."""
    after: Affine = field(default_factory=Affine)


def find_activation(
    x: ir.Value, rank: int, allowed: Callable[[ir.Node], bool], is_shared: bool = False
) -> tuple[Activation, list[ir.Node]] | None:
    """The longest run of nodes that computes an activation of `x`, and nothing that others read.

    With `is_shared`, others may read `x` itself.
    """
    formulas = {x: Formula.of(0.0, 1.0)}
    needs: dict[ir.Value, list[ir.Node]] = {x: []}
    best: tuple[Activation, list[ir.Node]] | None = None
    values = [x]
    for value in values:
        for node in value.consumers()[:_MOST_NODES]:
            output = node.outputs[0]
            if output in formulas or len(formulas) > _MOST_NODES:
                continue
            if node.domain != "" or node.graph is not x.graph or not allowed(node):
                continue
            try:
                operands = [_formula_of(operand, formulas, rank) for operand in node.inputs]
                with np.errstate(all="ignore"):
                    formulas[output] = evaluate(node, operands)
            except NotAFormula:
                continue
            earlier = (n for operand in node.inputs if operand in needs for n in needs[operand])
            nodes = needs[output] = [*dict.fromkeys(earlier), node]
            values.append(output)
            activation = _classify(formulas[output])
            if (
                activation
                and _is_closed([] if is_shared else [x], nodes)
                and (not best or len(nodes) > len(best[1]))
            ):
                best = activation, nodes
    return best


def _formula_of(
    value: ir.Value | None, known: dict[ir.Value, Formula], rank: int
) -> Formula | None:
    if value is None:
        return None
    if value in known:
        return known[value]
    tensor = value.const_value
    array = constant(value) if tensor is not None and tensor.size == 1 else None
    if array is None or array.ndim > rank:
        raise NotAFormula
    return Formula.of(float(array.reshape(())))


def _is_closed(inputs: list[ir.Value], nodes: list[ir.Node]) -> bool:
    return all(
        not value.is_graph_output() and all(reader in nodes for reader in value.consumers())
        for value in (*inputs, *(node.outputs[0] for node in nodes[:-1]))
    )


def _cubic(polynomial: Polynomial) -> list[float]:
    return [*map(float, polynomial.coef), 0.0, 0.0, 0.0][:4]


def _classify(formula: Formula) -> Activation | None:
    gate = formula.gate
    if gate is None:
        return None
    bias, slope, *curved_offset = _cubic(formula.offset)
    level, ramp, *curved_factor = _cubic(formula.factor)
    numbers = [bias, slope, level, ramp, *_cubic(gate.argument)]
    if any(curved_offset + curved_factor) or not all(map(math.isfinite, numbers)):
        return None
    if level and not ramp:
        found = _gate_alone(gate, level, slope)
    elif ramp and not level:
        found = _gate_times_x(gate, ramp, slope)
    else:
        return None
    if found is None:
        return None
    # Constants that are meant to cancel, such as 6 and a rounded 1/6, miss by a last bit of fp32.
    scale = 1.0 if math.isclose(float(found.after.scale), 1, rel_tol=2e-7) else found.after.scale
    after = Affine(scale, found.after.bias + bias)
    fits = after.fits_fp32() and all(math.isinf(n) or fits_fp32(n) for n in found.numbers)
    return Activation(found.name, found.numbers, after) if fits else None


def _gate_alone(gate: Gate, level: float, slope: float) -> Activation | None:
    """`slope * x + level * gate`."""
    b, a, *curved = _cubic(gate.argument)
    if any(curved):
        return None
    if gate.name == "Sigmoid" and not b and not slope:
        return Activation("sigmoid", (a,), Affine(level))
    if gate.name != "clamp":
        return None
    is_relu = (gate.low, gate.high, b) == (0, math.inf, 0) and a != 0
    if is_relu:
        rise = level * a
        negative, positive = (slope, slope + rise) if a > 0 else (slope + rise, slope)
        if not positive:
            return None
        if not negative:
            return Activation("relu", after=Affine(positive))
        return Activation("leaky_relu", (negative / positive,), Affine(positive))
    if slope:
        return None
    if (a, b) == (1, 0):
        return Activation("clip", (gate.low, gate.high), Affine(level))
    # Adding a lower bound back afterwards would cost the digits of results far smaller than it.
    if gate.low or not math.isfinite(gate.high):
        return None
    return Activation("hard_sigmoid", (a / gate.high, b / gate.high), Affine(level * gate.high))


def _gate_times_x(gate: Gate, ramp: float, slope: float) -> Activation | None:
    """`slope * x + ramp * x * gate`."""
    b, a, square, cube = _cubic(gate.argument)
    if square or (cube and gate.name != "Tanh"):
        return None
    if gate.name == "clamp":
        width = gate.high - gate.low
        if not math.isfinite(width) or not math.isclose(slope, -ramp * gate.low):
            return None
        return Activation("hard_swish", (a / width, (b - gate.low) / width), Affine(ramp * width))
    if b:
        return None
    if gate.name == "Sigmoid":
        return None if slope else Activation("silu", (a,), Affine(ramp))
    if gate.name == "Mish":
        return None if slope or a != 1 else Activation("mish", after=Affine(ramp))
    if gate.name == "Softplus" or not math.isclose(slope, ramp):
        return None
    if gate.name == "Erf":
        return Activation("gelu", (a,), Affine(2 * ramp))
    return Activation("gelu_tanh", (a, cube), Affine(2 * ramp))
