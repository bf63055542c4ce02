"""Converts between a model for ONNX Runtime and one for TensorRT's parser."""

import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused
from convpack._operators.base import DOMAIN, DOMAIN_VERSION
from convpack._operators.functions import remove_functions

_PLUGIN_ATTRIBUTES = {"plugin_namespace": DOMAIN, "plugin_version": str(DOMAIN_VERSION)}

# TensorRT fuses plain convolutions well, and a plugin between its layers can cost more than it
# saves. These are what it lacks.
OPERATORS_WORTH_A_PLUGIN = ("Shift", "ShiftConv")


def has_plugin_nodes(model: ir.Model) -> bool:
    nodes = filter(is_fused, model.graph.all_nodes())
    return any(_PLUGIN_ATTRIBUTES.keys() & node.attributes.keys() for node in nodes)


def to_plugin_nodes(model: ir.Model) -> None:
    """Up to TensorRT 10.6 a function wins over a plugin, so the model keeps none."""
    remove_functions(model)
    for node in filter(is_fused, model.graph.all_nodes()):
        node.overload = ""
        for name, value in _PLUGIN_ATTRIBUTES.items():
            _graph.set_attribute(node, name, value)


def from_plugin_nodes(model: ir.Model) -> ir.Model:
    """A copy whose nodes are ready to get their functions again."""
    model = model.clone()
    for node in filter(is_fused, model.graph.all_nodes()):
        for name, value in _PLUGIN_ATTRIBUTES.items():
            # Any other version stays, to be refused as an unknown attribute.
            if _graph.attribute(node, name) == value:
                del node.attributes[name]
    return model
