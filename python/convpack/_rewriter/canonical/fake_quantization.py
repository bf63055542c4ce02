"""Brings what quantization-aware training exports to the form that a static quantizer writes.

Q is a QuantizeLinear, and DQ a DequantizeLinear. No value changes:

    Q -> Clip                      becomes  Clip -> Q
    constant -> DQ -> Transpose    becomes  constant -> DQ
    DQ -> MaxPool -> product       becomes  DQ -> MaxPool -> Q -> DQ -> product

Weights that were floats become floats again where the layer's input is not quantized.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.canonical.origins import ORIGIN, origin_of
from convpack._rewriter.format.steps import FLOAT, Type
from convpack._rewriter.layers.grids import Dequantized, grid_of, note_grid
from convpack._rewriter.shifts.movement import data_ports

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def straighten(model: ir.Model, allowed: Callable[[ir.Node], bool]) -> bool:
    """Of a model that has been folded. Gives whether it changed anything."""
    if not any(is_standard(node, "DequantizeLinear") for node in model.graph.all_nodes()):
        return False
    editor, before = _graph.Editor(model), list(model.graph.all_nodes())
    for node in filter(allowed, before):
        source = first_input(node).producer() if node.inputs and node.inputs[0] else None
        if source is not None and allowed(source):
            if is_standard(node, "Clip"):
                _clip_before_rounding(source, node, editor)
            elif is_standard(node, "Transpose", *_RESHAPES):
                _move_weights(node, editor)

    grids: dict[ir.Value, Type] = {}
    feeding = _feeding_quantized_products(model, allowed)
    for node in list(model.graph.all_nodes()):
        note_grid(node, grids)
        if node in feeding and _selects(node) and first_input(node) in grids:
            grid = grids[first_input(node)]
            grids[_round_again(node, grid, editor)] = grid
        elif _has_quantized_weights(node) and allowed(node) and first_input(node) not in grids:
            _restore_floats(node, editor)
    _graph.remove_unused(model.graph.all_nodes())
    return list(model.graph.all_nodes()) != before


def _replace(old: ir.Node, nodes: Sequence[ir.Node]) -> None:
    assert old.graph is not None
    old.graph.insert_before(old, nodes[:-1])
    _graph.replace_node(old, nodes[-1])


def _like(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **more: Any) -> ir.Node:
    """A node to take its place."""
    return ir.node(op_type, inputs, more, outputs=[_graph.twin(node.outputs[0])], name=node.name)


def _clip_before_rounding(quantizer: ir.Node, clip: ir.Node, editor: _graph.Editor) -> None:
    """Exporters narrow a range so, such as to 7 bits."""
    grid = grid_of(quantizer, "QuantizeLinear")
    bounds = [_graph.operand(clip, 1, "min", -np.inf), _graph.operand(clip, 2, "max", np.inf)]
    if grid is None or grid.scale is None or _graph.sole_consumer(first_input(clip)) is not clip:
        return
    numbers = [(b.item() - grid.zero) * grid.scale for b in bounds if b is not None and b.size == 1]
    if len(numbers) < 2:
        return
    x, name = first_input(quantizer), clip.outputs[0].name
    limits = [editor.initializer(clip.graph, f"{name}/bound", np.array(n, "f")) for n in numbers]
    floats = editor.node("Clip", [x, *limits], editor.name(f"{name}/clipped"), FLOAT, x.shape)
    rounding = _like(clip, "QuantizeLinear", [*floats.outputs, *quantizer.inputs[1:]])
    rounding.attributes.update(quantizer.attributes)
    floats.name, rounding.name = clip.name, quantizer.name
    _replace(clip, [floats, rounding])


def _move_weights(move: ir.Node, editor: _graph.Editor) -> None:
    weights, dims = Dequantized.of(first_input(move)), _graph.static_dims(move.outputs[0])
    shape = [size for size in dims if size is not None]
    if weights is None or math.prod(shape) != weights.integers.size or len(shape) < len(dims):
        return
    integers, axis = weights.integers, int(np.argmax([*weights.scale.shape, 0]))
    if move.op_type == "Transpose":
        order = list(attribute(move, "perm") or range(integers.ndim)[::-1])
        integers, places = integers.transpose(order), [i for i, a in enumerate(order) if a == axis]
    else:
        start = math.prod(integers.shape[:axis]), weights.scale.size
        places = [i for i, size in enumerate(shape) if (math.prod(shape[:i]), size) == start]
        integers = integers.reshape(shape)
    source = first_input(move).producer()
    if source is None or (weights.scale.size > 1 and not places):
        return
    stored = first_input(source)
    moved = editor.initializer(move.graph, f"{stored.name}/moved", integers)
    if ORIGIN in stored.meta:
        moved.meta[ORIGIN] = origin_of(move, moved, [stored.meta[ORIGIN]])
    per_axis = {"axis": places[0]} if weights.scale.size > 1 else {}
    _replace(move, [_like(move, "DequantizeLinear", [moved, *source.inputs[1:]], **per_axis)])


def _has_quantized_weights(node: ir.Node) -> bool:
    return is_standard(node, *_PRODUCTS) and Dequantized.of(node.inputs[1]) is not None


def _selects(node: ir.Node) -> bool:
    """Whether each of its results is one of its input's values, or zero."""
    if is_standard(node, "Resize"):
        is_inside = attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
        return bool(is_inside and attribute(node, "mode", "nearest") == "nearest")
    return is_standard(node, "MaxPool", "GlobalMaxPool", "Relu") and node.outputs[0].dtype == FLOAT


def _feeding_quantized_products(
    model: ir.Model, allowed: Callable[[ir.Node], bool]
) -> set[ir.Node]:
    """The nodes whose values reach such a product unchanged."""
    found: set[ir.Node] = set()
    for node in filter(allowed, reversed(list(model.graph.all_nodes()))):
        readers = (reader for value in node.outputs for reader in value.consumers())
        passes_on = _selects(node) or bool(data_ports(node))
        if _has_quantized_weights(node) or (passes_on and any(r in found for r in readers)):
            found.add(node)
    return found


def _round_again(node: ir.Node, grid: Type, editor: _graph.Editor) -> ir.Value:
    """Gives the value that takes the place of its result."""
    assert node.graph is not None
    y = node.outputs[0]
    numbers: list[Array] = [np.array(grid.scale, "f"), np.array(grid.zero, grid.dtype.numpy())]
    operands = [editor.initializer(node.graph, f"{y.name}/grid", array) for array in numbers]
    same, y.name = _graph.twin(y), editor.name(f"{y.name}/selected")
    y.replace_all_uses_with(same, replace_graph_outputs=True)
    name = editor.name(f"{same.name}/rounded")
    there = editor.node("QuantizeLinear", [y, *operands], name, grid.dtype, y.shape)
    name = editor.name(f"{name}/DequantizeLinear")
    back = ir.node("DequantizeLinear", [*there.outputs, *operands], outputs=[same], name=name)
    node.graph.insert_after(node, [there, back])
    return same


def _restore_floats(product: ir.Node, editor: _graph.Editor) -> None:
    value = _graph.present_inputs(product)[1]
    weights, source = Dequantized.of(value), value.producer()
    if weights and source and ORIGIN in first_input(source).meta:
        floats = editor.initializer(product.graph, f"{value.name}/floats", weights.floats())
        product.replace_input_with(1, floats)
