"""Brings a quantized model to the one form that the rules read: QDQ, with each operator in floats
between a DequantizeLinear and a QuantizeLinear."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._rules.match import Allowed
from convpack._rules.quantized import signed_weights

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


def expand_operators(model: ir.Model, allowed: Allowed) -> bool:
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
    return x_zero.dtype == y_zero.dtype and signed_weights(weights, zero) is not None


class _Expansion:
    def __init__(self, node: ir.Node, editor: _graph.Editor) -> None:
        self._node, self._editor = node, editor
        self._new: list[ir.Node] = []

    def run(self) -> None:
        node, inputs = self._node, (*self._node.inputs, None, None, None)
        attributes = {name: found.value for name, found in node.attributes.items()}
        if _is_usable_conv(node):
            operands = [self._floats(inputs[:3]), self._floats(inputs[3:6], axis=0)]
            operands += [] if inputs[8] is None else [self._bias(inputs[8], inputs[1], inputs[4])]
            self._replace("Conv", operands, attributes, inputs[6:8])
        elif _graph.is_standard(node, "MaxPool") and len(node.outputs) == 1:
            source = inputs[0].producer() if inputs[0] is not None else None
            if (
                source is not None
                and _graph.is_standard(source, "QuantizeLinear")
                and _graph.is_per_tensor(source)
            ):
                grid = source.inputs[1:]
                self._replace("MaxPool", [self._floats((inputs[0], *grid))], attributes, grid)
        elif node.domain == _MICROSOFT and not attributes.pop("channels_last", 0):
            self._expand_microsofts(inputs, attributes)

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
        present = [value for value in inputs if value is not None]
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


def prefer_unsigned(model: ir.Model) -> None:
    """Turn int8 tensors into uint8 ones, if some have their zero at -128, as after a ReLU.

    The values stay the same. But then zeros pad those tensors, which Hopper's copy engine can do.
    """
    quantizers = [
        node
        for node in model.graph.all_nodes()
        if _graph.is_standard(node, "QuantizeLinear") and _is_signed(node)
    ]
    readers = [use.node for node in quantizers for use in node.outputs[0].uses()]
    others = (
        node for node in model.graph.all_nodes() if _graph.is_standard(node, "DequantizeLinear")
    )
    computed = {
        node
        for node in others
        if _is_signed(node) and not _graph.is_constant(_graph.present_inputs(node)[0])
    }
    # A convolution needs one type on both sides, so it is all of them or none.
    if set(readers) != computed or any(node.outputs[0].is_graph_output() for node in quantizers):
        return
    if not any(np.all(_graph.constant(node.inputs[2]) == -128) for node in quantizers):
        return
    editor = _graph.Editor(model)
    for node in (*quantizers, *readers):
        zero = _graph.present_inputs(node)[2]
        shifted = (np.asarray(_graph.constant(zero), np.int16) + 128).astype(np.uint8)
        node.replace_input_with(2, editor.initializer(node.graph, f"{zero.name}/unsigned", shifted))
        if node.op_type == "QuantizeLinear":
            node.attributes.pop("output_dtype", None)
            node.outputs[0].dtype = ir.DataType.UINT8
            node.outputs[0].name = editor.name(f"{node.outputs[0].name}/unsigned")


def _is_signed(node: ir.Node) -> bool:
    zero = _graph.constant(_graph.input_at(node, 2))
    return zero is not None and zero.dtype == np.int8
