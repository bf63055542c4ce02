"""Copies a few nodes into a model of their own."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from convpack import _graph


def isolate(nodes: Sequence[ir.Node], opset_imports: Mapping[str, int]) -> ir.Model:
    """Its inputs are what the nodes read from elsewhere, and its output is the last node's."""
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(opset_imports), name="snippet")
    copies: dict[ir.Value | None, ir.Value | None] = {None: None}
    for node in nodes:
        for value in _graph.present_inputs(node):
            if value in copies:
                continue
            copy = copies[value] = ir.val(value.name, value.dtype, value.shape)
            if _graph.is_constant(value):
                copy.const_value = value.const_value
                graph.register_initializer(copy)
            else:
                graph.inputs.append(copy)
        outputs = [ir.val(value.name, value.dtype) for value in node.outputs]
        copies.update(zip(node.outputs, outputs, strict=True))
        inputs = [copies[value] for value in node.inputs]
        attributes = list(node.attributes.values())
        graph.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
    graph.outputs.append(graph[-1].outputs[0])
    return ir.Model(graph, ir_version=10)
