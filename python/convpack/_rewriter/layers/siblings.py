"""Joins the linear layers that read one tensor, such as Q, K and V, into one product."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, first_input, is_standard
from convpack._rewriter.format.steps import LARGEST_SETTING, MOST_ELEMENTS, Step
from convpack._rewriter.layers.activation import find_activation
from convpack._rewriter.layers.layer import Layer, Scope

# Each part then starts on 16 bytes.
_ALIGNMENT = 8


def is_gate(scope: Scope, product: ir.Node, y: ir.Value) -> bool:
    """Whether an activation of its result y multiplies a sibling's, so that it should wait."""
    found = find_activation(y, _graph.rank(y) or 0, scope.is_free)
    gate = found[1][-1].outputs[0] if found else None
    gating = gate and scope.next_node(gate)
    if (
        not gating
        or not is_standard(gating, "Mul")
        or (_graph.static_dims(y)[-1] or 1) % _ALIGNMENT
    ):
        return False
    other = _graph.present_inputs(gating)[gating.inputs[0] is gate].producer()
    if other is not None and is_standard(other, "Add"):
        computed = [x for x in _graph.present_inputs(other) if not _graph.is_constant(x)]
        other = computed[0].producer() if len(computed) == 1 else None
    if other is None or not is_standard(other, "MatMul", "Gemm"):
        return False
    return other is not product and first_input(other) is first_input(product)


def join_siblings(layers: Sequence[Layer]) -> list[Layer]:
    families: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        families[_family(layer) or layer].append(layer)
    return [
        layer
        for family in families.values()
        for layer in ([_joined(family)] if len(family) > 1 and _fits(family) else family)
    ]


def _product(layer: Layer) -> Step:
    return next(iter(layer.outputs.values()))


def _weights(step: Step) -> Array:
    weights: Array = step["w"].data
    return weights.T if step.get("transposed") else weights


def _family(layer: Layer) -> Hashable | None:
    (y, step), *_ = layer.outputs.items()
    if step.kind != "matmul" or step.program or step["x"] not in layer.inputs:
        return None
    if y.is_graph_output() or _weights(step).shape[1] % _ALIGNMENT or step.type.is_grid:
        return None
    if step["w"].type.dtype not in _graph.FLOAT_TYPES or len(layer.nodes[0].inputs) < 2:
        return None
    return layer.inputs[step["x"]], y.graph, step.type, step["w"].type, step.get("in")


def _fits(family: Sequence[Layer]) -> bool:
    weights = [_weights(_product(layer)) for layer in family]
    return (
        len({len(each) for each in weights}) == 1
        and sum(each.shape[1] for each in weights) <= LARGEST_SETTING
        and sum(each.size for each in weights) <= MOST_ELEMENTS
    )


def _joined(family: Sequence[Layer]) -> Layer:
    first, parts = family[0], list(map(_product, family))
    scope, widths = first.scope, [_weights(part).shape[1] for part in parts]
    layer = Layer(scope, first.anchor)
    layer.nodes = [node for each in family for node in each.nodes]
    layer.place = first.nodes[-1]
    x = layer.read(first.inputs[parts[0]["x"]])
    settings = {"x": x, "w": scope.constant(np.concatenate(list(map(_weights, parts)), axis=1))}
    for name, default in (("scale", 1), ("bias", 0)):
        if any(part.get(name) for part in parts):
            rows = [part[name].data if part.get(name) else default for part in parts]
            settings[name] = scope.floats(np.concatenate(list(map(np.resize, rows, widths))))
    settings |= {"in": parts[0]["in"]} if parts[0].get("in") else {}
    whole = Step("matmul", parts[0].type, settings, name=layer.name)
    whole.dims = (*parts[0].dims[:-1], sum(widths))
    whole.result = "+".join(y.name or "" for each in family for y in each.outputs)
    start = 0
    for each, width in zip(family, widths, strict=True):
        bounds = {"axis": len(whole.dims) - 1, "start": start, "end": start + width, "step": 1}
        layer.outputs |= {y: layer.step("slice", y, x=whole, **bounds) for y in each.outputs}
        start += width
    return layer
