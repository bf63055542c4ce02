"""MatMuls and Einsums that are not plainly a tensor times a matrix of weights."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute, is_standard
from convpack._rewriter.canonical.extents import ONE, Extent, total
from convpack._rewriter.format.steps import LARGEST_SETTING, Result, Step
from convpack._rewriter.layers.affine import Affine
from convpack._rewriter.layers.layer import Layer, Unsupported, require_float, require_rank
from convpack._rewriter.layers.programs import Program
from convpack._rewriter.layers.shaped import Shaped, require_extents


@dataclass(frozen=True)
class Equation:
    """A letter for each axis of the two factors and of the result."""

    x: str
    y: str
    result: str

    @property
    def batch(self) -> str:
        return "".join(a for a in self.result if a in self.x and a in self.y)

    @property
    def rows(self) -> str:
        return "".join(a for a in self.result if a not in self.y)

    @property
    def columns(self) -> str:
        return "".join(a for a in self.result if a not in self.x)

    @property
    def depth(self) -> str:
        return "".join(a for a in self.x if a not in self.result)

    def swapped(self) -> "Equation":
        return Equation(self.y, self.x, self.result)


def equation_of(node: ir.Node) -> Equation:
    """Of a MatMul, a Gemm or an Einsum."""
    ranks = [require_rank(_graph.rank(x), *range(1, 9)) for x in _graph.present_inputs(node)]
    if node.op_type in ("Gemm", "MatMul"):
        x = "k" if ranks[0] == 1 else "...ki" if attribute(node, "transA") else "...ik"
        y = "k" if ranks[1] == 1 else "...jk" if attribute(node, "transB") else "...kj"
        text = f"{x},{y}->...{'i' * (ranks[0] > 1)}{'j' * (ranks[1] > 1)}"
    else:
        text = str(attribute(node, "equation", "")).replace(" ", "")
    given, arrow, result = text.partition("->")
    terms = given.split(",")
    if len(terms) != 2 or len(ranks) != 2:
        raise Unsupported("it is not a product of two tensors")
    if not arrow:
        once = (a for a in given if a.isalpha() and given.count(a) == 1)
        result = "..." + "".join(sorted(once))
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = string.digits[: max(0, *counts)]
    x, y = (t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True))
    found = Equation(x, y, result.replace("...", spare))
    is_product = [len(x), len(y)] == ranks and set(x) ^ set(y) <= set(found.result) <= {*x, *y}
    if not is_product or any(len(set(t)) < len(t) for t in (x, y, found.result)) or not found.depth:
        raise Unsupported("it is not a product of two tensors")
    return found


def in_order_of(x: Shaped, letters: str, wanted: str) -> Shaped:
    return x.transposed([letters.index(a) for a in wanted if a in letters])


def _grouped(x: Shaped, letters: str, groups: Sequence[str]) -> Shaped:
    """With one axis for each group of letters."""
    sizes = dict(zip(letters, x.shape, strict=True))
    shape = [total(sizes.get(a, ONE) for a in group) for group in groups]
    return in_order_of(x, letters, "".join(groups)).reshaped(shape)


def translate_product(layer: Layer, node: ir.Node) -> None:
    equation, values, y = equation_of(node), _graph.present_inputs(node), node.outputs[0]
    for value in (*values, y):
        require_float(value)
    if len(values) > 2:
        raise Unsupported("the model computes its weights at run time, and it has a bias")
    a, b = (Shaped.read(layer, value) for value in values)
    if a.step.kind == b.step.kind == "constant":
        raise Unsupported("it computes a constant")
    if a.step.kind == "constant" and not equation.batch:
        a, b, equation = b, a, equation.swapped()
    depths = [
        {x.shape[letters.index(k)].fixed for x, letters in ((a, equation.x), (b, equation.y))}
        for k in equation.depth
    ]
    if is_standard(node, "Einsum") and any(1 in sizes and len(sizes) > 1 for sizes in depths):
        raise Unsupported("it broadcasts an axis that it sums over")
    is_linear = b.step.kind == "constant" and not equation.batch
    rows, columns = equation.rows, equation.columns
    if is_linear:
        groups = [*(rows or [""]), columns]
        x = _grouped(a, equation.x, [*groups[:-1], equation.depth])
        w = _grouped(b, equation.y, [equation.depth, columns]).step
        if max(w["shape"]) > LARGEST_SETTING:
            raise Unsupported("it has too many channels")
        step = layer.step("matmul", y, x=x.step, w=w)
    else:
        # All but the last of a factor's own axes are a batch, along which the other broadcasts.
        batch = [a for a in equation.result if a not in rows[-1:] + columns[-1:]]
        groups = [*batch, rows[-1:], columns[-1:]]
        first = _grouped(a, equation.x, [*batch, rows[-1:], equation.depth])
        second = _grouped(b, equation.y, [*batch, equation.depth, columns[-1:]])
        step = layer.step("product", y, x=first.step, y=second.step)
    sizes = dict(zip(equation.result, require_extents(y), strict=True))
    _finish(layer, step, groups, sizes, [a, b])


def _finish(
    layer: Layer, step: Step, groups: list[str], sizes: dict[str, Extent], factors: list[Shaped]
) -> None:
    node, letters, result = layer.anchor, "".join(groups), "".join(sizes)
    y, program = node.outputs[0], Program(layer, node.outputs[0], Result(0))
    program.pending = Affine(attribute(node, "alpha", 1.0))
    if groups == list(result):
        program.absorb_epilogue(len(groups) - 1)
        program.finish(step)
        return
    program.finish(step, step.type)
    whole = Shaped.of(step, [total(sizes[a] for a in group) for group in groups])
    split = whole.reshaped([sizes[a] for a in letters], *factors)
    layer.outputs[y] = in_order_of(split, letters, result).step
