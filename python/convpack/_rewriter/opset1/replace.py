"""Replaces every released node of a model."""

from collections.abc import Iterable

import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack._errors import ConvpackError
from convpack._rewriter.opset1 import floats, integers
from convpack._rewriter.opset1.grids import Grids
from convpack._rewriter.opset1.node import DOMAIN, OPERATORS, Released
from convpack._rewriter.opset1.writer import FLOAT, Writer

_GIVE_FLOATS = ("Dequantize", "IntegerConvToFloat")
_OLDEST_OPSET = 9


def to_standard_nodes(model: ir.Model) -> bool:
    """Change the model in place, for either target. Returns whether it held any released node."""
    if any(map(_is_released, (n for f in model.functions.values() for n in f.all_nodes()))):
        passes.InlinePass(criteria=lambda function: function.domain != DOMAIN)(model)
    nodes = list(model.graph.all_nodes())
    released = {node: Released(node) for node in nodes if _is_released(node)}
    if not released:
        return False
    if (version := model.opset_imports.get(DOMAIN, 1)) != 1:
        raise ConvpackError(f"this release does not know version {version} of convpack's operators")

    # With no standard node, a model for TensorRT needs no standard opset.
    opset = model.opset_imports.setdefault("", model.opset_imports.get("ai.onnx", 21))
    grids, names = Grids(nodes, released), _names(model)
    unneeded: list[ir.Value] = []
    for node in released:
        old = Released(node)  # Its inputs have been replaced by now.
        w = Writer(old, _operator_type(model, old), opset, names)
        w.require_opset(_OLDEST_OPSET)
        if node.op_type in floats.READERS:
            y = floats.READERS[node.op_type](w)
        else:
            y = integers.READERS[node.op_type](w, grids)
        w.finish(y, FLOAT if node.op_type in _GIVE_FLOATS else w.dtype)
        grids.follow(old.output, w.nodes[-1].outputs[0])
        unneeded += [*old.inputs.values(), w.nodes[-1].outputs[0]]
    _remove_unused(unneeded)

    for key in [key for key in model.functions if key[0] == DOMAIN and key[1] in OPERATORS]:
        del model.functions[key]
    if not any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(DOMAIN, None)
    return True


def _is_released(node: ir.Node) -> bool:
    return node.domain == DOMAIN and not node.op_type.startswith("Region")


def _names(model: ir.Model) -> set[str | None]:
    names: set[str | None] = set()
    for graph in model.graphs():
        names.update(graph.initializers, (value.name for value in graph.inputs))
        for node in graph:
            names.update([node.name], (value.name for value in node.outputs))
    return names


def _operator_type(model: ir.Model, old: Released) -> ir.DataType:
    op_type = old.node.op_type
    typed = [old.inputs.get("sample") or old.inputs["x"]]
    typed += [] if op_type in _GIVE_FLOATS else [old.output]
    if all(value.dtype is None for value in typed):
        # Some tools drop the stored types. All earlier nodes are standard by now.
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    dtype = next((value.dtype for value in typed if value.dtype is not None), None)
    if dtype is None:
        raise old.error("the type of its input is unknown")
    allowed = floats.TYPES if op_type in floats.READERS else integers.RANGES
    old.require(dtype in allowed, f"it does not take {dtype.name.lower()}")
    return dtype


def _remove_unused(values: Iterable[ir.Value]) -> None:
    """The packed constants, and the Transposes that have cancelled."""
    for value in dict.fromkeys(values):
        graph, node = value.graph, value.producer()
        if graph is None or value.uses() or value.is_graph_output() or value.is_graph_input():
            continue
        if node is None:
            graph.initializers.pop(value.name or "", None)
        elif node.graph and node.domain == "" and node.op_type in ("Transpose", "Constant"):
            graph.remove(node, safe=True)
