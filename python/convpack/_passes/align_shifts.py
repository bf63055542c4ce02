"""Reorders and pads the channels between a convolution and the ShiftConv that alone reads it.

The fast kernel loads eight channels at a time, so they must share a direction. ShiftResNet
interleaves its directions, and nine equal groups rarely end on multiples of eight.
"""

import dataclasses
import itertools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators import operator_of
from convpack._operators.base import Operator
from convpack._operators.conv import FILTER_ALIGNMENT, ConvBiasAct
from convpack._operators.shifts import Direction, ShiftConv, encode_runs
from convpack._verify.nodes import Replacement
from convpack._verify.snippet import isolate

# L2 is read in sectors of 32 bytes, DRAM in bursts of 64, and both in lines of 128.
_SECTOR_CHANNELS, _BURST_CHANNELS, _LINE_CHANNELS = 16, 32, 64
_MOST_GROWTH_FOR_BURSTS = 1.05


def align_shifts(model: ir.Model, new_nodes: Collection[ir.Node]) -> list[Replacement]:
    editor, replacements = _graph.Editor(model), []
    for node in new_nodes:
        shift, x = operator_of(node), _graph.present_inputs(node)[0]
        producer = x.producer()
        if not isinstance(shift, ShiftConv) or producer is None or producer not in new_nodes:
            continue
        source = operator_of(producer)
        is_dense = isinstance(source, ShiftConv) or (
            isinstance(source, ConvBiasAct) and source.group == 1
        )
        if not is_dense or len(producer.inputs) > 3 or not _graph.sole_consumer(x):
            continue
        if all(count % FILTER_ALIGNMENT == 0 for count in shift.shifts[::4]):
            continue
        aligned, order = align(shift)
        # Padding is work for both nodes, so it has to stay a small part of theirs.
        is_cheap = len(order) <= max(1.5 * shift.channels, shift.channels + 64)
        if not is_cheap or not aligned.is_within_limits():
            continue

        before = isolate([producer, node], model.opset_imports)
        _reorder(producer, 1, 0, order, editor)
        _reorder(producer, 2, 1, order, editor)
        _reorder(node, 1, 1, order, editor)
        _graph.set_attribute(producer, "filters", len(order))
        _graph.set_attribute(node, "shifts", aligned.shifts)
        # The tensor between them is no longer the one that had this name.
        x.name = editor.name(f"{x.name}/aligned")
        x.shape = _with_channels(x.shape, source, len(order))
        after = isolate([producer, node], model.opset_imports)
        replacements.append(Replacement(node.name or "", before, after, [source, shift]))
    return replacements


def align(shift: ShiftConv) -> tuple[ShiftConv, Array]:
    """The new operator, and for each of its channels the old one, or -1 for padding."""
    sectors, bursts = _padded(shift, _SECTOR_CHANNELS), _padded(shift, _BURST_CHANNELS)
    is_worth_it = len(bursts[1]) <= _MOST_GROWTH_FOR_BURSTS * len(sectors[1])
    return bursts if shift.strides != (1, 1) and is_worth_it else sectors


def _padded(shift: ShiftConv, phase_multiple: int) -> tuple[ShiftConv, Array]:
    groups, (down, across) = shift.channel_groups(), shift.strides

    def phase(direction: Direction) -> tuple[int, int]:
        return direction[1] % down, direction[2] % across

    # With a stride, each input pixel serves only the directions of one phase. Those go together
    # and fill whole sectors, so that little is fetched that is not used.
    phases = []
    for _, together in itertools.groupby(sorted(groups, key=phase), phase):
        channels: list[tuple[int, Direction]] = []
        for direction in together:
            channels += [(old, direction) for old in groups[direction]]
            channels += [(-1, direction)] * (-len(channels) % FILTER_ALIGNMENT)
        phases.append(channels + [(-1, direction)] * (-len(channels) % phase_multiple))
    # Half a line costs DRAM nearly as much as a whole one, so phases of whole lines go first.
    phases.sort(key=lambda channels: len(channels) % _LINE_CHANNELS > 0)
    order, directions = zip(*itertools.chain(*phases), strict=True)
    return dataclasses.replace(shift, shifts=encode_runs(directions)), np.array(order)


def _reorder(node: ir.Node, index: int, axis: int, order: Array, editor: _graph.Editor) -> None:
    value = _graph.present_inputs(node)[index]
    array = _graph.constant(value)
    assert array is not None
    reordered = array.take(order, axis)
    np.moveaxis(reordered, axis, 0)[order < 0] = 0
    node.replace_input_with(
        index, editor.initializer(node.graph, f"{value.name}/aligned", reordered)
    )


def _with_channels(shape: ir.Shape | None, source: Operator, channels: int) -> ir.Shape | None:
    if shape is None:
        return None
    return ir.Shape(
        [channels if axis == "C" else n for axis, n in zip(source.y_layout, shape, strict=True)]
    )
