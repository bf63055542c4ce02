"""Attention, written out or as one node.

    product(Q, K) -> [scale, bias, mask, Reshape] -> softmax -> [NaN to 0] -> product with V

The products are MatMuls or Einsums, with their factors in any order.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, extent, extents_of
from convpack._rewriter.format.steps import Instruction, Step
from convpack._rewriter.layers.affine import affine_of
from convpack._rewriter.layers.arrangement import RESHAPES, Arrangement, is_rearrangement, order_of
from convpack._rewriter.layers.factors import equation_of, in_order_of
from convpack._rewriter.layers.grids import known_floats
from convpack._rewriter.layers.layer import (
    Layer,
    NoMatch,
    Scope,
    Unsupported,
    require_float,
    require_rank,
)
from convpack._rewriter.layers.programs import fits_half
from convpack._rewriter.layers.scores import Operand, Scores, number_of, placed
from convpack._rewriter.layers.shaped import Shaped, inverse, require_extents
from convpack._rewriter.layers.softmax import find_softmax
from convpack._rewriter.layers.views import rearranged

_MOST_AXES, _LONGEST_CHAIN = 6, 10
_PRODUCTS, _CASTS = ("MatMul", "Einsum"), ("Cast", "CastLike")


def translate_written_attention(layer: Layer, node: ir.Node) -> None:
    """From the node at which a softmax is found."""
    try:
        _written(layer, node)
    except Unsupported as error:
        raise NoMatch from error


def _written(layer: Layer, node: ir.Node) -> None:
    scope, softmax = layer.scope, find_softmax(layer.scope, node)
    if softmax.is_log or softmax.axes != (len(require_extents(softmax.x)) - 1,):
        raise NoMatch
    after = _weighing(scope, softmax.nodes[-1].outputs[0])
    before = next(_scoring(scope, softmax.x, _LONGEST_CHAIN), None)
    layer.nodes = [*(before or ()), *softmax.nodes, *after]
    if before is None or not scope.is_closed(layer.nodes):
        raise NoMatch

    equation, shape = equation_of(before[0]), require_extents(before[0].outputs[0])
    scores, values = Scores(layer, shape[:-2], shape[-2:]), _graph.present_inputs(before[0])
    if equation.result[-2] not in equation.x:
        equation, values = equation.swapped(), values[::-1]
    batch, rows, columns = equation.result[:-2], equation.result[-2], equation.result[-1]
    q = _factor(scores, values[0], equation.x, batch + rows + equation.depth, scales=True)
    is_whole = q.tensor.shape[:-2] == scores.frame
    k = _factor(scores, values[1], equation.y, batch + columns + equation.depth, True, is_whole)
    for previous, each in itertools.pairwise(before):
        _apply(scores, each, previous.outputs[0])

    order = list(range(len(scores.frame) + 2))
    for each in after[:-1]:
        if each.op_type == "Transpose":
            order = [order[axis] for axis in order_of(each)]
        elif each.op_type in RESHAPES:
            if order != sorted(order):
                raise NoMatch
            scores.reframe(require_extents(each.outputs[0]))
            order = list(range(len(scores.frame) + 2))
    equation, values = equation_of(after[-1]), _graph.present_inputs(after[-1])
    if values[0] is not (after[:-1] or softmax.nodes)[-1].outputs[0]:
        equation, values = equation.swapped(), values[::-1]
    letters = "".join(equation.x[axis] for axis in inverse(order))
    if equation.depth != letters[-1] or len(equation.columns) != 1 or letters[-2] in equation.y:
        raise NoMatch
    wanted = letters[:-2] + equation.depth + equation.columns
    v = _factor(scores, values[1], equation.y, wanted, False, is_whole)

    zeroes = any(each.op_type == "IsNaN" for each in after)
    result = _attention(scores, q, k, v, after[-1].outputs[0], zeroes, before[0].outputs[0].dtype)
    y = in_order_of(result, letters[:-1] + equation.columns, equation.result)
    layer.outputs = {after[-1].outputs[0]: y.step}


def _scoring(scope: Scope, value: ir.Value, room: int) -> Iterator[list[ir.Node]]:
    """Each run of nodes from a product of queries and keys to this value."""
    node = value.producer()
    if node is None or not room or not scope.is_free(node) or value.dtype not in _graph.FLOAT_TYPES:
        return
    if node.op_type in _PRODUCTS:
        if _pairs_rows(node):
            yield [node]
        return
    ports = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}.get(node.op_type, (0,))
    if node.op_type in ("Add", "Mul", "Where", "Sub", "Div", *_CASTS, *RESHAPES):
        for x in (_graph.present_inputs(node)[port] for port in ports):
            if scope.next_reader(x) is node:
                yield from ([*nodes, node] for nodes in _scoring(scope, x, room - 1))


def _pairs_rows(product: ir.Node) -> bool:
    try:
        equation = equation_of(product)
    except Unsupported:
        return False
    last, (x, y) = equation.result[-2:], _graph.present_inputs(product)
    if len(last) < 2 or len(equation.depth) != 1 or set(last) & set(equation.batch):
        return False
    is_paired = (last[0] in equation.x) != (last[1] in equation.x)
    keys = y if last[1] in equation.y else x
    return is_paired and (known_floats(keys) is None or _graph.rank(keys) != 2)


def _weighing(scope: Scope, weights: ir.Value) -> list[ir.Node]:
    """The nodes from a softmax's result to its product with the values."""
    nodes: list[ir.Node] = []
    while len(nodes) < _LONGEST_CHAIN:
        readers = scope.readers(weights)
        tests = [node for node in readers if node.op_type == "IsNaN"]
        node = next((node for node in readers if node not in tests), None)
        if node is None or not all(map(scope.is_free, readers)):
            break
        if tests:
            is_choice = node.op_type == "Where" and node.inputs[0] is tests[0].outputs[0]
            if not is_choice or number_of(node.inputs[1]) != 0 or node.inputs[2] is not weights:
                break
        elif node.op_type in _PRODUCTS and len(set(node.inputs)) == 2:
            return [*nodes, node]
        elif node.inputs[0] is not weights or node.op_type not in (*_CASTS, "Transpose", *RESHAPES):
            break
        nodes += [*tests[:1], node]
        weights = node.outputs[0]
        require_float(weights)
    raise NoMatch


def _apply(scores: Scores, node: ir.Node, x: ir.Value) -> None:
    if node.op_type in RESHAPES:
        scores.reframe(require_extents(node.outputs[0]))
    if node.op_type in (*_CASTS, *RESHAPES):
        return
    others = [value for value in _graph.present_inputs(node) if value is not x]
    if len(others) != len(node.inputs) - 1:
        raise NoMatch
    array = known_floats(others[-1])
    if node.op_type == "Add":
        scores.add(others[0])
    elif array is None or (node.op_type == "Where" and array.size > 1):
        raise NoMatch
    elif node.op_type == "Where":
        scores.mask(others[0], node.inputs[1] is x, float(array.item()))
    elif node.op_type == "Sub":
        scores.add_constant(-array.astype(np.float64))
    else:
        with np.errstate(divide="ignore"):
            scores.multiply(array.astype(np.float64) ** (1 if node.op_type == "Mul" else -1))


def _factor(
    scores: Scores, value: ir.Value, letters: str, wanted: str, scales: bool, ungroups: bool = False
) -> Operand:
    """Q, K or V, with its axes in the wanted order, from as few views as possible."""
    layer, shape = scores.layer, require_extents(value)
    require_float(value)
    if not set(letters) <= set(wanted):
        raise NoMatch
    order = [letters.index(a) for a in wanted if a in letters]
    target = tuple(shape[letters.index(a)] if a in letters else ONE for a in wanted)
    chain = _views_and_scales(layer, value, scales)
    sources = [*(x for x, _, _ in chain), value]
    start = next((i for i, (_, _, factor) in enumerate(chain) if factor), len(chain))
    scores.scale *= math.prod(factor or 1 for _, _, factor in chain)

    def views_from(index: int) -> list[ir.Node]:
        return [node for _, node, factor in chain[index:] if not factor]

    def is_in_order(index: int) -> bool:
        source = Arrangement.of(require_extents(sources[index]))
        return source.after(views_from(index)).transposed(order).keeps_order

    def take(index: int) -> None:
        layer.borrow([node for _, node, _ in chain[index:]])

    repeat = sources[0].producer()
    if (
        ungroups
        and repeat is not None
        and is_standard(repeat, "Expand")
        and layer.scope.allowed(repeat)
        and repeat.graph is layer.anchor.graph
        and layer.scope.has_sizes_of(repeat)
        and is_in_order(0)
        and target[:-2] == scores.frame
    ):
        once, frame = Shaped.read(layer, first_input(repeat)), require_extents(sources[0])
        if once.shape[-2:] == frame[-2:] == target[-2:] and len(frame) <= _MOST_AXES:
            take(0)
            layer.borrow([repeat])
            return Operand(once, frame[:-2])
    plain = next(filter(is_in_order, range(start, -1, -1)), None)
    if plain is not None and (order != sorted(order) or start < len(chain)):
        take(plain)
        x = Shaped.read(layer, sources[plain])
        if sum(not size.fixed for size in target) < 2 or set(target) <= {*x.shape, ONE}:
            return Operand(x.reshaped(target), scores.frame)
        start = plain
    if order != sorted(order) and chain and chain[-1][1].op_type == "Transpose":
        start = min(start, len(chain) - 1)
    take(start)
    step = layer.read(sources[start])
    for source, node, factor in chain[start:]:
        layer.shaped_like[source] = step
        step = step if factor else rearranged(layer, node, step)
    return Operand(Shaped(step, shape).transposed(order).reshaped(target), scores.frame)


def _views_and_scales(
    layer: Layer, value: ir.Value, scales: bool
) -> list[tuple[ir.Value, ir.Node, float | None]]:
    """The nodes that lead to the value, each with what it reads and any factor."""
    scope, chain = layer.scope, list[tuple[ir.Value, ir.Node, float | None]]()
    while (node := value.producer()) and node.graph is layer.anchor.graph:
        scales = scales and scope.is_free(node) and scope.next_reader(value) is not None
        x, factor = None, None
        if is_rearrangement(node) and scope.allowed(node) and scope.has_sizes_of(node):
            x = first_input(node)
        elif scales and is_standard(node, "Mul", "Div"):
            for each in _graph.present_inputs(node):
                affine = affine_of(node, each)
                if affine and isinstance(affine.scale, float) and affine.scale > 0:
                    x, factor = each, affine.scale
        if x is None or extents_of(x) is None or len(chain) == _LONGEST_CHAIN:
            break
        chain.insert(0, (x, node, factor))
        value = x
    return chain


def _attention(
    scores: Scores,
    q: Operand,
    k: Operand,
    v: Operand,
    y: ir.Value,
    zeroes: bool,
    dtype: ir.DataType | None,
) -> Shaped:
    """With the scores' last frame. `dtype` is the one in which the model holds them."""
    layer, known = scores.layer, [q.tensor, k.tensor, v.tensor]
    frame = max([scores.frame, *scores.frames, k.frame, v.frame], key=len)
    require_rank(len(frame) + 2, *range(2, _MOST_AXES + 1))
    queries, keys, values = (placed(x, frame, known, is_full=True) for x in (q, k, v))
    for pair in ((queries.shape[-1], keys.shape[-1]), (keys.shape[-2], values.shape[-2])):
        if ONE in pair and pair != (ONE, ONE):
            raise Unsupported("it broadcasts an axis that it sums over")
    for factor in (placed(x, frame, known, is_full=False) for x in scores.factors):
        program = [Instruction("mul", (queries.step, factor.step))]
        queries = queries.with_step(
            Step("map", queries.step.type, program=program, name=layer.name)
        )
    settings = scores.settings(frame, known) | {"nan_to_zero": 1 if zeroes else None}
    step = layer.step("attention", y, x=queries.step, k=keys.step, v=values.step, **settings)
    if dtype == ir.DataType.FLOAT16 and _fits_half(step):
        step.settings["in"] = "f16"
    last = (scores.lengths[0], values.shape[-1])
    if frame == scores.frame:
        return Shaped.of(step, (*frame, *last))
    # Each frame has the same elements, which the values may not add to.
    if any(a not in (b, ONE) for a, b in zip(values.shape, frame, strict=False)):
        raise NoMatch
    return Shaped.of(step, (*frame, *last)).reshaped((*scores.frame, *last), *known)


def _fits_half(step: Step) -> bool:
    bias = step.get("bias")
    if bias and bias.kind != "constant" and bias.type.dtype != ir.DataType.FLOAT16:
        return False
    numbers = [step["scale"], step.get("fill", 0.0), bias.data if bias else 0.0]
    return all(fits_half(np.asarray(each, np.float32)) for each in numbers)


def translate_attention(layer: Layer, node: ir.Node) -> None:
    if any(node.inputs[4:]) or any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
        raise Unsupported("it keeps a cache, or the model reads its scores")
    known = {"scale", "is_causal", "q_num_heads", "kv_num_heads", "softmax_precision"}
    known |= {"qk_matmul_output_mode"}
    defaults = {"softcap": 0.0, "left_window_size": -1, "right_window_size": -1}
    if any(
        a.value != defaults.get(name) for name, a in node.attributes.items() if name not in known
    ):
        raise Unsupported("there is no kernel for its cap or its window")
    heads = [attribute(node, f"{name}_num_heads") for name in ("q", "kv", "kv")]
    q, k, v = (by_heads(layer, x, count) for x, count in zip(node.inputs, heads, strict=False))
    (batch, own, rows, depth), shared = q.shape, k.shape[1]
    if not own.fixed or not shared.fixed or own.fixed % shared.fixed or v.shape[1] != shared:
        raise Unsupported("its heads are open, or do not fit together")
    if not depth.fixed and attribute(node, "scale") is None:
        raise Unsupported("its scale depends on an open size")
    scores = Scores(layer, (batch, own), (rows, k.shape[2]))
    scores.scale = attribute(node, "scale") or (depth.fixed or 1) ** -0.5
    mask = _graph.input_at(node, 3)
    if mask is not None:
        sizes = {_graph.static_dims(mask)[-1:][0] if mask.shape else 1, k.shape[2].fixed} - {None}
        if len(sizes) > 1:
            raise Unsupported("its mask does not cover its keys")
        try:
            is_truth = mask.dtype == ir.DataType.BOOL
            scores.mask(mask, True, -math.inf) if is_truth else scores.add(mask)
        except NoMatch as error:
            raise Unsupported("its mask does not fit its scores") from error
    scores.is_causal |= bool(attribute(node, "is_causal", 0))
    operands = [Operand(x, scores.frame) for x in (q, k, v)]
    if shared not in (own, ONE):
        frame = (batch, shared, own / shared)
        operands[1:] = [
            Operand(x.reshaped((*x.shape[:2], ONE, *x.shape[2:])), frame) for x in (k, v)
        ]
    y = node.outputs[0]
    result = _attention(scores, operands[0], operands[1], operands[2], y, mask is not None, y.dtype)
    result.step.was_one_node = result.step.kind == "attention"
    if _graph.rank(first_input(node)) == 3:
        result = result.transposed([0, 2, 1, 3]).reshaped((batch, rows, own * v.shape[3]))
    layer.outputs[y] = result.step


def by_heads(layer: Layer, value: ir.Value | None, heads: int | None) -> Shaped:
    """As batch, heads, tokens and channels, from that or from batch, tokens and all channels."""
    assert value is not None
    require_float(value)
    x = Shaped.read(layer, value)
    if require_rank(len(x.shape), 3, 4) == 4:
        return x
    if not heads or heads < 0 or not (depth := x.shape[2] / extent(heads)).fixed:
        raise Unsupported("its channels are open, or do not fit its heads")
    return x.reshaped((*x.shape[:2], extent(heads), depth)).transposed([0, 2, 1, 3])
