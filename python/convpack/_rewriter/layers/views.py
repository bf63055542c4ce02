"""Nodes that only say where elements lie."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, first_input
from convpack._rewriter.canonical.sizes import Expression, combined, dim_of, product
from convpack._rewriter.format.steps import END, MOST_AXES, Step, copy_step
from convpack._rewriter.layers.grids import grid_of
from convpack._rewriter.layers.layer import (
    Layer,
    Unsupported,
    require_axes,
    require_integers,
    require_rank,
    require_sizes,
)

# ONNX Runtime reads this end as "to the end", in either direction.
_LARGEST_INT32 = 2**31 - 1


def _dims(x: ir.Value) -> list[Expression]:
    return [dim_of(x, axis) for axis in range(_graph.rank(x) or 0)]


def reshaped(
    layer: Layer,
    x: Step,
    y: ir.Value,
    shape: Sequence[Expression],
    before: Sequence[Expression] = (),
) -> Step:
    """An open size that stays on its axis of `before` is written as 0, which needs no step."""
    kept = [
        0 if not isinstance(size, int) and before[axis : axis + 1] == [size] else size
        for axis, size in enumerate(shape)
    ]
    return layer.step("reshape", y, x=x, shape=layer.sizes(kept))


def translate_rearrangement(layer: Layer, node: ir.Node) -> None:
    layer.outputs[node.outputs[0]] = rearranged(layer, node, layer.read(node.inputs[0]))


def rearranged(layer: Layer, node: ir.Node, x: Step) -> Step:
    """What a Transpose, or a Reshape or one of its kin, makes of x."""
    y, before = node.outputs[0], _dims(first_input(node))
    layer.shaped_like[first_input(node)] = x
    if node.op_type == "Transpose":
        order = require_axes(attribute(node, "perm") or range(len(before))[::-1], len(before))
        return layer.step("transpose", y, x=x, perm=tuple(order))
    if node.op_type == "Reshape":
        shape = layer.sizes(require_sizes(layer.scope, node, 1, "shape"))
        zeros = 1 if attribute(node, "allowzero") else None
        return layer.step("reshape", y, x=x, shape=shape, allow_zero=zeros)
    if node.op_type in ("Slice", "Pad"):
        return x
    if node.op_type == "Gather":
        axis = attribute(node, "axis", 0) % len(before)
        after = [
            *before[:axis],
            *[1] * ((_graph.rank(y) or 0) + 1 - len(before)),
            *before[axis + 1 :],
        ]
    elif node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        after = [product(before[:axis]), product(before[axis:])]
    elif node.op_type == "Squeeze":
        ones = [axis for axis, size in enumerate(before) if size == 1]
        given = require_integers(node, 1, "axes", [])
        if not given and not all(isinstance(size, int) for size in before):
            raise Unsupported("its rank depends on open sizes")
        axes = require_axes(given or ones, len(before))
        after = [size for axis, size in enumerate(before) if axis not in axes]
    else:
        after, given = list(before), require_integers(node, 1, "axes")
        for axis in sorted(require_axes(given, len(before) + len(given))):
            after.insert(axis, 1)
    return reshaped(layer, x, y, after, before)


def translate_slice(layer: Layer, node: ir.Node) -> None:
    x, y = layer.read(node.inputs[0]), node.outputs[0]
    starts, ends = (
        require_sizes(layer.scope, node, i, name) for i, name in ((1, "starts"), (2, "ends"))
    )
    axes = require_axes(require_integers(node, 3, "axes", range(len(starts))), len(x.dims))
    steps = require_integers(node, 4, "steps", [1] * len(starts))
    if {len(ends), len(axes), len(steps)} != {len(starts)} or not all(steps):
        raise Unsupported("its bounds do not fit together")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (END, _LARGEST_INT32):
            raise Unsupported("runtimes disagree on where it ends")
        dims = list(x.dims)
        if (start, step) == (0, 1) and isinstance(end, int) and end >= (dims[axis] or END):
            continue
        x = layer.step(
            "slice", y, x=x, axis=axis, start=layer.size(start), end=layer.size(end), step=step
        )
        dims[axis] = _graph.static_dims(y)[axis]
        x.dims = tuple(dims)
    layer.outputs[y] = x


def translate_split(layer: Layer, node: ir.Node) -> None:
    x, count = layer.read(node.inputs[0]), len(node.outputs)
    (axis,) = require_axes([attribute(node, "axis", 0)], len(x.dims))
    sizes = require_sizes(layer.scope, node, 1, "split")
    total = dim_of(first_input(node), axis)
    if not sizes:
        sizes = [combined("div", combined("add", total, count - 1), count)] * count
    if len(sizes) != count:
        raise Unsupported("its parts do not fit its outputs")
    ends = list(itertools.accumulate(sizes[:-1], lambda a, b: combined("add", a, b)))
    bounds = layer.sizes([0, *ends, total if isinstance(total, int) else END])
    for y, start, end in zip(node.outputs, bounds, bounds[1:], strict=False):
        layer.outputs[y] = layer.step("slice", y, x=x, axis=axis, start=start, end=end, step=1)


def translate_concat(layer: Layer, node: ir.Node) -> None:
    parts = [x for x in _graph.present_inputs(node) if 0 not in _graph.static_dims(x)]
    xs, y = [layer.read(x) for x in parts or node.inputs], node.outputs[0]
    (axis,) = require_axes([attribute(node, "axis")], len(xs[0].dims))
    after = layer.scope.next_node(y)
    grid = grid_of(after, "QuantizeLinear")
    if after is not None and grid is not None and grid.dtype not in _graph.PACKED_TYPES:
        # Parts that are on this grid already then need no step.
        xs, y = [copy_step(x, grid, layer.name) for x in xs], after.outputs[0]
        layer.nodes.append(after)
    elif y.dtype and y.dtype.is_integer() and len({x.type for x in xs}) > 1:
        xs = [layer.read(x, layer.step("concat", y).type) for x in parts]
    layer.outputs[y] = layer.step("concat", y, xs=tuple(xs), axis=axis)


def translate_expand(layer: Layer, node: ir.Node) -> None:
    x, y = layer.read(node.inputs[0]), node.outputs[0]
    shape = layer.sizes(require_sizes(layer.scope, node, 1, "shape"))
    layer.outputs[y] = layer.step("expand", y, x=x, shape=shape)


def translate_tile(layer: Layer, node: ir.Node) -> None:
    x, y = layer.read(node.inputs[0]), node.outputs[0]
    repeats = require_sizes(layer.scope, node, 1, "repeats")
    before = _dims(first_input(node))
    if len(repeats) != len(before):
        raise Unsupported("its repeats do not fit its axes")
    # An axis of several elements gets another before it, along which it repeats.
    split, counts = list[Expression](), list[Expression]()
    for size, count in zip(before, repeats, strict=True):
        is_split = 1 not in (size, count)
        split += [1, size] if is_split else [size]
        counts += [count, 1] if is_split else [count]
    if split == before:
        layer.outputs[y] = layer.step("expand", y, x=x, shape=layer.sizes(counts))
        return
    require_rank(len(split), *range(MOST_AXES + 1))
    if 0 in (*before, *repeats):
        raise Unsupported("its result is empty")
    after = [combined("mul", size, count) for size, count in zip(before, repeats, strict=True)]
    first = layer.step("reshape", y, x=x, shape=layer.sizes(split), allow_zero=1)
    second = layer.step("expand", y, x=first, shape=layer.sizes(counts))
    first.dims = second.dims = ()
    layer.outputs[y] = layer.step("reshape", y, x=second, shape=layer.sizes(after), allow_zero=1)


def translate_blocks(layer: Layer, node: ir.Node) -> None:
    """DepthToSpace and SpaceToDepth."""
    x, y, block = layer.read(node.inputs[0]), node.outputs[0], attribute(node, "blocksize", 0)
    before = _dims(first_input(node))
    if len(before) != 4 or block < 1:
        raise Unsupported("its input or its block size is out of range")
    n, c, h, w = before
    by_channel = attribute(node, "mode", "DCR") == "CRD"
    if node.op_type == "DepthToSpace":
        c = combined("div", c, block * block)
        split = [n, c, block, block, h, w] if by_channel else [n, block, block, c, h, w]
        order = (0, 1, 4, 2, 5, 3) if by_channel else (0, 3, 4, 1, 5, 2)
        after = [n, c, combined("mul", h, block), combined("mul", w, block)]
    else:
        h, w = combined("div", h, block), combined("div", w, block)
        split = [n, c, h, block, w, block]
        order = (0, 1, 3, 5, 2, 4) if by_channel else (0, 3, 5, 1, 2, 4)
        after = [n, combined("mul", c, block * block), h, w]
    first = reshaped(layer, x, y, split, [n])
    second = layer.step("transpose", y, x=first, perm=order)
    first.dims = second.dims = ()
    layer.outputs[y] = reshaped(layer, second, y, after, [n])
