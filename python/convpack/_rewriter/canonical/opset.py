"""One opset, no functions of the model's own, and a name for everything."""

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _graph
from convpack._errors import ConvpackError, first_line
from convpack._rewriter.format.nodes import DOMAIN

OLDEST_OPSET = 9
"""That the functions can be written in."""

_STEPS_AND_MODES = 11
"""From this opset, Resize has attributes for what it always did before."""


def normalized(model: ir.Model, opset: int) -> ir.Model:
    """A copy of the model, converted if its opset is older than `opset`."""
    model = model.clone()
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs. From IR 4 that would make them overridable.
        passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline_functions(model)
    if model.opset_imports.setdefault("", opset) < opset:
        model = _converted(model, opset)
    editor = _graph.Editor(model)
    for node in model.graph.all_nodes():
        node.name = node.name or editor.name(
            "_".join([node.op_type, *(y.name or "" for y in node.outputs[:1])])
        )
    passes.NameFixPass()(model)
    return model


def _inline_functions(model: ir.Model) -> None:
    own = [function for function in model.functions.values() if function.domain != DOMAIN]
    for function in own:
        for domain, version in list(function.opset_imports.items()):
            wanted = model.opset_imports.setdefault(domain, version)
            nodes = (node for node in function.all_nodes() if node.domain == domain)
            if wanted != version and any(_changed(node, version, wanted) for node in nodes):
                raise ConvpackError(
                    f"the model's function {function.name!r} is in opset {version}, in which its "
                    f"operators differ from those of the model's opset {wanted}"
                )
            function.opset_imports[domain] = wanted
    if own:
        passes.InlinePass(criteria=lambda function: function.domain != DOMAIN)(model)


def _changed(node: ir.Node, *versions: int) -> bool:
    """Most new versions of an operator only take more types, or more settings."""
    try:
        schemas = [onnx.defs.get_schema(node.op_type, n, node.domain) for n in versions]
    except onnx.defs.SchemaError:
        return onnx.defs.has(node.op_type, node.domain)
    own, wanted = schemas
    defaults = [{name: a.default_value for name, a in each.attributes.items()} for each in schemas]
    return (
        any(defaults[1].get(name) != default for name, default in defaults[0].items())
        or any(a.required and name not in own.attributes for name, a in wanted.attributes.items())
        or not wanted.min_input <= len(node.inputs) <= wanted.max_input
    )


def _converted(model: ir.Model, opset: int) -> ir.Model:
    found = model.opset_imports[""]
    roundings = {}
    for node in model.graph.all_nodes():
        if _graph.is_standard(node, "Resize", "Upsample") and found < _STEPS_AND_MODES <= opset:
            roundings[node.outputs[0].name] = old_nearest_mode(node) or "floor"
        if _graph.is_standard(node, "Pad") and _graph.attribute(node, "mode") in (
            "edge",
            "reflect",
        ):
            node.attributes.pop("value", None)  # The converter would keep it.
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except Exception as error:
        raise ConvpackError(
            f"this rewrite needs opset {opset}, and the model's opset {found} cannot be converted "
            f"({first_line(error)}): export it again with a newer one"
        ) from error
    converted = ir.from_proto(proto)
    for node in converted.graph.all_nodes():
        # Some releases of the converter leave these at the newer defaults.
        if _graph.is_standard(node, "Resize") and node.outputs[0].name in roundings:
            _graph.set_attribute(node, "coordinate_transformation_mode", "asymmetric")
            _graph.set_attribute(node, "nearest_mode", roundings[node.outputs[0].name])
    for attribute in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
        setattr(converted, attribute, getattr(model, attribute))
    converted.metadata_props.update(model.metadata_props)
    edges = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    for new in (*converted.graph.inputs, *converted.graph.outputs):
        if (old := edges.get(new.name)) is not None:
            new.type, new.shape = old.type, old.shape
            new.metadata_props.update(old.metadata_props)
    return converted


def old_nearest_mode(node: ir.Node) -> str | None:
    """Before opset 11, ONNX Runtime rounds up on an axis that shrinks. None if the axes differ."""
    given = _graph.input_at(node, 1)
    tensor = None if given is None else ir.convenience.get_const_tensor(given)
    scales = [] if tensor is None else tensor.numpy().tolist()
    if min(scales, default=1) >= 1:
        return "floor"
    return "ceil" if max(scales) <= 1 else None
