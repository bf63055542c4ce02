"""The parts of an epilogue, on fp32 values."""

import onnx_ir as ir

from convpack._rewriter.opset1.node import Array
from convpack._rewriter.opset1.writer import Writer


def affine(w: Writer, x: ir.Value, scale: Array, bias: Array) -> ir.Value:
    per_channel = (-1, *[1] * w.old.axes)
    if (scale != 1).any():
        x = w.op("Mul", x, scale.reshape(per_channel))
    return w.op("Add", x, bias.reshape(per_channel)) if bias.any() else x


def clipped(w: Writer, x: ir.Value, low: float, high: float) -> ir.Value:
    if w.opset < 11:
        return w.op("Clip", x, min=float(low), max=float(high))
    return w.op("Clip", x, low, high)


def activated(w: Writer, x: ir.Value, prefix: str = "") -> ir.Value:
    name, a, b = (w.old[prefix + part] for part in ("activation", "alpha", "beta"))

    def times_a() -> ir.Value:
        return x if a == 1 else w.op("Mul", x, a)

    match name:
        case "identity":
            return x
        case "relu":
            return w.op("Relu", x)
        case "clip":
            return clipped(w, x, a, b)
        case "leaky_relu":
            return w.op("LeakyRelu", x, alpha=a)
        case "hard_sigmoid" | "hard_swish":
            gate = w.op("HardSigmoid", x, alpha=a, beta=b)
            return gate if name == "hard_sigmoid" else w.op("Mul", x, gate)
        case "sigmoid" | "silu":
            gate = w.op("Sigmoid", times_a())
            return gate if name == "sigmoid" else w.op("Mul", x, gate)
        case "gelu":
            gate = w.op("Erf", times_a())
        case _:
            factor = w.op("Add", w.op("Mul", w.op("Mul", x, x), b), a)
            gate = w.op("Tanh", w.op("Mul", x, factor))
    return w.op("Mul", w.op("Mul", x, 0.5), w.op("Add", gate, 1.0))
