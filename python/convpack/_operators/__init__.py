"""The operators of the `convpack` domain: their attributes, and what each computes."""

import onnx_ir as ir

from convpack._operators.base import DOMAIN, Operator
from convpack._operators.batch_norm import BatchNormAct
from convpack._operators.conv import ConvBiasAct
from convpack._operators.pools import GlobalPool, WindowPool

OPERATORS: dict[str, type[Operator]] = {
    operator.__name__: operator for operator in (ConvBiasAct, BatchNormAct, WindowPool, GlobalPool)
}


def is_fused(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS[node.op_type].from_node(node)
