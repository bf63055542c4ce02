"""A layer as two small models: the user's nodes, and the region that stands for them."""

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.format.nodes import draft
from convpack._rewriter.join import join
from convpack._rewriter.layers.grids import Dequantized
from convpack._rewriter.layers.layer import Layer
from convpack._rewriter.verify.inline import runnable


class Snippet:
    """Both models have the same inputs, and integers go in and come out as floats."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._nodes = layer, _with_their_operands(layer)
        computed = {value for node in self._nodes for value in node.outputs}
        read = [value for node in self._nodes for value in _graph.present_inputs(node)]
        self.outputs = [value for value in layer.outputs if value.name]
        self.inputs = [
            value
            for value in dict.fromkeys([*layer.inputs.values(), *read])
            if value not in computed and not _graph.is_constant(value)
        ]

    def before(self) -> ir.Model:
        graph, copies = self._start()
        for node in self._nodes:
            for value in _graph.present_inputs(node):
                if value not in copies:
                    copies[value] = ir.val(value.name, const_value=value.const_value)
                    graph.register_initializer(copies[value])
            outputs = [ir.val(value.name, value.dtype) for value in node.outputs]
            copies.update(zip(node.outputs, outputs, strict=True))
            inputs = [None if value is None else copies[value] for value in node.inputs]
            attributes = list(node.attributes.values())
            graph.append(ir.Node("", node.op_type, inputs, attributes, outputs=outputs))
        return self._finish(graph, copies)

    def after(self) -> ir.Model:
        graph, copies = self._start()
        region = join([self._layer], self.outputs)
        outputs = [ir.val(value.name, value.dtype) for value in region.outputs]
        graph.append(draft(region.steps, [copies[x] for x in region.inputs], outputs, "region"))
        return runnable(
            self._finish(graph, copies | dict(zip(region.outputs, outputs, strict=True)))
        )

    def _start(self) -> tuple[ir.Graph, dict[ir.Value, ir.Value]]:
        graph = ir.Graph(
            [], [], nodes=[], opset_imports={"": self._layer.scope.opset}, name="layer"
        )
        copies = {}
        for value in self.inputs:
            given = copies[value] = ir.val(value.name, ir.DataType.FLOAT)
            graph.inputs.append(given)
            if value.dtype not in (*_graph.FLOAT_TYPES, None):
                copies[value] = _converted(graph, given, value.dtype)
        return graph, copies

    def _finish(self, graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Model:
        graph.outputs.extend(_converted(graph, copies[y], ir.DataType.FLOAT) for y in self.outputs)
        return ir.Model(graph, ir_version=10)


def _converted(graph: ir.Graph, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    y = ir.val(f"{x.name}/convpack.converted", dtype)
    if not {x.dtype, dtype} & {*_graph.PACKED_TYPES}:
        graph.append(ir.node("Cast", [x], {"to": dtype or 0}, outputs=[y]))
        return y
    # Older runtimes cannot cast four bits.
    one = ir.node("Constant", [], {"value_float": 1.0}, outputs=[ir.val(f"{y.name}/one")])
    is_packing = dtype != ir.DataType.FLOAT
    kind, attributes = (
        ("QuantizeLinear", {"output_dtype": dtype or 0}) if is_packing else ("DequantizeLinear", {})
    )
    graph.extend([one, ir.node(kind, [x, one.outputs[0]], attributes, outputs=[y])])
    return y


def _with_their_operands(layer: Layer) -> list[ir.Node]:
    """Its nodes, and before each those that compute its sizes and its weights."""
    done: dict[ir.Node, None] = {}
    pending = layer.nodes[::-1]
    while pending:
        node = pending[-1]
        operands = [] if _graph.reads_sizes(node) else _graph.present_inputs(node)
        missing = [
            source
            for value in operands
            if (source := value.producer()) is not None and source not in done
            if (value in layer.scope.sizes and value not in layer.inputs.values())
            or Dequantized.of(value)
        ]
        if missing:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)
