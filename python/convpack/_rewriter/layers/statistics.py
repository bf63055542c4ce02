"""Finds a norm that is written out, by what its nodes compute from one tensor x.

Each value is a polynomial in x, its mean, its mean square, and one root of those. So the textbook's
`(x - mean) / sqrt(variance + eps)` and TensorFlow's `x * k + (beta - mean * k)` come out the same,
whether the variance is the mean of squared deviations or `mean(x * x) - mean(x) ** 2`.
"""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, extents_of, total
from convpack._rewriter.layers.affine import Affine, fits_fp32
from convpack._rewriter.layers.layer import Scope

REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool")

_MOST_NODES = 40


class _Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    square: int = 0
    """Of the mean of x * x."""
    root: int = 0
    elements: int = 0
    """Of the number of elements, where that is open."""


_NUMBER, _X, _MEAN, _SQUARE = _Powers(), _Powers(x=1), _Powers(mean=1), _Powers(square=1)


@dataclass(frozen=True)
class _Root:
    measure: str
    epsilon: float


class _NotANorm(Exception):
    pass


@dataclass(frozen=True)
class _Term:
    terms: dict[_Powers, Array | float]
    root: _Root | None = None
    is_squeezed: bool = False
    """Whether a reduction dropped its axes."""
    floor: float = 0.0
    """It is the larger of the polynomial and this, if this is not 0. Only a root may follow."""
    is_absolute: bool = False
    """It is the polynomial's magnitude. Only a square may follow."""

    def plain(self) -> "_Term":
        if self.floor or self.is_absolute:
            raise _NotANorm
        return self

    def number(self) -> float:
        value = self.plain().terms.get(_NUMBER, 0.0)
        if self.terms.keys() - {_NUMBER} or np.ndim(value):
            raise _NotANorm
        return float(value)

    def _with(self, other: "_Term", terms: list[tuple[_Powers, Array | float]]) -> "_Term":
        both = (self.plain(), other.plain())
        roots = {each.root for each in both} - {None}
        layouts = {
            each.is_squeezed
            for each in both
            if any(powers != _NUMBER or np.ndim(c) for powers, c in each.terms.items())
        }
        if len(roots) > 1 or len(layouts) > 1 or any(powers.x > 2 for powers, _ in terms):
            raise _NotANorm
        sums: dict[_Powers, Array | float] = {}
        for powers, coefficient in terms:
            sums[powers] = sums.get(powers, 0.0) + coefficient
        kept = {powers: c for powers, c in sums.items() if np.any(c)}
        if len(kept) > _MOST_NODES:
            raise _NotANorm
        return _Term(kept, next(iter(roots), None), True in layouts)

    def __add__(self, other: "_Term") -> "_Term":
        return self._with(other, [*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: "_Term") -> "_Term":
        products = [
            (_Powers(*map(operator.add, a, b)), c * d)
            for a, c in self.terms.items()
            for b, d in other.terms.items()
        ]
        return self._with(other, products)

    def squared(self) -> "_Term":
        signed = replace(self, is_absolute=False)
        return signed * signed

    def inverted(self) -> "_Term":
        if len(self.plain().terms) != 1:
            raise _NotANorm
        ((powers, coefficient),) = self.terms.items()
        if powers.x or powers.mean or powers.square:
            raise _NotANorm
        return replace(self, terms={_Powers(*map(operator.neg, powers)): 1 / coefficient})


def _number(value: Array | float) -> _Term:
    return _Term({_NUMBER: value})


@dataclass(frozen=True)
class WrittenNorm:
    x: ir.Value
    axes: tuple[int, ...]
    measure: str
    epsilon: float
    nodes: list[ir.Node]
    """The last one gives the result."""
    after: Affine = field(default_factory=Affine)


def reduced_axes(node: ir.Node) -> tuple[int, ...] | None:
    rank = _graph.rank(first_input(node))
    if not rank or node.op_type.startswith("Global"):
        return tuple(range(2, rank or 0)) or None
    given = _graph.operand(node, 1, "axes", [])
    if given is None or (not given.size and attribute(node, "noop_with_empty_axes")):
        return None
    return tuple(sorted({int(axis) % rank for axis in given.flat} or range(rank)))


def find_norm(scope: Scope, reduction: ir.Node) -> WrittenNorm | None:
    """The norm whose first statistic this node takes."""
    x, axes = first_input(reduction), reduced_axes(reduction)
    while (node := x.producer()) and scope.is_free(node) and _squares(node):
        x = first_input(node)
    candidates = [x]
    # The statistics may be taken of a wider copy, and applied to the tensor itself.
    if (node := x.producer()) and scope.is_free(node) and is_standard(node, "Cast"):
        candidates.append(first_input(node))
    for x in candidates if axes else ():
        if axes and x.dtype in _graph.FLOAT_TYPES and extents_of(x) and not _graph.is_constant(x):
            found = _Algebra(scope, x, axes).find()
            if found is not None and reduction in found.nodes:
                return found
    return None


def _squares(node: ir.Node) -> bool:
    is_product = is_standard(node, "Mul") and node.inputs[0] is node.inputs[1]
    return is_product or is_standard(node, "Pow", "Abs")


class _Algebra:
    def __init__(self, scope: Scope, x: ir.Value, axes: tuple[int, ...]) -> None:
        self._scope, self._x, self._axes = scope, x, axes
        self._shape = extents_of(x) or ()
        self._kept = tuple(ONE if a in axes else size for a, size in enumerate(self._shape))
        self._count = total(self._shape[axis] for axis in axes).fixed
        self._known = {x: _Term({_X: 1.0})}

    def find(self) -> WrittenNorm | None:
        needs: dict[ir.Value, list[ir.Node]] = {self._x: []}
        values = [self._x]
        for value in values:
            for node in value.consumers()[:_MOST_NODES]:
                y = node.outputs[0]
                if y in self._known or len(values) > _MOST_NODES or node.graph is not value.graph:
                    continue
                if not self._scope.is_free(node) or y.dtype not in _graph.FLOAT_TYPES:
                    continue
                try:
                    with np.errstate(all="ignore"):
                        self._known[y] = self._evaluate(node)
                except _NotANorm:
                    continue
                earlier = (n for operand in node.inputs if operand in needs for n in needs[operand])
                needs[y] = [*dict.fromkeys(earlier), node]
                values.append(y)
                found = self._classify(self._known[y], needs[y])
                if found and extents_of(y) == self._shape and self._scope.is_closed(needs[y]):
                    return found
        return None

    def _operand(self, value: ir.Value | None) -> _Term:
        if value is not None and value in self._known:
            return self._known[value]
        array = _graph.constant(value)
        if value is None or array is None or array.ndim > len(self._shape):
            raise _NotANorm
        pairs = zip(array.shape[::-1], self._shape[::-1], strict=False)
        if sum(size > 1 for size in array.shape) > 1 or any(
            n not in (1, e.fixed) for n, e in pairs
        ):
            raise _NotANorm
        return _number(float(array.item()) if array.size == 1 else array.astype(np.float64))

    def _evaluate(self, node: ir.Node) -> _Term:
        kind, a = node.op_type, self._operand(node.inputs[0])
        if kind in REDUCTIONS:
            return self._reduced(node, a)
        if kind in ("Unsqueeze", "Reshape", "Expand"):
            return self._restored(node, a)
        match kind:
            case "Cast" | "Identity":
                return a
            case "Abs":
                return replace(a.plain(), is_absolute=True)
            case "Neg":
                return a * _number(-1.0)
            case "Sqrt":
                return self._root(a)
            case "Reciprocal":
                return a.inverted()
            case "Relu":
                return self._at_least(a, 0.0)
            case "Clip":
                low = _graph.operand(node, 1, "min")
                high = _graph.operand(node, 2, "max", math.inf)
                if low is None or high is None or float(high.item()) < np.finfo(np.float32).max:
                    raise _NotANorm
                return self._at_least(a, float(low.item()))
        if len(node.inputs) != 2:
            raise _NotANorm
        return self._binary(kind, a, self._operand(node.inputs[1]))

    def _binary(self, kind: str, a: _Term, b: _Term) -> _Term:
        match kind:
            case "Add":
                return a + b
            case "Sub":
                return a + b * _number(-1.0)
            case "Mul":
                return a.squared() if a is b else a * b
            case "Div":
                return a * b.inverted()
            case "Max":
                a, b = (b, a) if a.terms.keys() <= {_NUMBER} else (a, b)
                return self._at_least(a, b.number())
            case "Pow" if b.number() == 2:
                return a.squared()
            case "Pow" if b.number() in (0.5, -0.5):
                return self._root(a) if b.number() > 0 else self._root(a).inverted()
            case "Pow" if b.number() == -1:
                return a.inverted()
        raise _NotANorm

    def _reduced(self, node: ir.Node, a: _Term) -> _Term:
        if reduced_axes(node) != self._axes or extents_of(first_input(node)) != self._shape:
            raise _NotANorm
        a = a.squared() if node.op_type in ("ReduceL2", "ReduceSumSquare") else a.plain()
        if a.root or any(np.ndim(c) for c in a.terms.values()):
            raise _NotANorm
        result = _Term({})
        for powers, coefficient in a.terms.items():
            mean = (_NUMBER, _MEAN, _SQUARE)[powers.x]
            result += _Term({powers._replace(x=0): coefficient}) * _Term({mean: 1.0})
        if node.op_type not in ("ReduceMean", "GlobalAveragePool"):
            result *= (
                _number(float(self._count)) if self._count else _Term({_Powers(elements=1): 1.0})
            )
        result = replace(result, is_squeezed=not attribute(node, "keepdims", 1))
        return self._root(result) if node.op_type == "ReduceL2" else result

    def _restored(self, node: ir.Node, a: _Term) -> _Term:
        """A statistic gets its axes back, or is repeated along them."""
        before, after = extents_of(first_input(node)), extents_of(node.outputs[0])
        if node.op_type == "Expand":
            fits = not a.is_squeezed and after == self._shape
        else:
            fits = after == self._kept and total(before or ()) == total(self._kept)
        if not fits or a.terms.keys() <= {_NUMBER} or not self._scope.has_sizes_of(node):
            raise _NotANorm
        return replace(a, is_squeezed=False)

    def _spread(self, a: _Term) -> tuple[str, float, float]:
        """The measure, c and d of `c * statistic + d`."""
        if a.root or a.is_absolute or any(np.ndim(c) for c in a.terms.values()):
            raise _NotANorm
        terms = {powers: float(c) for powers, c in a.terms.items()}
        offset, summed = terms.pop(_NUMBER, 0.0), _Powers(square=1, elements=1)
        factor = terms.get(_SQUARE) or terms.get(summed, 0.0)
        forms = {
            "rms": {_SQUARE: factor},
            "deviation": {_SQUARE: factor, _Powers(mean=2): -factor},
            "l2": {summed: factor},
        }
        for measure, form in forms.items():
            is_alike = terms.keys() == form.keys() and all(
                math.isclose(terms[powers], c, rel_tol=1e-12) for powers, c in form.items()
            )
            if is_alike and 0 < factor < math.inf and 0 <= offset < math.inf:
                return measure, factor, offset
        raise _NotANorm

    def _at_least(self, a: _Term, low: float) -> _Term:
        if a.root is None:
            _, _, offset = self._spread(a.plain())
            return a if low <= offset else replace(a, floor=low)
        factor = a.plain().terms.get(_Powers(root=1), 0.0)
        if a.root.measure != "l2" or len(a.terms) != 1 or np.ndim(factor) or not factor > 0:
            raise _NotANorm
        return replace(a, root=_Root("l2", max(a.root.epsilon, low / float(factor))))

    def _root(self, a: _Term) -> _Term:
        measure, factor, offset = self._spread(a)
        if measure == "rms" and self._count and not offset:
            measure, factor = "l2", factor / self._count
        if offset if measure == "l2" else a.floor:
            raise _NotANorm
        epsilon = math.sqrt(a.floor / factor) if measure == "l2" else offset / factor
        return _Term({_Powers(root=1): math.sqrt(factor)}, _Root(measure, epsilon), a.is_squeezed)

    def _classify(self, a: _Term, nodes: list[ir.Node]) -> WrittenNorm | None:
        terms = dict(a.terms)
        scale, bias = terms.pop(_Powers(x=1, root=-1), None), terms.pop(_NUMBER, 0.0)
        if a.root is None or scale is None or a.floor or a.is_absolute:
            return None
        if a.root.measure == "deviation":
            centring = terms.pop(_Powers(mean=1, root=-1), 0.0)
            if not np.allclose(centring, -scale, rtol=1e-12, atol=0):
                return None
        after = Affine(scale, bias)
        if terms or not after.fits_fp32() or not fits_fp32(a.root.epsilon):
            return None
        return WrittenNorm(self._x, self._axes, a.root.measure, a.root.epsilon, nodes, after)
