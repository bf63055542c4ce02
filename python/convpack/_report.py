from dataclasses import dataclass, field


@dataclass(frozen=True)
class FusedNode:
    """A step that computes something."""

    name: str
    operator: str
    replaced: tuple[str, ...]
    """The types of the nodes that it stands for, in order."""


@dataclass(frozen=True)
class FusedRegion:
    name: str
    nodes: tuple[str, ...]
    """The names of the nodes that it stands for."""


@dataclass(frozen=True)
class LeftNode:
    name: str
    operator: str
    reason: str


@dataclass
class Report:
    """What a rewrite did. `dataclasses.asdict` gives the JSON of `rewrite-onnx --report`."""

    nodes_before: int = 0
    nodes_after: int = 0
    fused: list[FusedNode] = field(default_factory=list)
    left: list[LeftNode] = field(default_factory=list)
    largest_error: float | None = None
    """Of the rewrite itself, relative to a tensor's largest value. None if it was not verified."""
    precision_drift: float | None = None
    """What lowering the precision added at the outputs, likewise. None if it was not measured."""
    warnings: list[str] = field(default_factory=list)
    regions: list[FusedRegion] = field(default_factory=list)
    arithmetic_share: float | None = None
    """The part of the convolutions' and matrix products' work that the new regions do."""
    added: dict[str, int] = field(default_factory=dict)
    """How many Cast and Transpose nodes the rewrite added."""
    kernel_error: float | None = None
    """Of the kernels against the original, at the outputs. None if they were not run on a GPU."""
