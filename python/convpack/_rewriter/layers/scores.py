"""What a model does to the scores of an attention before its softmax, as the step's settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.canonical.extents import ONE, Extents, extent, extents_of, total
from convpack._rewriter.format.steps import FLOAT, Instruction, Step, Type, constant_step, copy_step
from convpack._rewriter.layers.affine import fits_fp32
from convpack._rewriter.layers.grids import known_floats
from convpack._rewriter.layers.layer import Layer, NoMatch
from convpack._rewriter.layers.repeats import find_repeated
from convpack._rewriter.layers.shaped import Shaped, require_extents

BOOL = ir.DataType.BOOL

# Beside a score that is not masked, one with this addend has a weight of exactly 0.
_AS_GOOD_AS_MASKED = -1e30

_LARGEST_SUM = 2**24


@dataclass(frozen=True)
class Operand:
    tensor: Shaped
    frame: Extents
    """The scores' leading axes where it meets them. Reshapes cut those in several ways."""


@dataclass
class Scores:
    layer: Layer
    frame: Extents
    lengths: Extents
    """Of the queries and of the keys."""
    scale: float = 1.0
    factors: list[Operand] = field(default_factory=list)
    """Constants, such as one for each head, by which to multiply the queries."""
    addends: list[Operand] = field(default_factory=list)
    masks: list[Operand] = field(default_factory=list)
    fill: float = -math.inf
    is_causal: bool = False
    frames: list[Extents] = field(default_factory=list)

    def reframe(self, shape: Extents) -> None:
        if shape[-2:] != self.lengths or total(shape[:-2]) != total(self.frame):
            raise NoMatch
        self.frames.append(self.frame)
        self.frame = shape[:-2]

    def _operand(self, tensor: Shaped) -> Operand:
        own = (*self.frame, *self.lengths)
        pairs = zip(tensor.shape[::-1], own[::-1], strict=False)
        if len(tensor.shape) > len(own) or any(b == ONE != a for a, b in pairs):
            raise NoMatch
        return Operand(tensor, self.frame)

    def _constant(self, array: Array) -> Operand:
        step = constant_step(np.asarray(array, np.float32))
        if not array.size or np.isnan(step.data).any():
            raise NoMatch
        return self._operand(Shaped(step, tuple(map(extent, array.shape))))

    def multiply(self, factor: Array) -> None:
        operand = self._constant(factor)
        if not np.isfinite(operand.tensor.step.data).all() or factor.shape[-1:] > (1,):
            raise NoMatch
        if factor.size > 1 and not (self.addends or self.masks or self.is_causal):
            self.factors.append(operand)
            return
        is_constant = all(x.tensor.step.kind == "constant" for x in self.addends)
        number = float(factor.flat[0])
        if factor.size > 1 or number <= 0 or not is_constant:
            raise NoMatch
        self.scale *= number
        with np.errstate(over="ignore"):
            self.fill = float(np.float32(self.fill * number))
            for step in (x.tensor.step for x in self.addends):
                step.data = step.data * np.float32(number)

    def add_constant(self, addend: Array) -> None:
        if self.fill != -math.inf:
            raise NoMatch
        self.addends.append(self._constant(addend))

    def add(self, value: ir.Value) -> None:
        if (array := known_floats(value)) is not None:
            self.add_constant(array)
            return
        if self.fill != -math.inf:
            raise NoMatch
        if (found := self._constants_in(value)) is not None:
            self._operand(Shaped(Step("input"), require_extents(value)))
            for operand, nodes in found:
                self.layer.borrow(nodes)
                self.addends.append(operand)
                self.frames.append(operand.frame)
            return
        node = self._source(value, "Where")
        choices = [number_of(x) for x in node.inputs[1:]] if node else []
        if node is not None and choices in ([0, -math.inf], [-math.inf, 0]):
            self.layer.borrow([node])
            self.mask(first_input(node), choices[0] == 0, -math.inf)
        else:
            self.addends.append(self._operand(Shaped.read(self.layer, value)))

    def _constants_in(self, value: ir.Value) -> list[tuple[Operand, list[ir.Node]]] | None:
        """Those whose sum it is, if it only repeats them. Each comes with its nodes."""
        scope, node = self.layer.scope, self._source(value, "Add", "Reshape")
        if (repeated := find_repeated(scope, value)) is not None:
            return [(self._constant(repeated.array), repeated.nodes)]
        if node is None or any(self._source(x, "Add") for x in _graph.present_inputs(node)):
            return None
        if node.op_type == "Add":
            first, second = map(self._constants_in, _graph.present_inputs(node))
            return first and second and [(x, [*nodes, node]) for x, nodes in (*first, *second)]
        # A mask for each window, repeated for each image, and then all along the first axis.
        before, after = extents_of(first_input(node)) or (), extents_of(value) or ()
        repeated, joined = find_repeated(scope, first_input(node)), len(before) - len(after) + 1
        if repeated is None or not scope.has_sizes_of(node) or len(after) != len(self.frame) + 2:
            return None
        if joined < 1 or before[joined:] != after[1:] or after[:1] != self.frame[:1]:
            return None
        step = constant_step(repeated.array.astype(np.float32))
        tensor = Shaped(step, tuple(map(extent, step.data.shape)))
        return [(Operand(tensor, (*before[:joined], *self.frame[1:])), [*repeated.nodes, node])]

    def mask(self, condition: ir.Value, keeps: bool, fill: float) -> None:
        """Where the condition is not `keeps`, a score becomes `fill`."""
        if ((self.masks or self.is_causal) and fill != self.fill) or not fill < math.inf:
            raise NoMatch
        while (node := self._source(condition, "Not")) is not None:
            self.layer.borrow([node])
            condition, keeps = first_input(node), not keeps
        array = None
        if (repeated := find_repeated(self.layer.scope, condition)) is not None:
            self._operand(Shaped(Step("input"), require_extents(condition)))
            self.layer.borrow(repeated.nodes)
            array = repeated.array
        if fill == -math.inf and array is not None:
            self.add_constant(np.where(array == keeps, 0.0, fill))
        elif fill == -math.inf and (nodes := self._triangle(condition, keeps)):
            self.layer.borrow(nodes)
            self.is_causal = True
        else:
            self.fill = fill
            if array is not None:
                self.masks.append(self._constant(array == keeps))
                return
            tensor = Shaped.read(self.layer, condition)
            tensor = tensor if keeps else _mapped(self.layer, "not", BOOL, [tensor])
            self.masks.append(self._operand(tensor))

    def _source(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        node = value.producer()
        is_usable = (
            node and node.graph is self.layer.anchor.graph and self.layer.scope.allowed(node)
        )
        return node if node and is_usable and is_standard(node, *op_types) else None

    def _triangle(self, condition: ir.Value, keeps: bool) -> list[ir.Node]:
        """The nodes that make a causal mask of open sizes, if that is what the condition is."""
        nodes = []
        while node := self._source(condition, "Cast", "Equal"):
            if node.op_type == "Equal" and number_of(node.inputs[1]) != 0:
                return []
            nodes.append(node)
            condition, keeps = first_input(node), keeps != (node.op_type == "Equal")
        cut = self._source(condition, "Trilu")
        ones = cut and self._source(first_input(cut), "Expand", "ConstantOfShape")
        if cut is None or ones is None or extents_of(condition) != self.lengths:
            return []
        value = attribute(ones, "value")
        is_full = (number_of(ones.inputs[0]) if value is None else value.numpy().item()) == 1
        diagonal = number_of(cut.inputs[1]) if _graph.input_at(cut, 1) else 0
        form = (attribute(cut, "upper", 1), diagonal, keeps)
        return [ones, cut, *nodes] if is_full and form in ((0, 0, True), (1, 1, False)) else []

    def settings(self, frame: Extents, known: Sequence[Shaped]) -> dict[str, Any]:
        """For tensors whose leading axes are `frame`. Open sizes are those of `known`."""
        addends, masks = (
            [placed(x, frame, known, is_full=False) for x in each]
            for each in (self.addends, self.masks)
        )
        computed = [x for x in addends if x.step.kind != "constant"]
        constants = [x.step.data for x in addends if x.step.kind == "constant"]
        sizes = [math.prod(np.broadcast_shapes(*(x.shape for x in constants)))]
        if sizes[0] > max(_LARGEST_SUM, 0, *(x.size for x in constants)) or not fits_fp32(
            self.scale
        ):
            raise NoMatch
        with np.errstate(all="ignore"):
            bias = np.asarray(sum(constants), np.float32)
        is_causal, is_alone = self.is_causal, not computed and not masks
        if self.fill == -math.inf and (rest := self._without_future(bias, is_alone)) is not None:
            bias, is_causal = rest, True
        if bias.any():
            step = self.layer.scope.floats(bias)
            computed.append(Shaped(step, tuple(map(extent, bias.shape))))
        masks = [
            x.with_step(copy_step(x.step, Type(BOOL))) if x.step.kind == "constant" else x
            for x in masks
        ]
        return {
            "scale": float(np.float32(self.scale)),
            "bias": _mapped(self.layer, "add", FLOAT, computed).step if computed else None,
            "mask": _mapped(self.layer, "and", BOOL, masks).step if masks else None,
            "fill": self.fill if masks else None,
            "causal": 1 if is_causal else None,
        }

    def _without_future(self, bias: Array, is_alone: bool) -> Array | None:
        """What is left of a bias that hides each key after its query."""
        if bias.shape[-2:] != tuple(size.fixed for size in self.lengths) or bias.shape[-1] == 1:
            return None
        is_future = np.triu(np.ones(bias.shape[-2:]), 1) > 0
        rest = np.where(is_future, np.float32(0), bias)
        highest = _AS_GOOD_AS_MASKED if is_alone and not rest.any() else -math.inf
        return rest if (bias[..., is_future] <= highest).all() else None


def number_of(value: ir.Value | None) -> float | None:
    """Of a constant with one element."""
    is_small = value is not None and value.const_value is not None and value.const_value.size == 1
    array = _graph.constant(value) if is_small else None
    return None if array is None else float(array.item())


def _mapped(layer: Layer, name: str, dtype: ir.DataType, tensors: Sequence[Shaped]) -> Shaped:
    """The tensors joined by that instruction, or the one with it applied."""
    result, *others = tensors
    for operands in [[other.step] for other in others] or [[]] * (name == "not"):
        program = [Instruction(name, (result.step, *operands))]
        result = Shaped(Step("map", Type(dtype), program=program, name=layer.name), result.shape)
    return result


def placed(operand: Operand, frame: Extents, known: Sequence[Shaped], is_full: bool) -> Shaped:
    """With its leading axes cut as `frame` is. Unless `is_full`, it may lack the first ones."""
    x, own = operand.tensor, operand.frame
    if own == frame and not is_full:
        return x
    given = (*[ONE] * (len(own) + 2 - len(x.shape)), *x.shape)
    shape, rest = [], list(frame)
    for index, (size, whole) in enumerate(zip(given, own, strict=False)):
        group = rest[:1] if rest[:1] == [whole] else []
        while total(group) != whole and len(group) < len(rest):
            group.append(rest[len(group)])
        group = rest if index == len(own) - 1 else group
        if total(group) != whole or (size not in (ONE, whole) and len(group) != 1):
            raise NoMatch
        shape += group if size == whole else [size] * len(group)
        rest = rest[len(group) :]
    shape = [*[ONE] * len(rest), *shape, *given[-2:]]
    while not is_full and len(shape) > 2 and shape[0] == ONE:
        del shape[0]
    return x.reshaped(shape, *known)
