"""Which nodes become which layers, and why the others cannot."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.canonical.sizes import Arithmetic, Dim, Expression, Scaled
from convpack._rewriter.instructions import INSTRUCTION_OF, INSTRUCTIONS, instruction_of
from convpack._rewriter.layers import attention, cores, norms, products, programs, views
from convpack._rewriter.layers.arrangement import RESHAPES, keeps_everything
from convpack._rewriter.layers.assignments import translate_assignment
from convpack._rewriter.layers.factors import translate_product
from convpack._rewriter.layers.grids import note_grid
from convpack._rewriter.layers.hidden import hidden_values, measure_sources
from convpack._rewriter.layers.layer import Layer, NoMatch, Scope, Unsupported
from convpack._rewriter.layers.rolls import translate_roll
from convpack._rewriter.layers.rotary import translate_rotary, translate_written_rotary
from convpack._rewriter.layers.row_order import read_rows_as_stored
from convpack._rewriter.layers.shifts import translate_shift
from convpack._rewriter.layers.siblings import join_siblings
from convpack._rewriter.layers.softmax import SOFTMAX_ANCHORS, translate_softmax
from convpack._rewriter.layers.statistics import REDUCTIONS
from convpack._rewriter.layers.strided import translate_strided
from convpack._rewriter.shifts.movement import data_ports

Translator = Callable[[Layer, ir.Node], None]

# Earlier rounds absorb nodes that later ones would take alone.
_ATTENTION: dict[str, Translator] = {
    **dict.fromkeys(("Softmax", "Exp"), attention.translate_written_attention),
    "Attention": attention.translate_attention,
}
_PRODUCTS: dict[str, Translator] = {
    "Einsum": translate_product,
    **dict.fromkeys(("Conv", "ConvTranspose"), products.translate_conv),
    **dict.fromkeys(("Gemm", "MatMul"), products.translate_matmul),
}
_PATTERNS: dict[str, Translator] = {
    **dict.fromkeys(REDUCTIONS, norms.translate_written_norm),
    **dict.fromkeys(norms.NORMS, norms.translate_norm),
    **dict.fromkeys(SOFTMAX_ANCHORS, translate_softmax),
    "Concat": translate_roll,
    "Neg": translate_written_rotary,
    "Gather": translate_strided,
    **dict.fromkeys(("ScatterND", "ScatterElements"), translate_assignment),
}
_CORES: dict[str, Translator] = {
    **dict.fromkeys(("MaxPool", "AveragePool"), cores.translate_pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), cores.translate_reduction),
    **dict.fromkeys(
        ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), cores.translate_reduction
    ),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), cores.translate_reduction),
    "RotaryEmbedding": translate_rotary,
    **dict.fromkeys(("Resize", "Upsample"), cores.translate_resize),
    "Pad": cores.translate_pad,
    "Gather": cores.translate_gather,
}
_OTHERS: dict[str, Translator] = {
    **dict.fromkeys((*INSTRUCTION_OF, "Gelu"), programs.translate_elementwise),
    **dict.fromkeys(("Cast", "CastLike", "Identity"), programs.translate_conversion),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), programs.translate_conversion),
    **dict.fromkeys(("Transpose", *RESHAPES), views.translate_rearrangement),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), views.translate_blocks),
    "BatchNormalization": cores.translate_batch_norm,
    "Slice": views.translate_slice,
    "Split": views.translate_split,
    "Concat": views.translate_concat,
    "Expand": views.translate_expand,
    "Tile": views.translate_tile,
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
    scope.places = {node: place for place, node in enumerate(nodes)}
    scope.measurers = _measurers(scope, nodes)
    # A shift's inner nodes are translated too, since others may read their results.
    scope.taken = {shift.nodes[-1] for shift in scope.shifts.values()}

    def attempt(node: ir.Node, translator: Translator) -> None:
        layer = Layer(scope, node)
        try:
            translator(layer, node)
        except Unsupported as reason:
            result.reasons[node] = str(reason)
            return
        except NoMatch:
            return
        layer.drop_unread_inputs()
        scope.taken.update(set(layer.nodes) - layer.borrowed)
        result.layers.append(layer)

    for translators in (_ATTENTION, _PRODUCTS, _PATTERNS, _CORES, _OTHERS):
        for node in nodes:
            if node.op_type in translators and scope.is_free(node):
                is_idle = keeps_everything(node)
                attempt(
                    node, views.translate_rearrangement if is_idle else translators[node.op_type]
                )
        if translators is _PRODUCTS:
            result.layers = join_siblings(result.layers)
            for layer in result.layers:
                read_rows_as_stored(layer)
    absorbed = {node for layer in result.layers for node in layer.nodes}
    for shift in scope.shifts.values():
        if shift.nodes[-1] not in absorbed:
            attempt(shift.nodes[-1], lambda layer, node: translate_shift(layer, node.outputs[0]))

    # What one layer hides and another still needs is computed once more, a node at a time.
    hidden, alone = hidden_values(result.layers), _PATTERNS | _PRODUCTS | _CORES | _OTHERS
    scope.taken.update(nodes)
    for layer in result.layers:
        measure_sources(layer, hidden)
        for value in [x for x in layer.inputs.values() if x in hidden]:
            source = value.producer()
            if hidden.pop(value, None) and source and source.op_type in alone:
                attempt(source, alone[source.op_type])
    return result


def _measurers(scope: Scope, nodes: list[ir.Node]) -> dict[Dim, set[ir.Node]]:
    found: dict[Dim, set[ir.Node]] = defaultdict(set)
    for node in (node for node in nodes if node.outputs and node.outputs[0] not in scope.sizes):
        operands = (x for x in _graph.present_inputs(node) if x in scope.sizes)
        sizes: list[Expression] = [size for x in operands for size in scope.sizes.of(x) or ()]
        for size in sizes:
            if isinstance(size, Dim):
                found[size].add(node)
            elif isinstance(size, Arithmetic | Scaled):
                parts = size.operands if isinstance(size, Arithmetic) else [size.of]
                sizes += [part for part in parts if part not in sizes]
    return found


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
