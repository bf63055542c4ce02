"""Tensors inside one layer that another needs all the same, most often only for their sizes."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from convpack._rewriter.canonical.extents import extents_of
from convpack._rewriter.format.steps import Step, in_order
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.layers.shaped import Shaped, size_among


def hidden_values(layers: Iterable[Layer]) -> dict[ir.Value, Layer]:
    """With the layer that hides each."""
    inner = {y: layer for layer in layers for node in layer.nodes for y in node.outputs}
    given = {value for layer in layers for value in layer.outputs}
    return {value: layer for value, layer in inner.items() if value not in given}


def measure_sources(layer: Layer, hidden: dict[ir.Value, Layer]) -> None:
    """Take each size of a hidden tensor from one that it is computed from, where that tells it."""
    if hidden.keys().isdisjoint(layer.inputs.values()):
        return
    for step in in_order(layer.outputs.values()):
        value = layer.inputs.get(step["x"]) if step.kind == "dim" else None
        extents = extents_of(value) if value in hidden and value is not None else None
        if value is None or extents is None:
            continue
        sources = [Shaped.read(layer, x) for x in _sources(value, hidden[value])]
        if isinstance(size := size_among(extents[step["axis"]], sources), Step):
            step.kind, step.settings = size.kind, size.settings
    layer.drop_unread_inputs()


def _sources(value: ir.Value, layer: Layer) -> Sequence[ir.Value]:
    read, found = set(layer.inputs.values()), [value]
    for each in found:
        if (node := each.producer()) is not None and node in layer.nodes:
            found += [x for x in node.inputs if x is not None and x not in found]
    return [x for x in found[1:] if x in read and extents_of(x) is not None]
