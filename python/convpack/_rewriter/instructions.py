"""The element-wise instructions: what each means in ONNX, and which operators it stands for.

A new instruction needs a row here, and its arithmetic in the library. The activations that models
spell in many ways are also found by their algebra, in `layers/activation.py`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from convpack._graph import attribute
from convpack._rewriter.function.body import BOOL, FLOAT, Body

Term = ir.Value | float
Spelling = Callable[..., tuple[Any, ...]]
"""From a node and its inputs to the instruction's operands."""


@dataclass(frozen=True)
class Meaning:
    write: Callable[..., ir.Value]
    """Takes a Body and the operands, of which all but the first may be numbers."""
    operators: Mapping[str, Spelling] = field(default_factory=dict)
    is_activation: bool = False
    """Whether it may end up in a convolution's epilogue."""
    truths: int = 0
    """How many of the first operands are truth values."""
    gives: Literal["any", "bounded", "tame", "huge"] = "any"
    """For choosing precisions: at most about 1; moderate whatever it reads; or far larger."""
    is_sensitive: bool = False
    """Whether rounding its operands to 16 bits can change its result by much."""
    is_stepped: bool = False
    """Whether even an operand's last bit can."""


def _same(node: ir.Node, *inputs: Any) -> tuple[Any, ...]:
    return inputs


def _swapped(node: ir.Node, a: Any, b: Any) -> tuple[Any, ...]:
    return b, a


def _with(**defaults: float) -> Spelling:
    return lambda node, x: (x, *(attribute(node, *default) for default in defaults.items()))


def _plain(op_type: str, *others: str, **traits: Any) -> Meaning:
    spellings = dict.fromkeys((op_type, *others), _same)
    return Meaning(lambda body, *operands: body.op(op_type, *operands), spellings, **traits)


def _comparison(op_type: str, mirrored: str | None = None) -> Meaning:
    spellings = {op_type: _same} | ({mirrored: _swapped} if mirrored else {})
    return Meaning(
        lambda body, a, b: body.op(op_type, a, b, gives=BOOL),
        spellings,
        gives="bounded",
        is_stepped=True,
    )


def _are(terms: tuple[Term, ...], *numbers: float) -> bool:
    pairs = zip(terms, numbers, strict=True)
    return all(isinstance(a, float) and np.float32(a) == np.float32(b) for a, b in pairs)


def _tensor(body: Body, term: Term, like: ir.Value) -> ir.Value:
    return term if isinstance(term, ir.Value) else body.number(term, body.types[like])


def _affine(body: Body, a: ir.Value, b: Term, c: Term) -> ir.Value:
    return body.op("Add", body.scaled(a, b), c)


def _where(body: Body, a: ir.Value, b: ir.Value, c: Term) -> ir.Value:
    return body.op("Where", a, b, _tensor(body, c, b), gives=body.types[b])


def _clip(body: Body, a: ir.Value, low: Term, high: Term) -> ir.Value:
    if isinstance(low, ir.Value) or isinstance(high, ir.Value) or not low <= high:
        return body.op("Min", body.op("Max", a, low), high)
    if body.opset < 11:
        return body.op("Clip", a, min=low, max=high)
    return body.op("Clip", a, low, high)


def _clip_operands(node: ir.Node, x: Any, low: Any = None, high: Any = None) -> tuple[Any, ...]:
    low = attribute(node, "min", -math.inf) if low is None else low
    return x, low, attribute(node, "max", math.inf) if high is None else high


def _below_zero(body: Body, a: ir.Value, result: ir.Value) -> ir.Value:
    return _where(body, body.op("Less", a, 0.0, gives=BOOL), result, a)


def _leaky_relu(body: Body, a: ir.Value, b: Term) -> ir.Value:
    if isinstance(b, float):
        return body.op("LeakyRelu", a, alpha=b)
    return body.op("PRelu", a, b)


def _elu(body: Body, a: ir.Value, b: Term) -> ir.Value:
    if isinstance(b, float):
        return body.op("Elu", a, alpha=b)
    return _below_zero(body, a, body.op("Mul", body.op("Elu", a), b))


def _hard_sigmoid(body: Body, a: ir.Value, b: Term, c: Term) -> ir.Value:
    if isinstance(b, float) and isinstance(c, float):
        return body.op("HardSigmoid", a, alpha=b, beta=c)
    return _clip(body, _affine(body, a, b, c), 0.0, 1.0)


def _hard_swish(body: Body, a: ir.Value, b: Term, c: Term) -> ir.Value:
    if body.opset >= 14 and _are((b, c), 1 / 6, 0.5):
        return body.op("HardSwish", a)
    return body.op("Mul", a, _hard_sigmoid(body, a, b, c))


def _sigmoid(body: Body, a: ir.Value, b: Term) -> ir.Value:
    return body.op("Sigmoid", body.scaled(a, b))


def _gated_by_half(body: Body, a: ir.Value, gate: ir.Value) -> ir.Value:
    return body.op("Mul", body.op("Mul", a, 0.5), body.op("Add", gate, 1.0))


def _gelu(body: Body, a: ir.Value, b: Term) -> ir.Value:
    if body.opset >= 20 and _are((b,), math.sqrt(0.5)):
        return body.op("Gelu", a)
    # ONNX Runtime fuses only the spelling with a Div.
    inner = body.op("Div", a, 1 / b) if isinstance(b, float) and b else body.op("Mul", a, b)
    return _gated_by_half(body, a, body.op("Erf", inner))


def _gelu_tanh(body: Body, a: ir.Value, b: Term, c: Term) -> ir.Value:
    root = math.sqrt(2 / math.pi)
    if body.opset >= 20 and _are((b, c), root, 0.044715 * root):
        return body.op("Gelu", a, approximate="tanh")
    factor = _affine(body, body.op("Mul", a, a), c, b)
    return _gated_by_half(body, a, body.op("Tanh", body.op("Mul", a, factor)))


def _trunc(body: Body, a: ir.Value) -> ir.Value:
    return _below_zero(body, body.op("Floor", a), body.op("Ceil", a))


def _float8(body: Body, a: ir.Value, b: Term) -> ir.Value:
    """With Casts, since ONNX Runtime would fuse a Q and a DQ into operators that lack fp8."""
    scale = body.cast(b, FLOAT) if isinstance(b, ir.Value) else b
    narrow = body.cast(body.op("Div", body.cast(a, FLOAT), scale), ir.DataType.FLOAT8E4M3FN)
    return body.cast(body.op("Mul", body.cast(narrow, FLOAT), scale), body.types[a])


_activation = functools.partial(Meaning, is_activation=True)

INSTRUCTIONS: dict[str, Meaning] = {
    "copy": Meaning(lambda body, a: a),
    "neg": _plain("Neg"),
    "abs": _plain("Abs"),
    "sign": _plain("Sign", gives="bounded", is_stepped=True),
    "sqrt": _plain("Sqrt", gives="tame", is_sensitive=True),
    "reciprocal": _plain("Reciprocal", gives="tame", is_sensitive=True),
    "exp": _plain("Exp", gives="huge", is_sensitive=True),
    "log": _plain("Log", gives="tame", is_sensitive=True),
    "erf": _plain("Erf", gives="bounded"),
    "tanh": _plain("Tanh", gives="bounded", is_activation=True),
    "sin": _plain("Sin", gives="bounded", is_sensitive=True),
    "cos": _plain("Cos", gives="bounded", is_sensitive=True),
    "floor": _plain("Floor", is_stepped=True),
    "ceil": _plain("Ceil", is_stepped=True),
    "round": _plain("Round", is_stepped=True),
    "trunc": Meaning(_trunc, is_stepped=True),
    "float8": Meaning(_float8),
    "relu": _plain("Relu", is_activation=True),
    "softplus": _plain("Softplus", is_activation=True),
    "softsign": _plain("Softsign", gives="bounded", is_activation=True),
    "mish": _activation(
        lambda body, a: body.op("Mul", a, body.op("Tanh", body.op("Softplus", a))), {"Mish": _same}
    ),
    "not": _plain("Not", truths=1, gives="bounded"),
    "add": _plain("Add", "Sum"),
    "sub": _plain("Sub"),
    "mul": _plain("Mul"),
    "div": _plain("Div"),
    "pow": _plain("Pow", is_sensitive=True),
    "min": _plain("Min"),
    "max": _plain("Max"),
    "less": _comparison("Less", "Greater"),
    "less_equal": _comparison("LessOrEqual", "GreaterOrEqual"),
    "equal": _comparison("Equal"),
    "and": _plain("And", truths=2, gives="bounded"),
    "or": _plain("Or", truths=2, gives="bounded"),
    "affine": Meaning(_affine),
    "where": Meaning(_where, {"Where": _same}, truths=1),
    "clip": _activation(_clip, {"Clip": _clip_operands}),
    "leaky_relu": _activation(_leaky_relu, {"LeakyRelu": _with(alpha=0.01), "PRelu": _same}),
    "elu": _activation(_elu, {"Elu": _with(alpha=1.0)}),
    "hard_sigmoid": _activation(
        _hard_sigmoid, {"HardSigmoid": _with(alpha=0.2, beta=0.5)}, gives="bounded"
    ),
    "hard_swish": _activation(_hard_swish, {"HardSwish": lambda node, x: (x, 1 / 6, 0.5)}),
    "sigmoid": _activation(_sigmoid, {"Sigmoid": lambda node, x: (x, 1.0)}, gives="bounded"),
    "silu": _activation(
        lambda body, a, b: body.op("Mul", a, _sigmoid(body, a, b)), {"Swish": _with(alpha=1.0)}
    ),
    "gelu": _activation(_gelu),
    "gelu_tanh": _activation(_gelu_tanh),
}

INSTRUCTION_OF = {op: name for name, meaning in INSTRUCTIONS.items() for op in meaning.operators}
"""By the type of a standard node."""


def instruction_of(node: ir.Node) -> str | None:
    return INSTRUCTION_OF.get(node.op_type) if node.domain == "" else None
