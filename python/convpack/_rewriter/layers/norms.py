"""Layer, RMS, instance, group, channel and L2 norms.

[Reshape into groups] -> one node, or several -> [Reshape back] -> epilogue
"""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import extents_of, total
from convpack._rewriter.format.steps import Result
from convpack._rewriter.layers.affine import Affine, affine_of, along_channels
from convpack._rewriter.layers.grids import known_floats
from convpack._rewriter.layers.layer import (
    Layer,
    NoMatch,
    Scope,
    Unsupported,
    require_axes,
    require_constant,
    require_float,
    require_rank,
)
from convpack._rewriter.layers.programs import Program
from convpack._rewriter.layers.statistics import WrittenNorm, find_norm

NORMS = [f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Group", "Lp")]
NORMS += ["SimplifiedLayerNormalization"]

# LpNormalization gives zeros for zeros.
_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)


def translate_written_norm(layer: Layer, reduction: ir.Node) -> None:
    found = find_norm(layer.scope, reduction)
    if found is None:
        raise NoMatch
    _norm(layer, found)


def translate_norm(layer: Layer, node: ir.Node) -> None:
    x, kind = first_input(node), node.op_type
    require_float(x)
    rank = require_rank(_graph.rank(x), *range(1, 9))
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise Unsupported("the model reads its statistics")
    if attribute(node, "stash_type", 1) == ir.DataType.DOUBLE:
        raise Unsupported("it asks for statistics in fp64")
    epsilon = float(attribute(node, "epsilon", 1e-5))
    if not 0 <= epsilon < math.inf:
        raise Unsupported("its epsilon is out of range")
    (axis,) = require_axes([attribute(node, "axis", -1)], rank)
    if kind == "LpNormalization":
        if attribute(node, "p", 2) != 2:
            raise Unsupported("there is no kernel for its norm")
        _norm(layer, WrittenNorm(x, (axis,), "l2", _SMALLEST_FLOAT, [node]))
        return
    is_spatial, groups = kind.startswith(("Instance", "Group")), attribute(node, "num_groups")
    axes = tuple(
        range(2 if is_spatial else axis, require_rank(rank, *range(1 + 2 * is_spatial, 9)))
    )
    found = WrittenNorm(
        x, axes, "rms" if kind.startswith(("RMS", "Simplified")) else "deviation", epsilon, [node]
    )
    if not is_spatial and any(known_floats(y) is None for y in _graph.present_inputs(node)[1:]):
        _modulated(layer, found)
        return
    scale = require_constant(node, 1, "scale").astype(np.float64)
    bias = require_constant(node, 2, "bias") if _graph.input_at(node, 2) else np.zeros(())
    numbers = [scale, bias.astype(np.float64)]
    if is_spatial:
        numbers = [_for_each_channel(layer.scope, node, each) for each in numbers]
    after = Affine(*numbers)
    if not after.fits_fp32():
        raise Unsupported("its scale or its bias is not finite")
    _norm(layer, dataclasses.replace(found, after=after), groups)


def _for_each_channel(scope: Scope, node: ir.Node, numbers: Array) -> Array:
    dims, groups = _graph.static_dims(first_input(node)), attribute(node, "num_groups")
    channels = dims[1]
    if groups is not None and (not channels or groups < 1 or channels % groups):
        raise Unsupported("its channels cannot be told, or do not fit its groups")
    if groups and channels and scope.opset < 21 and numbers.size == groups:
        numbers = numbers.repeat(channels // groups)
    if numbers.shape != (channels or numbers.size,):
        raise Unsupported("its scale and bias are not one for each channel")
    return along_channels(numbers, len(dims))


def _modulated(layer: Layer, norm: WrittenNorm) -> None:
    """With a scale or a bias that the model computes."""
    node = layer.anchor
    program = Program(layer, node.outputs[0], Result(0))
    for name, value in zip(("mul", "add"), node.inputs[1:], strict=False):
        if value is not None:
            program.apply(name, value)
    settings = {"axes": norm.axes, "measure": norm.measure, "epsilon": norm.epsilon}
    program.finish(layer.step("norm", node.outputs[0], x=layer.read(norm.x), **settings))


def _norm(layer: Layer, norm: WrittenNorm, groups: int | None = None) -> None:
    if groups is None and (grouped := _without_reshapes(layer.scope, norm)):
        norm, groups = grouped
    x, y, axes = norm.x, norm.nodes[-1].outputs[0], norm.axes
    rank = _graph.rank(x) or 0
    if [groups] == _graph.static_dims(x)[1:2]:
        groups = None
    elif groups == 1:
        axes, groups = (1, *axes), None
    layer.nodes = list(norm.nodes)
    settings = {"axes": axes, "measure": norm.measure, "epsilon": norm.epsilon, "groups": groups}
    step = layer.step("norm", y, x=layer.read(x), **settings)
    program = Program(layer, y, Result(0))
    program.pending = norm.after
    program.absorb_affines(past_casts=True)
    varying = program.pending.axes(rank) or ({1} if axes[0] == 2 < rank - 1 else {axes[-1]})
    program.look_past_views(max(varying))
    program.absorb_epilogue(max(varying))
    program.finish(step)


def _without_reshapes(scope: Scope, norm: WrittenNorm) -> tuple[WrittenNorm, int] | None:
    """The same norm on the image, and its number of groups, if it lies between two Reshapes."""
    cut, inner = norm.x.producer(), extents_of(norm.x) or ()
    if cut is None or not is_standard(cut, "Reshape") or not scope.is_free(cut):
        return None
    outer = extents_of(first_input(cut)) or ()
    if len(outer) < 3 or len(inner) < 3 or norm.axes != tuple(range(2, len(inner))):
        return None
    channels, groups = outer[1].fixed, inner[1].fixed
    if not channels or not groups or channels % groups or outer[0] != inner[0]:
        return None
    nodes, after = [cut, *norm.nodes], norm.after
    y = nodes[-1].outputs[0]
    while (node := scope.next_reader(y)) and (affine := affine_of(node, y)):
        nodes, after, y = [*nodes, node], after.then(affine), node.outputs[0]
    if node is None or not is_standard(node, "Reshape") or extents_of(node.outputs[0]) != outer:
        return None
    # Constants may differ by group, and by channel where a group's channels have an axis.
    splits_channels = total(inner[1:3]) == outer[1]
    own = [groups, channels // groups if splits_channels else 1, *[1] * (len(inner) - 3)]
    if not after.axes(len(inner)) <= {1, 1 + splits_channels} or not after.fits_fp32():
        return None

    def spread(numbers: Array | float) -> Array | float:
        if not np.ndim(numbers):
            return numbers
        full = np.broadcast_to(numbers, [1, *own]).reshape(-1)
        return along_channels(full.repeat(channels // full.size), len(outer))

    nodes.append(node)
    if not scope.is_closed(nodes):
        return None
    axes, after = tuple(range(2, len(outer))), Affine(spread(after.scale), spread(after.bias))
    return WrittenNorm(first_input(cut), axes, norm.measure, norm.epsilon, nodes, after), groups
