"""Counts the multiplications in convolutions, matrix products, attention and recurrent layers."""

import math
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from convpack import _graph

KnownShapes = Mapping[str, Sequence[int | None]]
"""By the names of values, where they say more than the model's own."""

_WEIGHTS_INPUT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_WEIGHTS_INPUT |= {"DeformConv": 1, "FusedConv": 1}
_MATRIX_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul")


def count_products(nodes: Iterable[ir.Node], shapes: KnownShapes) -> int:
    """An open size counts as 1, and the body of a loop counts once."""
    return sum(_products(node, shapes) for node in nodes)


def _products(node: ir.Node, shapes: KnownShapes) -> int:
    def dims(value: ir.Value | None) -> list[int]:
        known = () if value is None else shapes.get(value.name or "") or _graph.static_dims(value)
        return [size or 1 for size in known]

    kind, x = node.op_type, dims(_graph.input_at(node, 0))
    y = dims(node.outputs[0]) if node.outputs else []
    if kind in _WEIGHTS_INPUT:
        weights = dims(_graph.input_at(node, _WEIGHTS_INPUT[kind]))
        return math.prod([*(x if kind == "ConvTranspose" else y or weights[:1]), *weights[1:]])
    if _graph.is_standard(node, *_MATRIX_PRODUCTS):
        return math.prod([*y, *(x[-2:][:1] if _graph.attribute(node, "transA") else x[-1:])])
    if _graph.is_standard(node, "LSTM", "GRU", "RNN"):
        return math.prod(x[:2]) * sum(math.prod(dims(w)) for w in node.inputs[1:3])
    if _graph.is_standard(node, "Attention"):
        return (math.prod(x) + math.prod(y)) * math.prod(dims(node.inputs[1])[-2:-1])
    if _graph.is_standard(node, "Einsum") and len(node.inputs) > 1:
        terms = _graph.attribute(node, "equation", "").replace(" ", "").split("->")[0].split(",")
        sizes: dict[str, int] = {}
        for term, value in zip(terms, node.inputs, strict=False):
            own = dims(value)
            # Axes under an ellipsis are named by their distance from its end.
            unnamed = "".join(map(chr, range(len(own) - len(term) + 3)))[::-1]
            for letter, size in zip(term.replace("...", unnamed), own, strict=False):
                sizes[letter] = max(size, sizes.get(letter, 1))
        return math.prod(sizes.values())
    if node.domain == "":
        return 0
    # Of another domain's operator, assume that each row of its input meets each of its matrices.
    constants = filter(_graph.is_constant, _graph.present_inputs(node)[1:])
    return math.prod(x[:-1]) * sum(math.prod(dims(w)) for w in constants if len(dims(w)) > 1)
