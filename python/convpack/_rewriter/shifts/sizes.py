"""How the open sizes of tensors depend on each other.

An exporter often computes a shift's bounds from the model's input, several strided layers
earlier. ONNX's inference forgets that relation at the first convolution, so this keeps it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute
from convpack._rewriter.canonical.shapes import SAME_SHAPE_AS
from convpack._rewriter.instructions import INSTRUCTION_OF

_SAME_SHAPE = {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "Gelu", "Selu"}
_SAME_SHAPE |= {"GroupNormalization", "Softmax", "Dropout", "Identity", "Cast"}
_WINDOWED = {"Conv", "MaxPool", "AveragePool"}


@dataclass(frozen=True)
class OpenSize:
    """`(root + offset) // divisor`, where the root is a size that could be anything."""

    root: Hashable
    offset: int = 0
    divisor: int = 1


Size = int | OpenSize
Roots = Mapping[Hashable, int]


def resolve(sizes: list[Size], roots: Roots) -> tuple[int, ...]:
    return tuple(
        size if isinstance(size, int) else (roots[size.root] + size.offset) // size.divisor
        for size in sizes
    )


def _then(size: Size, offset: int, divisor: int) -> Size:
    if isinstance(size, int):
        return (size + offset) // divisor
    return OpenSize(size.root, size.offset + offset * size.divisor, size.divisor * divisor)


class Sizes:
    def __init__(self) -> None:
        self._known: dict[ir.Value, list[Size] | None] = {}

    def of(self, value: ir.Value) -> list[Size] | None:
        """None if even the rank is unknown."""
        pending = [value]
        while pending:
            missing = [x for x in _sources(pending[-1]) if x not in self._known]
            if missing:
                pending += missing
            elif (top := pending.pop()) not in self._known:
                self._known[top] = self._combined(top)
        return self._known[value]

    def _combined(self, value: ir.Value) -> list[Size] | None:
        sources = [self._known[source] for source in _sources(value)]
        known = [sizes for sizes in sources if sizes is not None]
        producer, derived = value.producer(), None
        if SAME_SHAPE_AS in value.meta and known:
            return known[0]
        if producer is not None and known and len(known) == len(sources):
            derived = _derive(producer, known)
        if derived is None and value.shape is None:
            return None
        declared = list(value.shape or ())
        if derived is None or (declared and len(declared) != len(derived)):
            derived = [None] * len(declared)
        sizes: list[Size] = []
        for axis, size in enumerate(derived):
            dim = declared[axis] if declared else ir.SymbolicDim(None)
            if isinstance(dim, int):
                sizes.append(dim)
            else:
                sizes.append(OpenSize(dim.value or (value, axis)) if size is None else size)
        return sizes


def _sources(value: ir.Value) -> list[ir.Value]:
    if SAME_SHAPE_AS in value.meta:
        return [value.meta[SAME_SHAPE_AS]]
    node = value.producer()
    if node is None or value.index() != 0:
        return []
    inputs = _graph.present_inputs(node)
    if _graph.is_standard(node, *INSTRUCTION_OF, "MatMul"):
        return inputs
    if _graph.is_standard(node, *_SAME_SHAPE, *_WINDOWED, "Transpose", "Concat"):
        return inputs[:2] if node.op_type == "Conv" else inputs[:1]
    return []


def _derive(node: ir.Node, sources: list[list[Size]]) -> list[Size | None] | None:
    """None stands for what cannot be told."""
    x = sources[0]
    if node.op_type in INSTRUCTION_OF:
        rank = max(map(len, sources))
        axes = zip(*([1] * (rank - len(sizes)) + sizes for sizes in sources), strict=True)
        wide = [set(sizes) - {1} or {1} for sizes in axes]
        return [sizes.pop() if len(sizes) == 1 else None for sizes in wide]
    if node.op_type == "MatMul":
        return [*x[:-1], sources[1][1]] if len(sources[1]) == 2 else None
    if node.op_type == "Transpose":
        return [x[axis] for axis in attribute(node, "perm", range(len(x))[::-1])]
    if node.op_type == "Concat":
        return [None if axis == attribute(node, "axis") % len(x) else n for axis, n in enumerate(x)]
    if node.op_type in _WINDOWED:
        return _windowed(node, x, sources[1] if node.op_type == "Conv" else None)
    return list(x)


def _windowed(node: ir.Node, x: list[Size], weights: list[Size] | None) -> list[Size | None]:
    axes = len(x) - 2
    kernel = attribute(node, "kernel_shape") or (weights or [])[2:] or [None] * axes
    strides = attribute(node, "strides") or [1] * axes
    dilations = attribute(node, "dilations") or [1] * axes
    pads = attribute(node, "pads") or [0] * 2 * axes
    result: list[Size | None] = [x[0], weights[0] if weights else x[1]]
    for i, size in enumerate(x[2:]):
        if attribute(node, "auto_pad", "").startswith("SAME"):
            result.append(_then(size, strides[i] - 1, strides[i]))
        elif attribute(node, "ceil_mode", 0) or not isinstance(taps := kernel[i], int):
            result.append(None)
        else:
            slack = pads[i] + pads[axes + i] - (taps - 1) * dilations[i] - 1
            result.append(_then(size, slack + strides[i], strides[i]))
    return result
