"""Gives every convpack node its definition, so that the model runs without the library."""

import hashlib

import onnx_ir as ir

from support.opset1 import is_fused, operator_of
from support.opset1.base import DOMAIN, DOMAIN_VERSION, Operator
from support.opset1.body import Body
from support.opset1.integers import Quantized

_IR_VERSION_WITH_OVERLOADS = 10
_GUARD_DOMAIN = "convpack.guard"


def remove_functions(model: ir.Model) -> None:
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]


def embed_functions(model: ir.Model) -> None:
    """Replace the model's convpack functions with one for each variant that its nodes use."""
    remove_functions(model)
    opset = model.opset_imports[""]
    for node in filter(is_fused, model.graph.all_nodes()):
        operator, dtype = operator_of(node), node.outputs[0].dtype
        assert dtype is not None
        node.overload = hashlib.sha256(f"{operator} {dtype.name}".encode()).hexdigest()[:12]
        if (DOMAIN, node.op_type, "") not in model.functions:
            model.functions[DOMAIN, node.op_type, ""] = _guard(operator)
        if node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = _function(operator, dtype, opset, node.overload)
        model.opset_imports[DOMAIN] = DOMAIN_VERSION
        model.ir_version = max(model.ir_version, _IR_VERSION_WITH_OVERLOADS)


def _function(operator: Operator, dtype: ir.DataType, opset: int, overload: str) -> ir.Function:
    body = Body(opset)
    parameters = {name: ir.Value(name=name) for name in operator.input_names()}
    if dtype == ir.DataType.FLOAT and not isinstance(operator, Quantized):
        y = operator.define(body, parameters)
    else:
        y = operator.from_floats(
            body, operator.define(body, operator.in_floats(body, parameters)), dtype
        )
    graph = ir.Graph(list(parameters.values()), [y], nodes=body.nodes, opset_imports={"": opset})
    # The body has the attributes' values built in, but must declare those that its nodes carry.
    declared = [ir.Attr(found.name, found.type, None) for found in operator.attributes()]
    return ir.Function(DOMAIN, type(operator).__name__, overload, graph=graph, attributes=declared)


def _guard(operator: Operator) -> ir.Function:
    """A function that nothing calls, and that no runtime can run.

    TensorRT's parser ignores overloads and gives every node the first function of its name. With
    this one first, it refuses the model instead of computing the wrong thing.
    """
    inputs = [ir.Value(name=name) for name in operator.input_names()]
    node = ir.node("NeedsConvpack", inputs, domain=_GUARD_DOMAIN, outputs=[ir.Value(name="y")])
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={_GUARD_DOMAIN: 1})
    return ir.Function(DOMAIN, type(operator).__name__, graph=graph, attributes=[])
