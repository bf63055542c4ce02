"""Shifts, and the product that follows one.

Slice, Pad, Concat, ScatterND, ...  that move elements as a shift does   =>   Shift
depthwise Conv with one 1 in each filter                                 =>   Shift
Shift -> [Slice] -> [Transpose] -> 1x1 Conv or MatMul -> epilogue        =>   ShiftConv
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators import is_fused, operator_of
from convpack._operators.base import permutation
from convpack._operators.shifts import Shift, ShiftConv, encode_runs
from convpack._rules.affine import Affine
from convpack._rules.epilogue import Epilogue
from convpack._rules.match import Allowed, Match, image_input
from convpack._shifts.sampling import Sampler
from convpack._shifts.sizes import Sizes
from convpack._shifts.subgraph import Explorer

# Of the bottlenecks in one run of moves, so that a long run takes no quadratic time.
_MOST_CANDIDATES = 12


class ShiftFinder:
    def __init__(self, model: ir.Model) -> None:
        self._explorer, self._sizes = Explorer(model.graph.all_nodes()), Sizes()
        self._opset = model.opset_imports[""]

    def match(self, node: ir.Node, allowed: Allowed) -> Match | None:
        """The longest shift within the run of moves that ends at `node`."""
        end = node.outputs[0]
        if not self._explorer.moved_inputs(node) or not self._ends_a_run(end):
            return None
        chain = [v for v in self._explorer.bottlenecks(end) if _graph.rank(v) in (4, None)]
        half = _MOST_CANDIDATES // 2
        chain = chain if len(chain) <= _MOST_CANDIDATES else chain[:half] + chain[-half:]
        for distance in range(len(chain) - 1, 0, -1):
            for y, x in zip(chain, chain[distance:], strict=False):
                if match := self._match_between(x, y, allowed):
                    return match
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

    def _match_between(self, x: ir.Value, y: ir.Value, allowed: Allowed) -> Match | None:
        fixed = zip(_graph.static_dims(x), _graph.static_dims(y), strict=False)
        if x.dtype not in _graph.FLOAT_TYPES or any(a and b and a != b for a, b in fixed):
            return None
        subgraph = self._explorer.between(x, y)
        if subgraph is None or y.index() != 0 or not all(map(allowed, subgraph.nodes)):
            return None
        sizes = {}
        for value in (x, *subgraph.measured):
            if (found := self._sizes.of(value)) is None or 0 in found:
                return None
            sizes[value] = found
        finding = Sampler(subgraph, y, sizes, self._opset).find() if len(sizes[x]) == 4 else None
        if finding is None or _is_a_channel_move(finding.shift, y):
            return None
        return Match(finding.shift, subgraph.nodes, x, shapes=finding.shapes, output_shape=x.shape)


def _is_a_channel_move(shift: Shift, y: ir.Value) -> bool:
    """Rotating the channels of an NCHW tensor also reads as one shift of an NHWC tensor's rows."""
    feeds_product = any(_graph.is_standard(reader, "MatMul") for reader in y.consumers())
    return shift.x_layout == "NHWC" and len(shift.channel_groups()) == 1 and not feeds_product


def match_one_hot(node: ir.Node, allowed: Allowed) -> Match | None:
    weights, bias = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "bias", 0)
    if weights is None or weights.ndim != 4 or bias is None or bias.any():
        return None
    channels, depth, *kernel = weights.shape
    if depth != 1 or _graph.attribute(node, "group", 1) != channels or kernel == [1, 1]:
        return None
    filters, _, *taps = np.nonzero(weights)
    pads = np.reshape(_graph.attribute(node, "pads") or [0] * 4, (2, 2))
    dilations = np.array(_graph.attribute(node, "dilations") or [1, 1])
    if (
        not np.array_equal(filters, range(channels))
        or (weights[weights != 0] != 1).any()
        or (pads.sum(0) != np.subtract(kernel, 1) * dilations).any()
        or ir.DataType.from_numpy(weights.dtype) not in _graph.FLOAT_TYPES
    ):
        return None
    offsets = np.stack(taps, 1) * dilations - pads[0]
    shift = Shift(
        x_layout="NCHW",
        y_layout="NCHW",
        shifts=encode_runs((0, dy, dx) for dy, dx in offsets.tolist()),
        strides=tuple(_graph.attribute(node, "strides") or (1, 1)),
    )
    is_usable = shift.is_within_limits() and image_input(node).dtype is not None
    return Match(shift, [node], image_input(node)) if is_usable else None


def pointwise_strides(node: ir.Node, weights: Sequence[int | None]) -> tuple[int, int] | None:
    """Of a dense 1x1 Conv with no padding, whose weights have that shape."""
    if (
        tuple(weights[2:]) != (1, 1)
        or _graph.attribute(node, "group", 1) != 1
        or any(_graph.attribute(node, "pads", ()))
    ):
        return None
    rows, columns = _graph.attribute(node, "strides") or (1, 1)
    is_disputed = max(rows, columns) > 2 and _graph.attribute(node, "auto_pad", "").startswith(
        "SAME"
    )
    return None if is_disputed else (rows, columns)


def strided(shift: Shift, strides: tuple[int, int]) -> Shift:
    return dataclasses.replace(
        shift, strides=tuple(a * b for a, b in zip(shift.strides, strides, strict=True))
    )


def match_shift_conv(node: ir.Node, allowed: Allowed) -> Match | None:
    weights, bias = _graph.constant(node.inputs[1]), _graph.operand(node, 2, "bias", 0)
    if weights is None or bias is None or not (strides := pointwise_strides(node, weights.shape)):
        return None
    return _after_shift(node, "NCHW", weights[:, :, 0, 0], bias, strides, allowed)


def match_shift_matmul(node: ir.Node, allowed: Allowed) -> Match | None:
    weights = _graph.constant(node.inputs[1])
    if weights is None or weights.ndim != 2:
        return None
    return _after_shift(node, "NHWC", weights.T, np.zeros(()), (1, 1), allowed)


def _cut_ends(node: ir.Node) -> list[int] | None:
    """The last rows and columns that a Slice drops, if that is all it does.

    Dropping one less than the stride makes the output's size round down.
    """
    if not _graph.is_standard(node, "Slice"):
        return None
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (
        _graph.operand(node, 1 + i, name, 1 if name == "steps" else None)
        for i, name in enumerate(names)
    )
    if starts is None or ends is None or axes is None or steps is None:
        return None
    if starts.any() or (ends >= 0).any() or (axes % 4 < 2).any() or (steps != 1).any():
        return None
    return [-int(ends[axes % 4 == axis].sum()) for axis in (2, 3)]


def _after_shift(
    node: ir.Node,
    layout: str,
    weights: Array,
    bias: Array,
    strides: tuple[int, int],
    allowed: Allowed,
) -> Match | None:
    before: list[ir.Node] = []
    x, source_layout = image_input(node), layout
    other = "NHWC" if layout == "NCHW" else "NCHW"
    producer = x.producer()
    if (
        producer
        and _graph.transposes(producer, permutation(other, layout))
        and _graph.sole_consumer(x)
    ):
        before, x, source_layout = [producer], image_input(producer), other
        producer = x.producer()
    crops = [1, 1]
    while (
        layout == source_layout == "NCHW"
        and producer
        and _graph.sole_consumer(x)
        and (cut := _cut_ends(producer))
    ):
        before, x, crops = (
            [producer, *before],
            image_input(producer),
            [a + b for a, b in zip(crops, cut, strict=True)],
        )
        producer = x.producer()
    if producer is None or not is_fused(producer) or not _graph.sole_consumer(x):
        return None
    shift = operator_of(producer)
    if not isinstance(shift, Shift) or not all(map(allowed, before)):
        return None
    if (shift.y_layout, shift.channels, shift.ceil_mode) != (source_layout, weights.shape[1], 1):
        return None
    if crops != [1, 1]:
        if (tuple(crops), shift.strides) != (tuple(strides), (1, 1)):
            return None
        shift = dataclasses.replace(shift, ceil_mode=0)
    epilogue = Epilogue(node, layout, len(weights), Affine(bias=bias.astype(np.float64)), allowed)
    fields = dataclasses.asdict(strided(shift, strides)) | epilogue.fields()
    fields["x_layout"] = shift.x_layout
    operator = ShiftConv(filters=len(weights), **fields)
    nodes = [producer, *before, *epilogue.nodes]
    constants = [operator.pack(weights), epilogue.table()]
    return Match(operator, nodes, image_input(producer), constants, epilogue.residual)
