"""Finds a model's shifts, in either of their forms.

Slice, Pad, Concat, ScatterND, ...  that move elements as a shift does
a depthwise Conv with one 1 in each filter
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._rewriter.canonical.shapes import SAME_SHAPE_AS
from convpack._rewriter.format.shift import Shift, encode_runs
from convpack._rewriter.shifts.probe import Shapes
from convpack._rewriter.shifts.sampling import Sampler
from convpack._rewriter.shifts.sizes import Sizes
from convpack._rewriter.shifts.subgraph import Explorer

# Of the bottlenecks in one run of moves, so that a long run takes no quadratic time.
_MOST_CANDIDATES = 12


@dataclass(frozen=True)
class FoundShift:
    shift: Shift
    layout: str
    x: ir.Value
    nodes: list[ir.Node]
    """In order of execution."""
    shapes: Shapes
    """Of all that the nodes read, at one size where they run; empty if they run at any."""

    def without_folded_nodes(self) -> "FoundShift":
        return replace(self, nodes=[node for node in self.nodes if node.graph is not None])


def find_shifts(model: ir.Model, allowed: Callable[[ir.Node], bool]) -> dict[ir.Value, FoundShift]:
    """By their results."""
    finder, found = _Finder(model, allowed), {}
    for node in model.graph.all_nodes():
        if _graph.is_standard(node, "Conv"):
            shift = _one_hot(node) if allowed(node) else None
        elif shift := finder.ending_at(node):
            # Its slices often hide the shapes after it.
            shift.nodes[-1].outputs[0].meta[SAME_SHAPE_AS] = shift.x
        if shift is not None:
            found[shift.nodes[-1].outputs[0]] = shift
    return found


class _Finder:
    def __init__(self, model: ir.Model, allowed: Callable[[ir.Node], bool]) -> None:
        self._explorer, self._sizes = Explorer(model.graph.all_nodes()), Sizes()
        self._opset, self._allowed = model.opset_imports[""], allowed

    def ending_at(self, node: ir.Node) -> FoundShift | None:
        """The longest shift within the run of moves that ends at `node`."""
        if not self._explorer.moved_inputs(node) or not self._ends_a_run(node.outputs[0]):
            return None
        end = node.outputs[0]
        chain = [v for v in self._explorer.bottlenecks(end) if _graph.rank(v) in (4, None)]
        half = _MOST_CANDIDATES // 2
        chain = chain if len(chain) <= _MOST_CANDIDATES else chain[:half] + chain[-half:]
        for distance in range(len(chain) - 1, 0, -1):
            for y, x in zip(chain, chain[distance:], strict=False):
                if found := self._between(x, y):
                    return found
        return None

    def _ends_a_run(self, value: ir.Value) -> bool:
        """A Concat of several tensors moves data too, but starts a new run."""
        return value.is_graph_output() or any(
            not _graph.reads_sizes(reader) and value not in self._reach(reader)
            for reader in value.consumers()
        )

    def _reach(self, node: ir.Node) -> list[ir.Value]:
        moved = self._explorer.moved_inputs(node)
        joins = len(moved) > 1 and len(self._explorer.bottlenecks(node.outputs[0])) < 2
        return [] if joins else moved

    def _between(self, x: ir.Value, y: ir.Value) -> FoundShift | None:
        fixed = zip(_graph.static_dims(x), _graph.static_dims(y), strict=False)
        if x.dtype not in _graph.FLOAT_TYPES or any(a and b and a != b for a, b in fixed):
            return None
        subgraph = self._explorer.between(x, y)
        if subgraph is None or y.index() != 0 or not all(map(self._allowed, subgraph.nodes)):
            return None
        # A layer scale that is still zero belongs to the layer before it.
        if all(_graph.is_standard(node, "Mul") for node in subgraph.nodes):
            return None
        sizes = {}
        for value in (x, *subgraph.measured):
            if (known := self._sizes.of(value)) is None or 0 in known:
                return None
            sizes[value] = known
        finding = Sampler(subgraph, y, sizes, self._opset).find() if len(sizes[x]) == 4 else None
        if finding is None:
            return None
        found = FoundShift(finding.shift, finding.layout, x, subgraph.nodes, finding.shapes)
        return None if _is_a_channel_move(found, y) else found


def _is_a_channel_move(found: FoundShift, y: ir.Value) -> bool:
    """Rotating the channels of an NCHW tensor also reads as one shift of an NHWC tensor's rows."""
    feeds_product = any(_graph.is_standard(reader, "MatMul") for reader in y.consumers())
    return found.layout == "NHWC" and len(found.shift.channel_groups()) == 1 and not feeds_product


def _one_hot(node: ir.Node) -> FoundShift | None:
    x, filters = _graph.present_inputs(node)[:2]
    if _graph.static_dims(filters)[1:2] != [1] or x.dtype not in _graph.FLOAT_TYPES:
        return None
    weights, bias = _graph.constant(filters), _graph.operand(node, 2, "bias", 0)
    if weights is None or weights.ndim != 4 or bias is None or bias.any():
        return None
    channels, _, *kernel = weights.shape
    if _graph.attribute(node, "group", 1) != channels or kernel == [1, 1]:
        return None
    rows, _, *taps = np.nonzero(weights)
    pads = np.reshape(_graph.attribute(node, "pads") or [0] * 4, (2, 2))
    dilations = np.array(_graph.attribute(node, "dilations") or [1, 1])
    if (
        not np.array_equal(rows, range(channels))
        or (weights[weights != 0] != 1).any()
        or (pads.sum(0) != np.subtract(kernel, 1) * dilations).any()
    ):
        return None
    offsets = np.stack(taps, 1) * dilations - pads[0]
    shift = Shift(
        shifts=encode_runs((0, dy, dx) for dy, dx in offsets.tolist()),
        strides=tuple(_graph.attribute(node, "strides") or (1, 1)),
    )
    return FoundShift(shift, "NCHW", x, [node], {}) if shift.is_within_limits() else None
