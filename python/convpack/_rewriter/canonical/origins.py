"""Where a folded constant came from, so that verification can compare it with the original's."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _graph

ORIGIN = "convpack.origin"
"""In a constant's `meta`."""

HALF_TOLERANCE = 2**-6


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    node: ir.Node
    name: str
    """Of the node's result."""
    dtype: ir.DataType | None
    sources: tuple["Origin", ...]
    tolerance: float
    is_repeated: bool = False
    """Whether the constant only broadcasts to that result."""

    @property
    def was_rounded(self) -> bool:
        """To a half type, here or on the way."""
        return self.tolerance >= HALF_TOLERANCE


def origin_of(
    node: ir.Node, y: ir.Value, sources: Iterable[Origin | None], tolerance: float = 1e-5
) -> Origin:
    known = tuple(filter(None, sources))
    own = HALF_TOLERANCE if y.dtype in _graph.HALF_TYPES else tolerance
    return Origin(node, y.name or "", y.dtype, known, max([own, *(x.tolerance for x in known)]))


def roundings_behind(origins: Iterable[Origin]) -> dict[str, ir.DataType]:
    """The half types on the way to them, by the names of the values."""
    pending, seen = [source for origin in origins for source in origin.sources], set[Origin]()
    while pending:
        if (origin := pending.pop()) not in seen and origin.was_rounded:
            seen.add(origin)
            pending += origin.sources
    return {x.name: x.dtype for x in seen if x.dtype and x.dtype in _graph.HALF_TYPES}
