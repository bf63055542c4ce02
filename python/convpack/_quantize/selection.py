"""Which nodes to quantize: those that keep a tensor in integers from one convolution to the next.

Others compute in fp32 inside a kernel, where a rounding of their own would only lose accuracy.
"""

import onnx_ir as ir

from convpack import _graph

CONVOLUTIONS = ("Conv", "ConvTranspose")
MOVES = ("Concat", "Slice", "Split", "MaxPool", "Resize")

_FOLLOWERS = ("Add", "MaxPool", "AveragePool", "Concat", "Resize")


def images_of(node: ir.Node) -> list[ir.Value]:
    return _graph.present_inputs(node)[: None if node.op_type in ("Add", "Concat") else 1]


def chosen_nodes(graph: ir.Graph, skipped: set[str]) -> list[str]:
    nodes = [node for node in graph if node.name and node.name not in skipped]
    chosen: set[ir.Node | None] = {node for node in nodes if _has_fp32_weights(node)}
    rounded = {_graph.first_input(node) for node in chosen if node}
    chosen |= {node for node in nodes if _is_gate(node) and node.outputs[0] in rounded}
    chosen |= _moves_towards(nodes, rounded)
    for node in nodes:
        if _can_follow(node) and all(x.producer() in chosen for x in images_of(node)):
            chosen.add(node)
    # The quantizer would give an average its input's grid, on which many results are ties.
    return [node.name or "" for node in nodes if node in chosen and node.op_type != "AveragePool"]


def _has_fp32_weights(node: ir.Node) -> bool:
    if not _graph.is_standard(node, *CONVOLUTIONS):
        return False
    weights = _graph.present_inputs(node)[1]
    return _graph.is_constant(weights) and weights.dtype == ir.DataType.FLOAT


def _can_follow(node: ir.Node) -> bool:
    # The quantizer would cut the input to the range of the result, even where the model returns it.
    if _graph.is_standard(node, "Relu", "Clip"):
        return not _graph.first_input(node).is_graph_output()
    return _graph.is_standard(node, *_FOLLOWERS)


def _is_gate(node: ir.Node) -> bool:
    """The product of a squeeze-excite block. Its image has two readers, and so must be stored."""
    readers = (reader for x in _graph.present_inputs(node) for reader in x.consumers())
    return _graph.is_standard(node, "Mul") and any(
        _graph.is_standard(reader, "GlobalAveragePool", "ReduceMean") for reader in readers
    )


def _moves_towards(nodes: list[ir.Node], convolved: set[ir.Value]) -> set[ir.Node]:
    """Those whose results are all rounded anyway, for a convolution."""
    rounded, moves = set(convolved), set()
    for node in reversed(nodes):
        if not _graph.is_standard(node, *MOVES) or not rounded.issuperset(node.outputs):
            continue
        moves.add(node)
        readers = (use.node for use in _graph.first_input(node).uses())
        # The rest of a sliced tensor may have another range, or need its precision.
        if node.op_type != "Slice" or all(n in moves or _graph.reads_sizes(n) for n in readers):
            rounded.update(images_of(node))
    return {node for node in moves if rounded.issuperset(images_of(node))}
