"""Brings a quantized model to the one form that the translation reads: QDQ, with each operator in
floats between a DequantizeLinear and a QuantizeLinear."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph

_MICROSOFT = "com.microsoft"
_ELEMENTWISE = ("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu")
_POOLS = ("QLinearGlobalAveragePool", "QLinearAveragePool")

Inputs = Sequence[ir.Value | None]


def least_opset(model: ir.Model) -> int:
    """13 has a scale for each filter. Before 21, 4 and 16 bits need Microsoft's Q and DQ."""
    nodes = list(model.graph.all_nodes())
    if any(map(_is_microsofts_rounding, nodes)):
        return 21
    return 13 * any(_graph.is_standard(node, "QuantizeLinear", "QLinearConv") for node in nodes)


def _is_microsofts_rounding(node: ir.Node) -> bool:
    return node.domain == _MICROSOFT and node.op_type in ("QuantizeLinear", "DequantizeLinear")


def standardize_roundings(model: ir.Model) -> None:
    """For a model that has its `least_opset`."""
    for node in filter(_is_microsofts_rounding, model.graph.all_nodes()):
        node.domain, node.version = "", None


def expand_operators(model: ir.Model, allowed: Callable[[ir.Node], bool]) -> bool:
    """Only where that leads to a rewrite: on a CPU, the QOperator form is the faster one."""
    nodes = list(filter(allowed, model.graph.all_nodes()))
    if not any(map(_is_usable_conv, nodes)):
        return False
    editor = _graph.Editor(model)
    for node in nodes:
        _Expansion(node, editor).run()
    return True


def _is_usable_conv(node: ir.Node) -> bool:
    if not _graph.is_standard(node, "QLinearConv"):
        return False
    x_scale, x_zero, weights, scale, zero, y_scale, y_zero, *bias = map(
        _graph.constant, node.inputs[1:]
    )
    if x_zero is None or y_zero is None or any(a is None for a in (x_scale, scale, y_scale, *bias)):
        return False
    if weights is None or zero is None or weights.ndim > 4 or zero.size not in (1, len(weights)):
        return False
    centred = weights.reshape(len(weights), -1).astype(np.int16) - zero.reshape(-1, 1)
    return bool(np.all((centred >= -128) & (centred < 128)))


def _only_selects(node: ir.Node) -> bool:
    """Whether each result is one of the integers that it reads."""
    if _graph.is_standard(node, "Resize"):
        crops = _graph.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return _graph.attribute(node, "mode", "nearest") == "nearest" and not crops
    return _graph.is_standard(node, "MaxPool") and len(node.outputs) == 1


def _is_plain_softmax(node: ir.Node) -> bool:
    """ONNX Runtime's kernel drops the fraction of 1 / scale, and in int8 it can wrap around."""
    scale, zero = (_graph.constant(_graph.input_at(node, index)) for index in (3, 4))
    if scale is None or zero is None:
        return False
    return bool(zero.dtype == np.uint8 and not np.any(1 / scale % 1))


class _Expansion:
    def __init__(self, node: ir.Node, editor: _graph.Editor) -> None:
        self._node, self._editor = node, editor
        self._new: list[ir.Node] = []

    def run(self) -> None:
        node, inputs = self._node, (*self._node.inputs, None, None, None)
        attributes = {name: found.value for name, found in node.attributes.items()}
        if _is_usable_conv(node):
            operands: list[ir.Value | None]
            operands = [self._floats(inputs[:3]), self._floats(inputs[3:6], axis=0)]
            operands += [] if inputs[8] is None else [self._bias(inputs[8], inputs[1], inputs[4])]
            self._replace("Conv", operands, attributes, inputs[6:8])
        elif _only_selects(node):
            source = inputs[0].producer() if inputs[0] is not None else None
            if (
                source is not None
                and _graph.is_standard(source, "QuantizeLinear")
                and _graph.is_per_tensor(source)
            ):
                grid = source.inputs[1:]
                operands = [self._floats((inputs[0], *grid)), *node.inputs[1:]]
                self._replace(node.op_type, operands, attributes, grid)
        elif (node.domain, node.op_type) == (_MICROSOFT, "QLinearSoftmax") and _is_plain_softmax(
            node
        ):
            self._expand_softmax(self._floats(inputs[:3]), inputs[3:5])
        elif node.domain == _MICROSOFT and not attributes.pop("channels_last", 0):
            self._expand_microsofts(inputs, attributes)

    def _expand_softmax(self, x: ir.Value, grid: Inputs) -> None:
        node, floats = self._node, ir.DataType.FLOAT
        if _graph.attribute(node, "opset", 13) >= 13:
            return self._replace("Softmax", [x], {"axis": _graph.attribute(node, "axis", -1)}, grid)
        rows = self._add("Flatten", [x], floats, axis=_graph.attribute(node, "axis", 1))
        results = self._add("Softmax", [rows], floats), self._add("Shape", [x], ir.DataType.INT64)
        self._replace("Reshape", results, {}, grid)

    def _expand_microsofts(self, inputs: Inputs, attributes: dict[str, object]) -> None:
        kind = self._node.op_type
        if kind in (*_ELEMENTWISE, *_POOLS):
            end = 6 if kind in ("QLinearAdd", "QLinearMul") else 3
            starts, grid = range(0, end, 3), inputs[end : end + 2]
        elif kind == "QLinearConcat":
            starts, grid = range(2, len(self._node.inputs), 3), inputs[:2]
        elif kind == "QGemm" and attributes.get("alpha", 1.0) == 1:
            starts, grid = range(1), inputs[7:9]
        else:
            return
        # Without a zero point, the result's type would be lost.
        if grid[1] is None or (
            kind == "QGemm" and any(_graph.constant(x) is None for x in inputs[1:5:3])
        ):
            return
        operands = [self._floats(inputs[start : start + 3]) for start in starts]
        if kind == "QGemm":
            operands.append(self._floats(inputs[3:6], axis=0 if attributes.get("transB") else 1))
            operands += (
                [] if inputs[6] is None else [self._bias(inputs[6], inputs[1], inputs[4], axis=-1)]
            )
        self._replace(kind.removeprefix("QLinear").removeprefix("Q"), operands, attributes, grid)

    def _add(
        self, op_type: str, inputs: Inputs, dtype: ir.DataType | None, **attributes: object
    ) -> ir.Value:
        name = self._editor.name(f"{self._node.outputs[0].name}/{op_type}")
        present: list[Any] = list(inputs)
        while present[-1] is None:
            present.pop()
        self._new.append(self._editor.node(op_type, present, name, dtype, None, **attributes))
        return self._new[-1].outputs[0]

    def _floats(self, inputs: Inputs, axis: int | None = None) -> ir.Value:
        scale = _graph.constant(inputs[1])
        per_axis = (
            {"axis": axis} if axis is not None and scale is not None and scale.size > 1 else {}
        )
        return self._add("DequantizeLinear", inputs, ir.DataType.FLOAT, **per_axis)

    def _bias(self, bias: ir.Value, *scales: ir.Value | None, axis: int = 0) -> ir.Value:
        product = np.multiply(*(np.asarray(_graph.constant(scale)) for scale in scales))
        scale = self._editor.initializer(
            self._node.graph, f"{bias.name}/scale", np.squeeze(product)
        )
        return self._floats((bias, scale), axis)

    def _replace(
        self, op_type: str, operands: Inputs, attributes: dict[str, object], grid: Inputs
    ) -> None:
        node, old = self._node, self._node.outputs[0]
        assert node.graph is not None
        floats = self._add(op_type, operands, ir.DataType.FLOAT, **attributes)
        new = self._add("QuantizeLinear", (floats, *grid), old.dtype)
        node.graph.insert_before(node, self._new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        new.name, self._new[-2].name = old.name, node.name
