import dataclasses
from collections.abc import Callable

import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import Body


def _hard_sigmoid(body: Body, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    return body.op("HardSigmoid", x, alpha=alpha, beta=beta)


def _sigmoid(body: Body, x: ir.Value, alpha: float, _: float) -> ir.Value:
    return body.op("Sigmoid", body.scaled(x, alpha))


def _gelu(body: Body, x: ir.Value, gate: ir.Value) -> ir.Value:
    return body.op("Mul", body.scaled(x, 0.5), body.op("Add", gate, 1.0))


def _gelu_tanh(body: Body, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    factor = body.op("Add", body.scaled(body.op("Mul", x, x), beta), alpha)
    return _gelu(body, x, body.op("Tanh", body.op("Mul", x, factor)))


ACTIVATIONS: dict[str, Callable[[Body, ir.Value, float, float], ir.Value]] = {
    "identity": lambda body, x, a, b: x,
    "relu": lambda body, x, a, b: body.op("Relu", x),
    "clip": lambda body, x, a, b: body.op("Min", body.op("Max", x, a), b),
    "leaky_relu": lambda body, x, a, b: body.op("LeakyRelu", x, alpha=a),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda body, x, a, b: body.op("Mul", x, _hard_sigmoid(body, x, a, b)),
    "sigmoid": _sigmoid,
    "silu": lambda body, x, a, b: body.op("Mul", x, _sigmoid(body, x, a, b)),
    "gelu": lambda body, x, a, b: _gelu(body, x, body.op("Erf", body.scaled(x, a))),
    "gelu_tanh": _gelu_tanh,
}


def apply_affine(body: Body, x: ir.Value, rows: ir.Value, first: int) -> ir.Value:
    scale, bias = (body.slice(rows, 0, i, i + 1) for i in (first, first + 1))
    return body.op("Add", body.op("Mul", x, scale), bias)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithEpilogue(Operator):
    """An operator whose last constant is the fp32 table, and whose last input may be a residual."""

    activation: str = "identity"
    alpha: float = 0.0
    beta: float = 0.0
    residual: str = "none"
    residual_layout: str = "NCHW"
    post_affine: int = 0

    def input_names(self) -> tuple[str, ...]:
        return super().input_names() + (() if self.residual == "none" else ("residual",))

    def layout_attributes(self) -> dict[int, str]:
        residual = (
            {} if self.residual == "none" else {len(self.input_names()) - 1: "residual_layout"}
        )
        return super().layout_attributes() | residual

    def finish(self, body: Body, y: ir.Value, inputs: dict[str, ir.Value]) -> ir.Value:
        rows = body.reshape(inputs["table"], 0, 0, *[1] * (len(self.y_layout) - 2))
        y = apply_affine(body, y, rows, 0)
        if self.residual == "before":
            y = body.op("Add", y, inputs["residual"])
        y = ACTIVATIONS[self.activation](body, y, self.alpha, self.beta)
        if self.post_affine:
            y = apply_affine(body, y, rows, 2)
        if self.residual == "after":
            y = body.op("Add", y, inputs["residual"])
        return y
