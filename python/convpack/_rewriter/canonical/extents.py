"""Sizes as products of open sizes, so that `64*open0` is known for the same wherever it is met."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from convpack._rewriter.canonical.sizes import Arithmetic, Dim, Expression

_DEEPEST = 8


@dataclass(frozen=True)
class Extent:
    factor: Fraction = Fraction(1)
    powers: tuple[tuple[str, int], ...] = ()
    """Of open sizes, by their names."""

    def __mul__(self, other: "Extent") -> "Extent":
        powers = Counter(dict(self.powers))
        powers.update(dict(other.powers))
        return Extent(self.factor * other.factor, tuple(sorted(p for p in powers.items() if p[1])))

    def __truediv__(self, other: "Extent") -> "Extent":
        return self * Extent(1 / other.factor, tuple((name, -n) for name, n in other.powers))

    @property
    def is_whole(self) -> bool:
        """Whatever the open sizes are."""
        return self.factor.denominator == 1 and all(power > 0 for _, power in self.powers)

    @property
    def fixed(self) -> int | None:
        return int(self.factor) if self.is_whole and not self.powers else None

    @property
    def dim(self) -> int | str:
        """As it stands in a value's shape."""
        if self.fixed is not None:
            return self.fixed
        above = [str(self.factor.numerator)] * (self.factor.numerator != 1)
        above += [name for name, power in self.powers for _ in range(power)]
        below = [name for name, power in self.powers for _ in range(-power)]
        below += [str(self.factor.denominator)] * (self.factor.denominator != 1)
        return "/".join(["*".join(above) or "1", *below])


ONE = Extent()
Extents = tuple[Extent, ...]


@functools.lru_cache(maxsize=4096)
def extent(dim: int | str) -> Extent:
    """Of a positive size, or of a name that inference gave."""
    result = ONE
    for sign, word in re.findall(r"([*/]?)(\w+)", str(dim)):
        part = Extent(Fraction(word)) if word.isdigit() else Extent(powers=((word, 1),))
        result = result / part if sign == "/" else result * part
    return result


def total(extents: Iterable[Extent]) -> Extent:
    return math.prod(extents, start=ONE)


def extents_of(value: ir.Value) -> Extents | None:
    """None if its rank is unknown, or if it is empty."""
    dims = [size if isinstance(size, int) else size.value for size in value.shape or ()]
    if value.shape is None or any(
        not size or (isinstance(size, int) and size < 0) for size in dims
    ):
        return None
    return tuple(extent(size) for size in dims if size)


def extent_of_size(size: Expression) -> Extent | None:
    """If it is a product of sizes, or a quotient that is known to leave no remainder."""
    if isinstance(size, int):
        return extent(size) if size > 0 else None
    if isinstance(size, Dim):
        extents = extents_of(size.value)
        return extents[size.axis] if extents else None
    if not isinstance(size, Arithmetic) or size.depth > _DEEPEST:
        return None
    a, b = map(extent_of_size, size.operands)
    if a is None or b is None:
        return None
    if size.op == "mul":
        return a * b
    return a / b if size.op in ("div", "floor_div") and (a / b).is_whole else None
