"""Region nodes.

While the passes run, a region is a *draft*: a node with only its real inputs, whose steps are in
memory. `written` gives the form that a runtime loads, and `read_regions` goes the other way.
"""

import json
import re
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._rewriter.format.steps import Step, ranks
from convpack._rewriter.format.text import MalformedSteps, read_steps, step_names, write_steps
from convpack._rewriter.format.weights import (
    FLAT_TYPES,
    constants_by_flat,
    fill_constants,
    flat_tensor,
)
from convpack._rewriter.function.steps import FunctionWriter

DOMAIN, DOMAIN_VERSION = "convpack", 1
OPERATOR = "Region1"
MOST_OPERATORS = 256

_NAMES_KEY = "convpack.step_names"
_STEPS_KEY = "convpack.steps"
_PLUGIN_ATTRIBUTES = {"plugin_namespace": DOMAIN, "plugin_version": str(DOMAIN_VERSION)}
_IR_VERSION_WITH_NODE_METADATA = 10


def is_region(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN


def is_draft(node: ir.Node) -> bool:
    return _STEPS_KEY in node.meta


def regions(model: ir.Model) -> list[ir.Node]:
    return list(filter(is_region, model.graph.all_nodes()))


def draft(
    steps: list[Step], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], name: str | None
) -> ir.Node:
    node = ir.Node(DOMAIN, OPERATOR, inputs, outputs=outputs, name=name)
    node.meta[_STEPS_KEY] = steps
    return node


def steps_of(node: ir.Node) -> list[Step]:
    """Of a draft or of a stored region, for either runtime. Each has its user's node's name."""
    steps: list[Step] | None = node.meta.get(_STEPS_KEY)
    if steps is not None:
        return steps
    allowed = {"steps", *_PLUGIN_ATTRIBUTES, *(f"weights_{name}" for name in FLAT_TYPES)}
    if not re.fullmatch(f"{OPERATOR}(_[0-9]+)?", node.op_type) or node.attributes.keys() - allowed:
        raise ConvpackError("the model holds convpack operators that this release does not know")
    try:
        steps = read_steps(str(_graph.attribute(node, "steps", "")))
        fill_constants(steps, _stored_weights(node))
        kinds = [step.kind for step in steps]
        edges = kinds.count("input"), kinds.count("output")
        if edges != (len(_real_inputs(node)), len(node.outputs)):
            raise MalformedSteps("its steps and the node differ in their inputs or outputs")
    except (MalformedSteps, KeyError, ValueError) as error:
        raise ConvpackError(f"region {node.name!r} is damaged: {error}") from error
    for step, name in zip(steps, _stored_names(node), strict=False):
        step.name = str(name)
    return steps


def _stored_names(node: ir.Node) -> list[object]:
    """They only serve messages, so a tool that dropped or spoilt them does no harm."""
    try:
        return list(json.loads(node.metadata_props.get(_NAMES_KEY, "[]")))
    except (ValueError, TypeError):
        return []


def is_plugin(node: ir.Node) -> bool:
    return is_region(node) and "plugin_version" in node.attributes


def _real_inputs(node: ir.Node) -> list[ir.Value]:
    inputs = node.inputs if is_plugin(node) else node.inputs[len(FLAT_TYPES) :]
    return [value for value in inputs if value is not None]


def _stored_weights(node: ir.Node) -> dict[ir.DataType, Array]:
    flats = {}
    for index, (name, dtype) in enumerate(FLAT_TYPES.items()):
        if not is_plugin(node):
            array = _graph.constant(_graph.input_at(node, index))
        else:
            words = _graph.attribute(node, f"weights_{name}")
            array = None if words is None else words.numpy().view(dtype.numpy())
        if array is not None and array.dtype == dtype.numpy():
            flats[dtype] = array
    return flats


def read_regions(model: ir.Model) -> None:
    """Turn the stored regions into drafts."""
    if model.opset_imports.get(DOMAIN, DOMAIN_VERSION) > DOMAIN_VERSION:
        raise ConvpackError("the model holds convpack operators that this release does not know")
    for node in regions(model):
        steps = steps_of(node)
        for step, name in step_names(steps).items():
            step.result = f"{node.name}/{name}"
        outputs = [_graph.twin(value) for value in node.outputs]
        _graph.replace_node(node, draft(steps, _real_inputs(node), outputs, node.name))
    _graph.remove_unused_initializers(model)
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]


def written(model: ir.Model, for_tensorrt: bool = False) -> ir.Model:
    """A copy in which the drafts are nodes for that runtime."""
    model = model.clone()
    writer = _Writer(model)
    for node in regions(model):
        steps = steps_of(node)
        stored = (writer.plugin if for_tensorrt else writer.custom_operator)(node, steps)
        stored.metadata_props[_NAMES_KEY] = json.dumps([step.name for step in steps])
        _graph.replace_node(node, stored)
        model.opset_imports[DOMAIN] = DOMAIN_VERSION
        model.ir_version = max(model.ir_version, _IR_VERSION_WITH_NODE_METADATA)
    return model


class _Writer:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor = model, _graph.Editor(model)
        self._operators: dict[object, str] = {}
        self._flats: dict[tuple[Step, ...], ir.Value] = {}

    def custom_operator(self, node: ir.Node, steps: list[Step]) -> ir.Node:
        flats = [
            self._flat(node, constants, dtype) if constants else None
            for dtype, constants in constants_by_flat(steps).items()
        ]
        text = write_steps(steps)
        operator = self._operator(node, steps, text)
        return self._node(node, operator, [*flats, *node.inputs], {"steps": text})

    def plugin(self, node: ir.Node, steps: list[Step]) -> ir.Node:
        """Up to TensorRT 10.6 a function wins over a plugin, so it gets none."""
        attributes: dict[str, str | ir.TensorProtocol] = {"steps": write_steps(steps)}
        for name, dtype in FLAT_TYPES.items():
            if constants := constants_by_flat(steps)[dtype]:
                raw = flat_tensor(constants, dtype, name).tobytes()
                words = np.frombuffer(raw + bytes(-len(raw) % 4), np.int32)
                attributes[f"weights_{name}"] = ir.Tensor(words)
        return self._node(node, OPERATOR, node.inputs, attributes | _PLUGIN_ATTRIBUTES)

    def _node(
        self,
        node: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, str | ir.TensorProtocol],
    ) -> ir.Node:
        outputs = [_graph.twin(value) for value in node.outputs]
        return ir.node(operator, inputs, attributes, domain=DOMAIN, outputs=outputs, name=node.name)

    def _flat(self, node: ir.Node, constants: list[Step], dtype: ir.DataType) -> ir.Value:
        if tuple(constants) not in self._flats:
            name = self._editor.name(f"{node.name}/weights_{dtype.short_name()}")
            tensor = flat_tensor(constants, dtype, name)
            value = self._flats[tuple(constants)] = ir.val(name, const_value=tensor)
            self._model.graph.register_initializer(value)
        return self._flats[tuple(constants)]

    def _operator(self, node: ir.Node, steps: list[Step], text: str) -> str:
        key = operator_key(steps, text)
        if key not in self._operators:
            name = self._operators[key] = f"{OPERATOR}_{len(self._operators)}"
            try:
                graph = FunctionWriter(steps, self._model.opset_imports[""]).graph()
            except (LookupError, TypeError, ValueError) as error:
                raise ConvpackError(f"region {node.name!r} is damaged: {error!r}") from error
            # The body has the steps built in, but must declare the attribute that nodes carry.
            declared = [ir.Attr("steps", ir.AttributeType.STRING, None)]
            function = ir.Function(DOMAIN, name, graph=graph, attributes=declared)
            self._model.functions[function.identifier()] = function
        return self._operators[key]


def operator_key(steps: Sequence[Step], text: str) -> object:
    """Equal for regions that can share a function, which relies on some of the sizes."""
    measured = {step["x"] for step in steps if step.kind in ("norm", "roll", "slice")}
    sizes = tuple(step.dims[1:] if step in measured else step.dims[1:2] for step in steps)
    return text, sizes, tuple(step.was_one_node for step in steps)


def model_of_steps(
    text: str, constants: Sequence[Array] = (), opset: int = 21, for_tensorrt: bool = False
) -> onnx.ModelProto:
    """A model of one region, from x0, x1... to y0, y1..., with an array for each constant step."""
    steps = read_steps(text)
    for step, array in zip((s for s in steps if s.kind == "constant"), constants, strict=True):
        step.data = np.asarray(array).astype(step.type.dtype.numpy()).reshape(step["shape"])
    return ir.to_proto(written(model_of_draft(steps, opset), for_tensorrt))


def model_of_draft(steps: list[Step], opset: int) -> ir.Model:
    rank_of = ranks(steps)

    def edge(kind: str, prefix: str) -> list[ir.Value]:
        return [
            ir.val(f"{prefix}{index}", step.type.dtype, ir.Shape([None] * rank_of[step]))
            for index, step in enumerate(step for step in steps if step.kind == kind)
        ]

    inputs, outputs = edge("input", "x"), edge("output", "y")
    nodes = [draft(steps, inputs, outputs, "region")]
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": opset}, name="region")
    return ir.Model(graph, ir_version=_IR_VERSION_WITH_NODE_METADATA)
