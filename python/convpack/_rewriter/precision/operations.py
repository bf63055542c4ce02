"""Steps and standard nodes alike, as what matters for choosing their types."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import FLOAT_TYPES, Array, is_standard
from convpack._rewriter.format.nodes import is_region, steps_of
from convpack._rewriter.format.steps import (
    FACTORS,
    PRODUCTS,
    SIZES,
    VIEWS,
    Instruction,
    Result,
    Step,
)
from convpack._rewriter.instructions import INSTRUCTIONS, instruction_of
from convpack._rewriter.shifts.movement import data_ports

# From here on, fp16 has no fractions: such constants are masks, offsets or coordinates.
_LARGE = 2048

# Pixels of up to 255 overflow fp16 when they are multiplied by more than this.
_LARGEST_GAIN = 256

_FEW_TERMS = 8

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention")
_MOVES = {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"}
_MOVES |= {"Pad", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Resize", "Upsample"}
_MOVES |= {"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"}
# Runtimes compute the statistics of these in fp32, whatever their type.
_NORMS = {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
_FOLLOWERS = {*_NORMS, "BatchNormalization", "Softmax", "Gelu", "Selu", "Concat"}
_COUNTERS = {"Shape", "Size", "Range", "ArgMax", "ArgMin", "NonZero", "CumSum"}
_SUMS = {"ReduceSum", "ReduceSumSquare", "ReduceProd", "ReduceL1"}


class Magnitude(enum.IntEnum):
    BOUNDED = 0
    PLAIN = 1
    WIDE = 2
    """It may need fp32's range or resolution at another size or scale of input."""


@dataclass(eq=False)
class Operation:
    name: str = ""
    results: Sequence[str] = ()
    """The names of its tensors."""
    role: Literal["product", "view", "move", "any", "all", "fixed"] = "fixed"
    """A product gains from a half type. A view takes that of what it reads, and so may a move.
    The next two may follow if any or all of what they read is half, and a product needs it."""
    sources: list["Operation"] = field(default_factory=list)
    """The computed floats that it reads. A product's factors come first."""
    factors: int = 0
    sensitive: list["Operation"] = field(default_factory=list)
    """Those sources that should not be rounded for its sake."""
    magnitude: Magnitude = Magnitude.PLAIN
    gain: float = 1.0
    """By how much single numbers have multiplied it, as when cells become pixels and then areas."""
    is_float: bool = False
    is_plain: bool = True
    """Whether a product adds no other tensor to its result, and no offsets."""
    has_wide_sum: bool = False
    """Whether a product's scale or bias makes it wide before its program."""
    dtype: ir.DataType | None = None
    """Of its result."""
    weights: Sequence[tuple[Array, Array | None]] = ()
    """The constants that take its type, each with any scale, with filters along the first axis."""
    origin: "Operation | None" = None
    """The tensor whose elements it has in another order."""
    is_step: bool = False

    @property
    def is_wide(self) -> bool:
        return self.magnitude == Magnitude.WIDE or self.gain > _LARGEST_GAIN


Term = Operation | Array | float


def _magnitude_of(term: Term) -> Magnitude:
    if isinstance(term, Operation):
        return term.magnitude
    sizes = np.abs(np.asarray(term, np.float32))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return Magnitude.WIDE if largest >= _LARGE else Magnitude(largest > 1)


def _gain_of(term: Term) -> float:
    """Numbers that differ were trained, and make up for the sizes of what they multiply."""
    if isinstance(term, Operation):
        return term.gain
    sizes = np.abs(np.asarray(term, np.float32))
    return float(sizes.max()) if sizes.size and sizes.min() == sizes.max() else 1.0


def _is_clipped(terms: Sequence[Term]) -> bool:
    bounds = [np.abs(term).max() for term in terms[1:] if not isinstance(term, Operation)]
    return len(bounds) == 2 and max(bounds) < _LARGE


def _gain(name: str, terms: Sequence[Term]) -> float:
    """Of an instruction's result."""
    if name in ("mul", "affine"):
        return _gain_of(terms[0]) * _gain_of(terms[1])
    if name == "div" and isinstance(terms[1], Operation):
        return _gain_of(terms[0]) / max(terms[1].gain, 1.0)
    if name == "div":
        return _gain_of(terms[0]) / (_gain_of(terms[1]) or 1.0)
    gains = [term.gain for term in terms if isinstance(term, Operation)]
    if name == "clip" and _is_clipped(terms):
        return 1.0
    return max(gains, default=1.0) if INSTRUCTIONS[name].gives == "any" else 1.0


def _apply(name: str, terms: Sequence[Term], sensitive: list[Operation]) -> Magnitude:
    """The magnitude of an instruction's result."""
    meaning, magnitudes = INSTRUCTIONS[name], [_magnitude_of(term) for term in terms]
    computed = [term for term in terms if isinstance(term, Operation)]
    if meaning.is_sensitive or meaning.is_stepped:
        sensitive += computed
    if name == "div" and isinstance(terms[1], Operation):
        sensitive.append(terms[1])
        return Magnitude.PLAIN  # As when a norm divides by a deviation.
    if name == "div":
        with np.errstate(divide="ignore"):
            return max(magnitudes[0], _magnitude_of(1 / np.asarray(terms[1], np.float32)))
    if name == "pow" and not isinstance(terms[1], Operation) and np.all(np.asarray(terms[1]) < 1):
        return Magnitude.PLAIN
    if name == "pow" or (name == "mul" and terms[0] is terms[1]):
        return Magnitude.WIDE if magnitudes[0] else Magnitude.BOUNDED
    if name == "clip":
        return Magnitude.PLAIN if _is_clipped(terms) else magnitudes[0]
    fixed = {"bounded": Magnitude.BOUNDED, "tame": Magnitude.PLAIN, "huge": Magnitude.WIDE}
    return fixed.get(meaning.gives, max(magnitudes))


class Operations:
    def __init__(self, model: ir.Model) -> None:
        self.of: dict[ir.Node | Step, Operation] = {}
        """In order of execution."""
        self.of_value: dict[ir.Value, Operation] = {}
        for node in model.graph.all_nodes():
            if is_region(node):
                self._add_region(node)
            else:
                self.of[node] = self._of_node(node)
                self.of_value |= dict.fromkeys(node.outputs, self.of[node])

    def _source(self, value: ir.Value) -> Operation:
        given = Operation(
            results=[value.name or ""], is_float=value.dtype in FLOAT_TYPES, dtype=value.dtype
        )
        return self.of_value.setdefault(value, given)

    def _add_region(self, node: ir.Node) -> None:
        inputs, outputs = iter(_graph.present_inputs(node)), iter(node.outputs)
        known: dict[Step, Operation] = {}
        for step in steps_of(node):
            if step.kind == "input":
                known[step] = self._source(next(inputs))
            elif step.kind == "constant":
                is_weights = step.data.size > 2**16 or step.type.dtype not in FLOAT_TYPES
                known[step] = Operation(
                    magnitude=Magnitude.PLAIN if is_weights else _magnitude_of(step.data)
                )
            elif step.kind == "output":
                self.of_value[next(outputs)] = known[step["x"]]
            elif step.kind not in SIZES:
                self.of[step] = known[step] = _of_step(step, known)

    def _of_node(self, node: ir.Node) -> Operation:
        y, kind = next(iter(node.outputs), None), node.op_type if node.domain == "" else ""
        dtype = None if y is None else y.dtype
        op = Operation(node.name or "", [v.name or "" for v in node.outputs], dtype=dtype)
        op.is_float = dtype in FLOAT_TYPES and isinstance(y and y.type, ir.TensorType)
        data = [node.inputs[port] for port in lowered_ports(node)]
        data = [x for x in data if x and x.dtype != ir.DataType.STRING]
        terms: list[Term] = [
            self._source(x) if (array := _graph.constant(x)) is None else array for x in data if x
        ]
        op.sources = [term for term in terms if isinstance(term, Operation)]
        op.weights = [(term, None) for term in terms if isinstance(term, np.ndarray)]
        magnitudes = [source.magnitude for source in op.sources]
        op.magnitude = max(magnitudes, default=Magnitude.PLAIN)
        if kind in (*_MOVES, "Concat", "Cast", "CastLike"):
            op.gain = max((source.gain for source in op.sources), default=1.0)
        name = instruction_of(node)
        if name is not None and terms:
            op.magnitude, op.gain = _apply(name, terms, op.sensitive), _gain(name, terms)
            meaning = INSTRUCTIONS[name]
            if not (op.sensitive or meaning.is_sensitive or meaning.is_stepped or kind == "Sum"):
                op.role = "any" if kind == "Add" else "all"
        elif kind in _PRODUCTS:
            op.role, op.factors = "product", len(op.sources)
            op.magnitude = max(op.magnitude, _product_magnitude(node, op.sources))
            has_offsets = len(terms) == 3 and _magnitude_of(terms[2]) == Magnitude.WIDE
            if has_offsets or any(source.is_wide for source in op.sources):
                op.magnitude = Magnitude.WIDE
        elif kind in _MOVES:
            op.role = "move"
            if kind in ("Transpose", "Reshape", "Flatten"):
                op.origin = next((source.origin or source for source in op.sources), None)
        elif kind in _FOLLOWERS:
            op.role = "any" if kind == "Concat" else "all"
            if kind == "Softmax" or kind in _NORMS:
                op.magnitude = Magnitude(kind != "Softmax")
        elif kind in _COUNTERS or kind in _SUMS:
            op.magnitude = Magnitude.WIDE
        elif kind not in ("Cast", "CastLike", "ReduceMean", "ReduceMax", "ReduceMin"):
            op.magnitude, op.sensitive = Magnitude.PLAIN, op.sources
        return op


def lowered_ports(node: ir.Node) -> list[int]:
    """The inputs that share the type of its result."""
    if is_standard(node, *_MOVES, "Cast", "CastLike") or node.op_type.startswith("Reduce"):
        return [0, 2] if node.op_type == "Pad" and _graph.input_at(node, 2) else [0]
    if is_standard(node, "Concat"):
        return data_ports(node) or []
    return [i for i, x in enumerate(node.inputs) if x is not None and x.dtype != ir.DataType.BOOL]


def _product_magnitude(node: ir.Node, factors: list[Operation]) -> Magnitude:
    if not is_standard(node, "MatMul", "Einsum") or len(factors) != 2:
        return Magnitude.PLAIN
    x, y = _graph.present_inputs(node)[:2]
    return _sum_magnitude(factors, [*_graph.static_dims(x)[-1:], *_graph.static_dims(y)[-2:-1]])


def _sum_magnitude(factors: list[Operation], depths: list[int | None]) -> Magnitude:
    """A sum grows with an open axis unless a softmax weighs it, and a Gram matrix sums squares."""
    if Magnitude.BOUNDED in (factor.magnitude for factor in factors):
        return Magnitude.PLAIN
    first, second = (factor.origin or factor for factor in factors)
    is_gram = first is second and len(first.results) == 1
    return Magnitude.WIDE if is_gram or not any(depths) else Magnitude.PLAIN


def _of_step(step: Step, known: Mapping[Step, Operation]) -> Operation:
    op = Operation(step.name, [step.result], dtype=step.type.dtype, is_step=True)
    op.is_float = step.type.dtype in FLOAT_TYPES
    xs = step.factors() or [*step.get("xs", ()), *filter(None, [step.get("x")])]
    op.sources = [known[x] for x in (*xs, *step.operands()) if x.kind != "constant"]
    op.magnitude = max((known[x].magnitude for x in xs), default=Magnitude.PLAIN)
    if step.kind in PRODUCTS:
        op.has_wide_sum = _has_wide_sum(step)
        is_wide = op.has_wide_sum or any(known[x].is_wide for x in xs)
        op.magnitude = Magnitude.WIDE if is_wide else Magnitude.PLAIN
        op.is_plain = not any(sum(size != 1 for size in x.dims) > 1 for x in step.operands())
        op.is_plain &= not any(map(_adds_offsets, step.program))
        if step["w"].type.dtype in FLOAT_TYPES:
            op.role, op.factors = "product", int(step["x"].kind != "constant")
            op.weights = [_filters_first(step)]
    elif step.kind in FACTORS:
        op.role, op.factors = "product", sum(x.kind != "constant" for x in xs)
        op.weights = [(x.data, None) for x in xs if x.kind == "constant"]
        op.is_plain = not step.operands()
        if step.kind == "attention":
            # Its scores stay in fp32, and its result is a mean of the values.
            op.magnitude = known[step["v"]].magnitude
        else:
            depths = [*xs[0].dims[-1:], *xs[1].dims[-2:-1]]
            op.magnitude = max(op.magnitude, _sum_magnitude([known[x] for x in xs], depths))
    elif step.kind in VIEWS and step.kind != "concat":
        op.role = "view"
        op.origin = None if step.kind == "slice" else known[xs[0]].origin or known[xs[0]]
    else:
        moves = step.kind in ("shift", "pool", "resize", "pad", "gather", "roll")
        moves = moves and not step.program
        op.role = (
            "move" if moves and _magnitude_of(step.get("value", 0)) < Magnitude.WIDE else "any"
        )
        op.magnitude = max(op.magnitude, _magnitude_of(step.get("value", 0)))
        if step.kind == "norm":
            op.magnitude = Magnitude(step["measure"] != "l2")
        elif step.kind in ("softmax", "batch_norm"):
            op.magnitude = Magnitude(step.kind != "softmax" or bool(step.get("log")))
        elif step.get("reduction") in ("sum", "sum_squares") and not _is_short_sum(step):
            op.magnitude = Magnitude.WIDE

    if op.role in ("view", "move") or step.kind == "concat":
        op.gain = max(known[x].gain for x in xs)

    # Each result stands for the sources that it was computed from.
    results = [Operation(sources=[known[x] for x in xs], magnitude=op.magnitude, gain=op.gain)]
    for instruction in step.program:
        terms: list[Term] = [
            results[x.index] if isinstance(x, Result)
            else x if not isinstance(x, Step)
            else x.data if x.kind == "constant"
            else known[x]
            for x in instruction.operands
        ]  # fmt: skip
        sensitive: list[Operation] = []
        magnitude = _apply(instruction.name, terms, sensitive)
        op.sensitive += [
            s for term in sensitive for s in (term.sources if term in results else [term])
        ]
        read = (term for term in terms if isinstance(term, Operation))
        sources = [s for term in read for s in (term.sources if term in results else [term])]
        sources, gain = list(dict.fromkeys(sources)), _gain(instruction.name, terms)
        results.append(Operation(sources=sources, magnitude=magnitude, gain=gain))
    op.magnitude, op.gain = results[-1].magnitude, results[-1].gain
    return op


def _is_short_sum(step: Step) -> bool:
    """Such as over the branches of a split attention, which could as well be a few Adds."""
    dims = dict(enumerate(step["x"].dims))
    terms = math.prod(dims.get(axis) or math.inf for axis in step["axes"])
    return bool(step["reduction"] == "sum" and terms <= _FEW_TERMS)


def _has_wide_sum(step: Step) -> bool:
    bias, scale = step.get("bias"), step.get("scale")
    if bias is not None and _magnitude_of(bias.data) == Magnitude.WIDE:
        return True
    return scale is not None and _gain_of(scale.data) >= _LARGE


def _adds_offsets(instruction: Instruction) -> bool:
    """Such as the cells of a detector's grid, beside which fp16 has few digits left."""
    constants = (x for x in instruction.operands[-1:] if isinstance(x, Step))
    return instruction.name in ("add", "sub", "affine") and any(
        x.kind == "constant" and _magnitude_of(x.data) > Magnitude.BOUNDED for x in constants
    )


def _filters_first(step: Step) -> tuple[Array, Array | None]:
    weights, scale = step["w"].data, step.get("scale")
    if step.kind == "conv_transpose":
        groups = weights.reshape(step["group"], -1, *weights.shape[1:]).swapaxes(1, 2)
        weights = groups.reshape(-1, groups[0, 0].size)
    elif step.kind == "matmul" and not step.get("transposed"):
        weights = weights.T
    return weights, None if scale is None else scale.data
