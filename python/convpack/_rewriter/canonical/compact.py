"""Computes a node from compact arrays, which have one element along an axis where all are equal.

So a constant that is repeated for each image is computed once, and the batch may be open.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute
from convpack._limits import LARGEST_FOLDED_CONSTANT, MOST_HELD, MOST_PRECOMPUTED_PRODUCTS
from convpack._rewriter.arithmetic import count_products
from convpack._rewriter.canonical.extents import ONE, Extent, extents_of
from convpack._rewriter.canonical.shapes import Inference
from convpack._rewriter.canonical.sizes import SizeTable
from convpack._rewriter.instructions import INSTRUCTION_OF
from convpack._rewriter.layers.arrangement import RESHAPES
from convpack._rewriter.verify.evaluate import CannotRun, Runner

_GATHERS = {"Gather", "GatherND", "GatherElements"}
_CASTS = {"Cast", "CastLike"}
_REDUCTIONS = {f"Reduce{kind}" for kind in ("Sum", "Mean", "Min", "Max", "L2", "SumSquare")}
_ALONG_AN_AXIS = {"Concat", "Split", "Gather"}
_FROM_AN_AXIS = {"Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"}
_FOR_EACH_IMAGE = {"Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"}

VIEWS = {*RESHAPES, "Identity", "Expand", "Tile", "ConstantOfShape", "Transpose", "Slice", "Split"}
ELEMENTWISE = {*INSTRUCTION_OF, *_CASTS, "Gelu", "Mod"} - {"PRelu"}
OPERATORS = VIEWS | ELEMENTWISE | _REDUCTIONS | _ALONG_AN_AXIS | _FROM_AN_AXIS | _FOR_EACH_IMAGE
OPERATORS |= _GATHERS | {"MatMul", "Gemm", "Einsum", "CumSum", "Resize", "Upsample", "Pad"}


class NotComputed(Exception):
    """An operand is unknown, a size that matters is open, or the node is past a limit."""


def data_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements it needs in any case."""
    inputs = _graph.present_inputs(node)
    if node.op_type == "ConstantOfShape":
        return []
    return inputs[:1] if _only_picks(node) or node.op_type in _CASTS else inputs


def compacted(array: Array) -> Array:
    bits = array.view(f"u{array.itemsize}")  # So that NaNs are equal, and zeros have signs.
    for axis in range(array.ndim):
        first = bits[(slice(None),) * axis + (slice(1),)]
        bits = first if (bits == first).all() else bits
    # A copy lets the rest go.
    return array if bits.shape == array.shape else bits.view(array.dtype).copy()


def broadcasts_to(array: Array, dims: Sequence[int | str | None]) -> bool:
    pairs = zip(array.shape, dims, strict=False)
    return array.ndim == len(dims) and all(own in (1, size) for own, size in pairs)


class Evaluator:
    def __init__(self, opset: int, array_of: Callable[[ir.Value], Array]) -> None:
        """`array_of` gives a value's compact array, or raises NotComputed."""
        self._opset, self._array_of = opset, array_of
        self._products_left = MOST_PRECOMPUTED_PRODUCTS

    def results(self, node: ir.Node, room: int) -> list[Array]:
        """`room` is the most elements that it may compute."""
        ranks = [len(_graph.static_dims(y)) for y in node.outputs]
        if node.op_type == "ConstantOfShape":
            fill = attribute(node, "value", ir.tensor(np.float32(0))).numpy()
            return [fill.reshape([1] * ranks[0])]
        x = self._array_of(_graph.first_input(node))
        if x.size == 1 and _only_picks(node):
            return [x.reshape([1] * rank) for rank in ranks]
        is_cut = node.op_type in ("Slice", "Split", "Gather")
        if is_cut and all(x.shape[axis] == 1 for axis in _mixed_axes(node, 0, x.ndim)):
            return [_cut_from_repeats(x, node, rank) for rank in ranks]
        if node.op_type in ("Identity", "Expand"):
            return [x.reshape((1,) * (ranks[0] - x.ndim) + x.shape)]
        if node.op_type == "Tile":
            return [_tiled(x, node.outputs[0])]
        if node.op_type in RESHAPES:
            return [_reshaped(x, _graph.first_input(node), node.outputs[0])]
        return list(map(compacted, self._run(node, self._operands(node), room)))

    def _operands(self, node: ir.Node) -> list[Array | None]:
        inputs = node.inputs[:1] if node.op_type in _CASTS else node.inputs
        arrays = [None if x is None else self._array_of(x) for x in inputs]
        present = [array for array in arrays if array is not None]
        for index, (x, array) in enumerate(zip(inputs, arrays, strict=True)):
            if x is None or array is None:
                continue
            axes = list(_mixed_axes(node, index, array.ndim))
            if node.op_type == "Concat":
                axes += [a for part in present for a, size in enumerate(part.shape) if size > 1]
            arrays[index] = _whole_along(array, x, axes, MOST_HELD)
        return arrays

    def _run(self, node: ir.Node, operands: Sequence[Array | None], room: int) -> list[Array]:
        """In ONNX Runtime, since ONNX's reference has only the newest meaning of some operators."""
        wide = [x if x is None else x.astype(_wide(x.dtype), copy=False) for x in operands]
        inputs = [x if x is None else _graph.constant_value(f"x{i}", x) for i, x in enumerate(wide)]
        types = [y.dtype.numpy() for y in node.outputs if y.dtype is not None]
        outputs = [ir.val(f"y{index}") for index in range(len(types))]
        if node.op_type in _CASTS:
            to = ir.DataType.from_numpy(_wide(types[0]))
            alone = ir.node("Cast", inputs, {"to": to}, outputs=outputs)
        else:
            alone = ir.node(node.op_type, inputs, dict(node.attributes), outputs=outputs)
        opsets = {"": self._opset}
        Inference(opsets, SizeTable()).infer(alone)
        products = count_products([alone], {})
        if sum(map(_graph.elements_of, outputs)) > room or products > self._products_left:
            raise NotComputed
        self._products_left -= products
        graph = ir.Graph(
            [],
            outputs,
            nodes=[alone],
            initializers=_graph.present_inputs(alone),
            opset_imports=opsets,
        )
        try:
            results = Runner(ir.Model(graph, ir_version=8)).run({})
        except CannotRun as error:
            raise NotComputed from error
        with np.errstate(over="ignore"):
            return [y.astype(dtype, copy=False) for y, dtype in zip(results, types, strict=True)]


def _wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if ir.DataType.from_numpy(dtype) in _graph.HALF_TYPES else dtype


def _only_picks(node: ir.Node) -> bool:
    """Whether each element of its results is one of its first input's."""
    if node.op_type in ("Resize", "Upsample"):
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return bool(attribute(node, "mode", "nearest") == "nearest" and not crops)
    return node.op_type in VIEWS or node.op_type in _GATHERS


def _mixed_axes(node: ir.Node, index: int, rank: int) -> Iterable[int]:
    """Of that input. Along any other axis, the node treats all places alike and apart."""
    kind, axes = node.op_type, None
    if kind in ELEMENTWISE or kind == "Transpose" or rank == 0:
        return ()
    if kind == "MatMul":
        return [-2 if index == 1 and rank > 1 else -1]
    if kind in _ALONG_AN_AXIS and (index == 0 or kind == "Concat"):
        return [attribute(node, "axis", 0)]
    if index > 0:
        return () if (kind, index) == ("Gemm", 2) else range(rank)
    if kind == "Gemm":
        return [-2 if attribute(node, "transA") and rank > 1 else -1]
    if kind in _FROM_AN_AXIS and "axis" in node.attributes:
        return range(attribute(node, "axis") % rank, rank)
    # Whichever axis those default to, it is not the first of several.
    if kind in _FROM_AN_AXIS or (kind in _FOR_EACH_IMAGE and len(node.outputs) == 1):
        return range(min(1, rank - 1), rank)
    if kind in (*_REDUCTIONS, "CumSum", "Slice"):
        axes = _graph.operand(node, 3 if kind == "Slice" else 1, "axes")
    return range(rank) if axes is None or not axes.size else map(int, axes.flat)


def _whole_along(array: Array, value: ir.Value, axes: Iterable[int], most: int) -> Array:
    shape, dims = list(array.shape), _graph.static_dims(value)
    for axis in axes:
        if (size := dims[axis]) is None:
            raise NotComputed
        shape[axis] = size
    if math.prod(shape) > max(most, array.size):
        raise NotComputed
    return np.broadcast_to(array, shape)


def _cut_from_repeats(x: Array, node: ir.Node, rank: int) -> Array:
    if node.op_type != "Gather":
        return x
    axis = attribute(node, "axis", 0) % x.ndim
    return x.reshape(x.shape[:axis] + (1,) * (rank - x.ndim + 1) + x.shape[axis + 1 :])


def _tiled(x: Array, y: ir.Value) -> Array:
    pairs = zip(x.shape, _graph.static_dims(y), strict=True)
    counts = [1 if own == 1 else (size or 0) // own for own, size in pairs]
    if not 0 < x.size * math.prod(counts) <= max(x.size, LARGEST_FOLDED_CONSTANT):
        raise NotComputed
    return np.tile(x, counts)


def _runs_of(starts: Sequence[Extent], shared: set[Extent]) -> list[Extent]:
    """For each axis, the start of its run."""
    runs = [ONE]
    for start in starts[:-1]:
        runs.append(start if start in shared else runs[-1])
    return runs[1:]


def _reshaped(array: Array, x: ir.Value, y: ir.Value) -> Array:
    """A reshape moves elements only within runs of axes, whose sizes have equal products."""
    before, after = extents_of(x) or (), extents_of(y) or ()
    starts = [list(itertools.accumulate(s, operator.mul, initial=ONE)) for s in (before, after)]
    if starts[0][-1] != starts[1][-1]:
        raise NotComputed
    shared = set(starts[0]) & set(starts[1])
    runs_before, runs_after = (_runs_of(own, shared) for own in starts)
    varied = {run for run, size in zip(runs_before, array.shape, strict=True) if size > 1}
    axes = [axis for axis, run in enumerate(runs_before) if run in varied]
    # Repeats that end up inside an axis would have to be stored, and read, again and again.
    whole = _whole_along(array, x, axes, LARGEST_FOLDED_CONSTANT)
    shape = [s.fixed or 0 if run in varied else 1 for run, s in zip(runs_after, after, strict=True)]
    if 0 in shape:
        raise NotComputed
    return compacted(whole.reshape(shape))
