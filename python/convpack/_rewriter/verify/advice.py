"""A failed verification, and the --skip that is seen to avoid it."""

import shlex
from collections.abc import Callable

import onnx_ir as ir

from convpack._errors import ConvpackError

# Each try is a whole rewrite.
_MOST_TRIES = 4


class Mismatch(ConvpackError):
    """`suspect` is the node whose rewriting seems to be at fault."""

    def __init__(self, message: str, suspect: ir.Node | None = None) -> None:
        super().__init__(message)
        self.patterns = None if suspect is None else (suspect.name or "", suspect.op_type)


def with_advice(failure: Mismatch, rewrite_skipping: Callable[[list[str]], object]) -> str:
    """Its message. A second suspect of one type has the whole type skipped."""
    skips: dict[str, str] = {}
    patterns = failure.patterns
    for _ in range(_MOST_TRIES):
        if patterns is None or skips.get(patterns[1]) == patterns[1]:
            break
        name, op_type = patterns
        skips[op_type] = op_type if op_type in skips else name
        try:
            rewrite_skipping(list(skips.values()))
        except ConvpackError as again:
            patterns = again.patterns if isinstance(again, Mismatch) else None
        else:
            flags = " ".join(f"--skip {shlex.quote(pattern)}" for pattern in skips.values())
            return f"{failure}. {flags} avoids it"
    return f"{failure}. No --skip was found that avoids it"
