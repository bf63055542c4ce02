"""Lowers convpack nodes to a half type, with casts where they meet the rest of the model."""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused, is_quantized, operator_of
from convpack._operators.base import is_table
from convpack._report import Report

# Those that were left still go to fp16, which is where the time is.
_CONVOLUTIONS = ("Conv", "ConvTranspose")

# These follow into fp16 when all that they read is fp16 already. Sums, exponentials
# and divisions stay in fp32, where they cannot overflow. Only Flatten follows into bf16,
# which ONNX Runtime's CPU provider cannot compute in.
_FOLLOW_ALL_INPUTS = {"Add", "Sub", "Mul", "Max", "Min", "Concat", "Clip", "PRelu"}
_FOLLOW_ALL_INPUTS |= {*_CONVOLUTIONS, "Gemm", "MatMul"}
_FOLLOW_FIRST_INPUT = {
    *("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "MaxPool", "Identity"),
    *("GlobalAveragePool", "AveragePool", "Resize"),
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"),
}


def can_lower(model: ir.Model, target: ir.DataType) -> bool:
    standard = _CONVOLUTIONS if target == ir.DataType.FLOAT16 else ()
    return any(
        node.outputs[0].dtype in {*_graph.FLOAT_TYPES} - {target}
        for node in model.graph.all_nodes()
        if (is_fused(node) and not is_quantized(node)) or _graph.is_standard(node, *standard)
    )


def fits(value: ir.Value | None, target: ir.DataType) -> bool:
    """Whether it is no constant that would overflow."""
    array = _graph.constant(value)
    if array is None:
        return True
    with np.errstate(over="ignore"):
        lowered = array.astype(target.numpy())
    return bool(np.array_equal(np.isfinite(lowered), np.isfinite(array)))


def lower_precision(model: ir.Model, target: ir.DataType, report: Report) -> None:
    editor = _graph.Editor(model)
    for graph in list(model.graphs()):
        _Lowering(graph, target, editor, report).run()


class _Lowering:
    def __init__(
        self, graph: ir.Graph, target: ir.DataType, editor: _graph.Editor, report: Report
    ) -> None:
        self._graph, self._target, self._editor, self._report = graph, target, editor, report
        self._suffix = f"/{target.short_name()}"
        self._lowered_inputs: dict[ir.Node, list[int]] = {}
        self._twins: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        for node in self._graph:
            if inputs := self._inputs_to_lower(node):
                self._lowered_inputs[node] = inputs
        for node, inputs in self._lowered_inputs.items():
            for index in inputs:
                value = node.inputs[index]
                if value is not None and value.dtype != self._target:
                    node.replace_input_with(index, self._twin(value, node))
            for output in node.outputs:
                self._lower_output(output)

    def _inputs_to_lower(self, node: ir.Node) -> list[int]:
        dtype = node.outputs[0].dtype if node.outputs else None
        if dtype == self._target or dtype not in _graph.FLOAT_TYPES or is_quantized(node):
            return []
        if is_fused(node):
            names = operator_of(node).input_names()
            inputs = [i for i, name in enumerate(names) if not is_table(name)]
            if all(fits(node.inputs[index], self._target) for index in inputs):
                return inputs
            self._report.warnings.append(
                f"node {node.name!r} keeps its type, because its weights overflow the lower one"
            )
            return []
        if node.domain != "" or (self._target != ir.DataType.FLOAT16 and node.op_type != "Flatten"):
            return []
        if node.op_type in _FOLLOW_ALL_INPUTS:
            inputs = [i for i, value in enumerate(node.inputs) if value is not None]
        elif node.op_type in _FOLLOW_FIRST_INPUT:
            inputs = [0]
        else:
            return []
        values = [value for i in inputs if (value := node.inputs[i]) is not None]
        computed = [value for value in values if not _graph.is_constant(value)]
        follows = computed and all(value.producer() in self._lowered_inputs for value in computed)
        follows = follows or node.op_type in _CONVOLUTIONS
        return inputs if follows and all(fits(x, self._target) for x in values) else []

    def _lower_output(self, value: ir.Value) -> None:
        if value.dtype not in _graph.FLOAT_TYPES:
            return
        readers = [
            use
            for use in value.uses()
            if use.idx not in self._lowered_inputs.get(use.node, ())
            and not _graph.is_standard(use.node, "Shape")
        ]
        self._editor.divert(value, self._suffix, readers, "Cast", to=value.dtype)
        value.type = ir.TensorType(self._target)

    def _twin(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in self._twins:
            name = f"{value.name}{self._suffix}"
            if (array := _graph.constant(value)) is not None:
                twin = self._editor.initializer(
                    self._graph, name, array.astype(self._target.numpy())
                )
            else:
                name = self._editor.name(name)
                cast = self._editor.node(
                    "Cast", [value], name, self._target, value.shape, to=self._target
                )
                self._graph.insert_before(reader, cast)
                twin = cast.outputs[0]
            self._twins[value] = twin
        return self._twins[value]
