"""Writes ONNX Runtime's own norms, activations and attentions in the nodes that they stand for.

The layers then find them as in any other model, and can move a residual or a bias out of them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute
from convpack._rewriter.canonical.shapes import dims_of
from convpack._rewriter.function.body import BOOL, FLOAT, Body
from convpack._rewriter.instructions import INSTRUCTIONS

Inputs = Sequence[ir.Value | None]
Results = dict[int, ir.Value]
"""By the index of the node's output."""

_PADDING = [None] * 10


class _Left(Exception):
    pass


class Expander:
    """The new nodes all have the old one's name, by which the user can skip them."""

    def __init__(self, model: ir.Model, allowed: Callable[[ir.Node], bool]) -> None:
        self._opset, self._allowed = model.opset_imports[""], allowed
        self._editor = _graph.Editor(model)

    def __call__(self, node: ir.Node) -> bool:
        """Puts other nodes after it, and removes it, if it can."""
        if (
            node.domain != "com.microsoft"
            or node.op_type not in _WRITERS
            or not self._allowed(node)
        ):
            return False
        inputs = _graph.present_inputs(node)
        if any(x.dtype is None or x.shape is None for x in inputs):
            return False
        if not inputs or node.inputs[0] is None or inputs[0].dtype not in _graph.FLOAT_TYPES:
            return False
        body = Body(self._opset, self._editor.name(f"{node.name}/expanded") + ".")
        body.types |= {x: x.dtype for x in inputs if x.dtype}
        used = {i for i, y in enumerate(node.outputs) if y.uses() or y.is_graph_output()}
        try:
            results = _WRITERS[node.op_type](body, node, [*node.inputs, *_PADDING])
        except _Left:
            results = {}
        assert node.graph is not None
        if not results or not used <= results.keys():
            for new in body.nodes:
                for index in range(len(new.inputs)):
                    new.replace_input_with(index, None)
            return False
        for new in body.nodes:
            new.name = node.name
        node.graph.insert_after(node, body.nodes)
        for index in used:
            old, y = node.outputs[index], results[index]
            y.name, y.type = old.name, old.type
            old.replace_all_uses_with(y, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        return True


def _given(value: ir.Value | None) -> ir.Value:
    if value is None:
        raise _Left
    return value


def _sum(body: Body, x: ir.Value | None, *addends: ir.Value | None) -> ir.Value:
    x = _given(x)
    for addend in filter(None, addends):
        x = body.op("Add", x, addend)
    return x


def _skip_norm(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    is_rms = "Simplified" in node.op_type
    x, skip, *constants, bias = inputs[: 4 if is_rms else 5]
    total = _sum(body, x, bias, skip)
    options = {"axis": -1, "epsilon": attribute(node, "epsilon", 1e-12)}
    y = body.op(node.op_type.removeprefix("Skip"), total, *filter(None, constants), **options)
    return {0: y, 3: total}


def _group_norm(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    x, gamma, beta, skip, bias = inputs[:5]
    groups, is_last = attribute(node, "groups", 0), attribute(node, "channels_last", 1)
    if _graph.rank(_given(x)) != 4 or groups < 1 or (skip is not None and not is_last):
        raise _Left
    if skip is not None and _graph.rank(skip) == 2:
        skip = body.reshape(skip, [0, 1, 1, -1])
    total = _sum(body, x, bias, skip)
    y = body.cast(body.op("Transpose", total, perm=[0, 3, 1, 2]) if is_last else total, FLOAT)
    ones, zeros = (body.array(np.full(groups, n, np.float32)) for n in (1, 0))
    options = {"epsilon": attribute(node, "epsilon", 1e-5)}
    normal = body.op(
        "InstanceNormalization", body.reshape(y, [0, groups, -1]), ones, zeros, **options
    )
    scale, offset = (body.reshape(body.cast(_given(c), FLOAT), [-1, 1, 1]) for c in (gamma, beta))
    y = INSTRUCTIONS["affine"].write(body, body.op("Reshape", normal, body.shape(y)), scale, offset)
    if attribute(node, "activation", 0):
        y = INSTRUCTIONS["silu"].write(body, y, 1.0)
    y = body.cast(y, body.types[total])
    y = body.op("Transpose", y, perm=[0, 2, 3, 1]) if is_last else y
    return {0: y} if skip is None else {0: y, 1: total}


def _gelu(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    x, root = _sum(body, *inputs), math.sqrt(2 / math.pi)
    if node.op_type == "FastGelu":
        return {0: INSTRUCTIONS["gelu_tanh"].write(body, x, root, 0.044715 * root)}
    if node.op_type == "QuickGelu":
        return {0: INSTRUCTIONS["silu"].write(body, x, attribute(node, "alpha", 1.702))}
    if node.op_type != "BiasSplitGelu":
        return {0: INSTRUCTIONS["gelu"].write(body, x, math.sqrt(0.5))}
    value, gate = body.split(x, -1, [_size(inputs[1], 0) // 2] * 2)
    return {0: body.op("Mul", value, INSTRUCTIONS["gelu"].write(body, gate, math.sqrt(0.5)))}


def _matmul(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    factors = []
    for name, x in zip("AB", map(_given, inputs[:2]), strict=True):
        rank = _graph.rank(x) or 0
        if attribute(node, f"transBatch{name}") or rank < 2:
            raise _Left
        order = [*range(rank - 2), rank - 1, rank - 2]
        factors.append(
            body.op("Transpose", x, perm=order) if attribute(node, f"trans{name}") else x
        )
    return {0: body.scaled(body.op("MatMul", *factors), attribute(node, "alpha", 1.0))}


def _size(value: ir.Value | None, axis: int) -> int:
    dims = _graph.static_dims(_given(value))
    size = dims[axis] if -len(dims) <= axis < len(dims) else None
    if not size:
        raise _Left
    return size


def _projected_attention(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    x, weights, bias, mask, past, addend, *others = inputs
    if past or any(others) or attribute(node, "do_rotary"):
        raise _Left
    widths = list(attribute(node, "qkv_hidden_sizes") or [_size(weights, 1) // 3] * 3)
    parts = body.split(_sum(body, body.op("MatMul", x, _given(weights)), bias), 2, widths)
    return {0: _attend(body, node, parts, widths, mask, addend)}


def _multi_head_attention(body: Body, node: ir.Node, inputs: Inputs) -> Results:
    q, k, v, bias, mask, addend, *others = inputs
    ranks = [None if x is None else _graph.rank(x) for x in (q, k, v)]
    is_causal = attribute(node, "unidirectional")
    # With other lengths, runtimes differ on where the diagonal starts.
    if any(others) or (is_causal and k and dims_of(_given(q))[1:2] != dims_of(k)[1:2]):
        raise _Left
    if ranks == [3, 3, 3]:
        parts = [_given(x) for x in (q, k, v)]
        widths = [_size(x, 2) for x in parts]
    elif ranks in ([5, None, None], [3, 5, None]):
        packed, count = _given(k or q), 2 if k else 3
        cuts = body.split(packed, 3, [1] * count)
        widths = [_size(packed, 2) * _size(packed, 4)] * 3
        parts = [_given(q), *(body.reshape(cut, [0, 0, widths[0]]) for cut in cuts)][-3:]
    else:
        raise _Left
    if bias is not None:
        parts = [_sum(body, *pair) for pair in zip(parts, body.split(bias, 0, widths), strict=True)]
    return {0: _attend(body, node, parts, widths, mask, addend)}


def _attend(
    body: Body,
    node: ir.Node,
    parts: Sequence[ir.Value],
    widths: Sequence[int],
    mask: ir.Value | None,
    addend: ir.Value | None,
) -> ir.Value:
    """Of Q, K and V as batch, tokens and channels."""
    heads, dtype = attribute(node, "num_heads", 0), body.types[parts[0]]
    if heads < 1 or len(widths) != 3 or any(width % heads for width in widths):
        raise _Left
    q, k, v = (
        body.op("Transpose", body.reshape(x, [0, 0, heads, width // heads]), perm=order)
        for x, width, order in zip(
            parts, widths, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True
        )
    )
    # In fp32, which keeps the scale's digits.
    scores = body.op("MatMul", body.cast(q, FLOAT), body.cast(k, FLOAT))
    scores = body.scaled(scores, attribute(node, "scale") or (widths[0] // heads) ** -0.5)
    if mask is not None:
        if _graph.rank(mask) not in (2, 3) or _graph.static_dims(mask)[-1] == 1:
            raise _Left
        keeps = body.op("Less", body.array(np.zeros((), np.int32)), mask, gives=BOOL)
        keeps = (
            body.reshape(keeps, [0, 1, 1, -1]) if _graph.rank(mask) == 2 else _lifted(body, keeps)
        )
        choices = (body.number(n, FLOAT) for n in (0, attribute(node, "mask_filter_value", -1e4)))
        scores = body.op("Add", scores, body.op("Where", keeps, *choices, gives=FLOAT))
    if addend is not None:
        scores = body.op("Add", scores, body.cast(addend, FLOAT))
    if attribute(node, "unidirectional"):
        if mask is not None or body.opset < 14:
            raise _Left
        length, one = body.slice(body.shape(q), 0, 2, 3), ir.tensor(np.ones(1, bool))
        ones = body.op("ConstantOfShape", body.ints([length, length]), gives=BOOL, value=one)
        lowest = body.number(-math.inf, FLOAT)
        scores = body.op("Where", body.op("Trilu", ones, upper=0), scores, lowest, gives=FLOAT)
    y = body.op("MatMul", body.cast(body.op("Softmax", scores, axis=3), dtype), v)
    return body.reshape(body.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, widths[2]])


def _lifted(body: Body, x: ir.Value) -> ir.Value:
    """With an axis for the heads."""
    if body.opset < 13:
        return body.op("Unsqueeze", x, axes=[1])
    return body.op("Unsqueeze", x, body.ints([1]))


_WRITERS: dict[str, Callable[[Body, ir.Node, Inputs], Results]] = {
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("GroupNorm", "SkipGroupNorm"), _group_norm),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSplitGelu"), _gelu),
    "BiasAdd": lambda body, node, inputs: {0: _sum(body, *inputs)},
    "FusedMatMul": _matmul,
    "Attention": _projected_attention,
    "MultiHeadAttention": _multi_head_attention,
}
