"""What a few element-wise nodes compute from one value, however they spell it.

Every supported activation has the form `offset(x) + factor(x) * gate(argument(x))`, with three
polynomials and one of a few gates. Arithmetic on that form follows the graph node by node.
"""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir
from numpy.polynomial import Polynomial

from convpack._graph import attribute


class NotAFormula(Exception):
    pass


@dataclass(frozen=True)
class Gate:
    name: str
    """One of clamp, Sigmoid, Erf, Tanh, Softplus, and Mish for the Tanh of a Softplus."""
    argument: Polynomial
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Formula:
    offset: Polynomial
    factor: Polynomial
    gate: Gate | None = None

    @staticmethod
    def of(*coefficients: float) -> "Formula":
        return Formula(Polynomial(coefficients), Polynomial([0.0]))

    def polynomial(self) -> Polynomial:
        if self.gate is not None:
            raise NotAFormula
        return self.offset

    def is_number(self) -> bool:
        return self.gate is None and self.offset.degree() == 0

    def number(self) -> float:
        if not self.is_number():
            raise NotAFormula
        return float(self.offset.coef[0])

    def __add__(self, other: "Formula") -> "Formula":
        gated, plain = (self, other) if self.gate else (other, self)
        return replace(gated, offset=gated.offset + plain.polynomial())

    def __mul__(self, other: "Formula | float") -> "Formula":
        if not isinstance(other, Formula):
            other = Formula.of(other)
        gated, plain = (self, other) if self.gate else (other, self)
        by = plain.polynomial()
        if by.degree() + max(gated.offset.degree(), gated.factor.degree()) > 3:
            raise NotAFormula
        return Formula(gated.offset * by, gated.factor * by, gated.gate)

    def __sub__(self, other: "Formula") -> "Formula":
        return self + other * -1.0

    def through(self, name: str, low: float = -math.inf, high: float = math.inf) -> "Formula":
        return Formula(
            Polynomial([0.0]), Polynomial([1.0]), Gate(name, self.polynomial(), low, high)
        )

    def bare_gate(self, name: str) -> Gate | None:
        is_bare = self.offset == Polynomial([0.0]) and self.factor == Polynomial([1.0])
        return self.gate if is_bare and self.gate and self.gate.name == name else None

    def clamped(self, low: float = -math.inf, high: float = math.inf) -> "Formula":
        if inner := self.bare_gate("clamp"):
            argument = Formula.of(*inner.argument.coef)
            return argument.clamped(max(low, inner.low), min(high, inner.high))
        if not low < high:
            raise NotAFormula
        return self.through("clamp", low, high)


def evaluate(node: ir.Node, operands: list[Formula | None]) -> Formula:
    """The output of a standard node. An operand is None where the node has no such input."""
    if not operands or operands[0] is None:
        raise NotAFormula
    x = operands[0]
    if node.op_type == "Clip":
        low, high = (*operands[1:], None, None)[:2]
        return x.clamped(
            low.number() if low else attribute(node, "min", -math.inf),
            high.number() if high else attribute(node, "max", math.inf),
        )
    if len(operands) == 1:
        return _unary(node, x)
    if len(operands) == 2 and operands[1] is not None:
        return _binary(node.op_type, x, operands[1])
    raise NotAFormula


def _unary(node: ir.Node, x: Formula) -> Formula:
    match node.op_type:
        case "Identity":
            return x
        case "Neg":
            return x * -1.0
        case "Relu":
            return x.clamped(0.0)
        case "LeakyRelu":
            return _leaky(x, attribute(node, "alpha", 0.01))
        case "HardSigmoid":
            line: Formula = x * attribute(node, "alpha", 0.2) + Formula.of(
                attribute(node, "beta", 0.5)
            )
            return line.clamped(0.0, 1.0)
        case "HardSwish":
            return x * (x * (1 / 6) + Formula.of(0.5)).clamped(0.0, 1.0)
        case "Tanh" if inner := x.bare_gate("Softplus"):
            return Formula.of(*inner.argument.coef).through("Mish")
        case "Mish":
            return x * x.through("Mish")
        case "Sigmoid" | "Erf" | "Tanh" | "Softplus":
            return x.through(node.op_type)
        case "Swish":
            return x * (x * float(attribute(node, "alpha", 1.0))).through("Sigmoid")
        case "Gelu" if attribute(node, "approximate", "none") == "tanh":
            cubic = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
            return x * (cubic.through("Tanh") + Formula.of(1.0)) * 0.5
        case "Gelu":
            return x * ((x * math.sqrt(0.5)).through("Erf") + Formula.of(1.0)) * 0.5
    raise NotAFormula


def _binary(op_type: str, a: Formula, b: Formula) -> Formula:
    match op_type:
        case "Add":
            return a + b
        case "Sub":
            return a - b
        case "Mul":
            return a * b
        case "Div" if b.number() != 0:
            return a * (1 / b.number())
        case "Pow" if b.number() in (2, 3):
            return a * a if b.number() == 2 else a * a * a
        case "PRelu":
            return _leaky(a, b.number())
        case "Max" | "Min" if a.is_number() and not b.is_number():
            return _binary(op_type, b, a)
        case "Max":
            return a.clamped(low=b.number()) if b.is_number() else b + (a - b).clamped(0.0)
        case "Min":
            return a.clamped(high=b.number())
    raise NotAFormula


def _leaky(x: Formula, slope: float) -> Formula:
    return x * slope + x.clamped(0.0) * (1 - slope)
