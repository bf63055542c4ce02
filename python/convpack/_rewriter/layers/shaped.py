"""A step with its sizes, from which to make views that none of the user's nodes gave."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from convpack._rewriter.canonical.extents import Extent, Extents, extents_of
from convpack._rewriter.format.steps import MOST_AXES, Size, Step, constant_step
from convpack._rewriter.layers.layer import Layer, Unsupported, require_rank, require_tensor


def require_extents(value: ir.Value) -> Extents:
    require_tensor(value)
    extents = extents_of(value)
    if extents is None:
        raise Unsupported("its sizes cannot be inferred")
    return extents


@dataclass(frozen=True)
class Shaped:
    step: Step
    shape: Extents

    @staticmethod
    def read(layer: Layer, value: ir.Value) -> "Shaped":
        return Shaped(layer.read(value), require_extents(value))

    @staticmethod
    def of(step: Step, shape: Sequence[Extent]) -> "Shaped":
        step.dims = tuple(size.fixed for size in shape)
        return Shaped(step, tuple(shape))

    def _view(self, kind: str, result: Sequence[Extent], **settings: object) -> "Shaped":
        x = self.step
        return Shaped.of(Step(kind, x.type, {"x": x} | settings, name=x.name), result)

    def reshaped(self, shape: Sequence[Extent], *others: "Shaped") -> "Shaped":
        """Open sizes are taken from its own, or from those of `others`."""
        if tuple(shape) == self.shape:
            return self
        require_rank(len(shape), *range(MOST_AXES + 1))
        if self.step.kind == "constant" and all(size.fixed for size in shape):
            data = self.step.data.reshape([size.fixed or 0 for size in shape])
            return Shaped(constant_step(data), tuple(shape))
        sizes: list[Size | None] = [
            size.fixed or (0 if self.shape[axis : axis + 1] == (size,) else None)
            for axis, size in enumerate(shape)
        ]
        if sizes.count(None) > 1:
            pairs = zip(sizes, shape, strict=True)
            sizes = [size_among(e, [self, *others]) if size is None else size for size, e in pairs]
        if sizes.count(None) > 1:
            raise Unsupported("its open sizes cannot be told apart")
        return self._view("reshape", shape, shape=tuple(-1 if n is None else n for n in sizes))

    def transposed(self, order: Sequence[int]) -> "Shaped":
        shape, x = [self.shape[axis] for axis in order], self.step
        if list(order) == sorted(order):
            return self
        if x.kind == "constant":
            return Shaped(constant_step(x.data.transpose(order).copy()), tuple(shape))
        if x.kind != "transpose":
            return self._view("transpose", shape, perm=tuple(order))
        before = [self.shape[x["perm"].index(axis)] for axis in range(len(order))]
        return Shaped(x["x"], tuple(before)).transposed([x["perm"][axis] for axis in order])

    def sliced(self, axis: int, start: int, end: int, size: Extent, step: int = 1) -> "Shaped":
        shape = [*self.shape[:axis], size, *self.shape[axis + 1 :]]
        return self._view("slice", shape, axis=axis, start=start, end=end, step=step)

    def with_step(self, step: Step) -> "Shaped":
        step.dims = self.step.dims
        return dataclasses.replace(self, step=step)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def size_among(wanted: Extent, tensors: Sequence[Shaped]) -> Size | None:
    """Steps that compute it from the sizes of those tensors, if there are any."""

    def degree(size: Extent) -> int:
        return sum(abs(power) for _, power in size.powers)

    axes = [(size, x.step, axis) for x in tensors for axis, size in enumerate(x.shape)]
    factors: list[Size] = []
    while wanted.powers:
        size, x, axis = min(axes, key=lambda each: degree(wanted / each[0]), default=(None,) * 3)
        if size is None or degree(wanted / size) >= degree(wanted):
            return None
        factors.append(Step("dim", settings={"x": x, "axis": axis}))
        wanted /= size
    result, *others = factors or [1]
    terms = [("mul", factor) for factor in (*others, wanted.factor.numerator)]
    for op, operand in (*terms, ("div", wanted.factor.denominator)):
        if operand != 1:
            result = Step("size", settings={"op": op, "of": (result, operand)})
    return result
