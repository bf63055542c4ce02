"""Which nodes become which layers, and why the others cannot."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.instructions import INSTRUCTION_OF, INSTRUCTIONS, instruction_of
from convpack._rewriter.layers import cores, products, programs, views
from convpack._rewriter.layers.grids import note_grid
from convpack._rewriter.layers.layer import Layer, Scope, Unsupported
from convpack._rewriter.layers.shifts import translate_shift
from convpack._rewriter.shifts.movement import data_ports

Translator = Callable[[Layer, ir.Node], None]

# Earlier rounds absorb nodes that later ones would take alone.
_PRODUCTS: dict[str, Translator] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), products.translate_conv),
    **dict.fromkeys(("Gemm", "MatMul"), products.translate_matmul),
}
_CORES: dict[str, Translator] = {
    **dict.fromkeys(("MaxPool", "AveragePool"), cores.translate_pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), cores.translate_reduction),
    **dict.fromkeys(
        ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), cores.translate_reduction
    ),
    **dict.fromkeys(("Softmax", "LogSoftmax"), cores.translate_softmax),
    **dict.fromkeys(("Resize", "Upsample"), cores.translate_resize),
    "Pad": cores.translate_pad,
    "Gather": cores.translate_gather,
}
_OTHERS: dict[str, Translator] = {
    **dict.fromkeys((*INSTRUCTION_OF, "Gelu"), programs.translate_elementwise),
    **dict.fromkeys(("Cast", "CastLike", "Identity"), programs.translate_conversion),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), programs.translate_conversion),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), views.translate_reshape),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), views.translate_blocks),
    "BatchNormalization": cores.translate_batch_norm,
    "Transpose": views.translate_transpose,
    "Slice": views.translate_slice,
    "Split": views.translate_split,
    "Concat": views.translate_concat,
    "Expand": views.translate_expand,
}


@dataclass
class Translation:
    layers: list[Layer] = field(default_factory=list)
    reasons: dict[ir.Node, str] = field(default_factory=dict)
    """Why a node is in no layer, or why its layer is in no region."""


def translate(model: ir.Model, scope: Scope) -> Translation:
    nodes, result = list(model.graph.all_nodes()), Translation()
    for node in nodes:
        note_grid(node, scope.grids)
        if (
            shift := scope.shifts.get(node.outputs[0]) if node.outputs else None
        ) and shift.x in scope.grids:
            scope.grids[node.outputs[0]] = scope.grids[shift.x]
    scope.exact = _before_thresholds(nodes)
    # A shift's inner nodes are translated too, since others may read their results.
    scope.taken = {shift.nodes[-1] for shift in scope.shifts.values()}

    def attempt(node: ir.Node, translator: Translator) -> None:
        layer = Layer(scope, node)
        try:
            translator(layer, node)
        except Unsupported as reason:
            result.reasons[node] = str(reason)
            return
        scope.taken.update(layer.nodes)
        result.layers.append(layer)

    for translators in (_PRODUCTS, _CORES, _OTHERS):
        for node in nodes:
            if node.op_type in translators and scope.is_free(node):
                attempt(node, translators[node.op_type])
    absorbed = {node for layer in result.layers for node in layer.nodes}
    for shift in scope.shifts.values():
        if shift.nodes[-1] not in absorbed:
            attempt(shift.nodes[-1], lambda layer, node: translate_shift(layer, node.outputs[0]))
    return result


def is_stepped(node: ir.Node) -> bool:
    """Whether the last bit of an input can change its result by a whole step."""
    if _graph.is_standard(node, "Cast", "CastLike"):
        dtype = node.outputs[0].dtype
        return dtype is not None and not dtype.is_floating_point()
    name = instruction_of(node)
    return INSTRUCTIONS[name].is_stepped if name else _graph.is_standard(node, "Mod")


def _before_thresholds(nodes: list[ir.Node]) -> set[ir.Node]:
    """Whole numbers often travel as floats, and `floor(x / 49)` is not `floor(x * (1 / 49))`."""
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        passes_on = instruction_of(node) or data_ports(node)
        readers = (reader for value in node.outputs for reader in value.consumers())
        if is_stepped(node) or (passes_on and any(reader in found for reader in readers)):
            found.add(node)
    return found
