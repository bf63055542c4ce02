"""What the commands share: options, progress, and errors as one line."""

import contextlib
import logging
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from convpack._errors import ConvpackError
from convpack._rewrite import Precision, Progress

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX model.", show_default=False)
]
PrecisionOption = Annotated[
    Precision,
    typer.Option(help="The type to compute in. The model's inputs and outputs keep theirs."),
]
AllOption = Annotated[
    bool, typer.Option("--all", help="Rewrite every match, even where no gain is expected.")
]
SkipOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Leave nodes of this type, or whose name matches this glob. Can be repeated.",
    ),
]
NoVerifyOption = Annotated[
    bool, typer.Option("--no-verify", help="Do not check the rewrite against the original.")
]
InputShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=1x3x224x224",
        help="The shape to run an input at. The model's open sizes stay open. Can be repeated.",
    ),
]


def console(stderr: bool = False) -> Console:
    # Names come from the model, so nothing in them may be read as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def parse_shapes(
    texts: Sequence[str] | None, option: str = "--input-shape", separator: str = "="
) -> dict[str, list[int]]:
    shapes = {}
    for text in texts or ():
        found = re.fullmatch(f"(.+){separator}([0-9]+(?:x[0-9]+)*)", text)
        if found is None:
            raise ConvpackError(
                f"{option} is {text!r}, but should look like x{separator}1x3x224x224"
            )
        shapes[found[1]] = [int(size) for size in found[2].split("x")]
    return shapes


def parse_trtexec_shapes(text: str | None, option: str) -> dict[str, list[int]]:
    """Such as `x:1x3x8x8,'odd:name':1x4`."""
    shapes = parse_shapes(text.split(",") if text else None, option, ":")
    return {name.strip("'"): shape for name, shape in shapes.items()}


@contextlib.contextmanager
def running() -> Iterator[Progress]:
    """Show progress on a terminal, and turn an expected failure into one line and an exit code."""
    for library in ("onnx_ir", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    # Unwinding removes a half-written file, which dying at once would leave.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with console(stderr=True).status("Reading the model") as status:
            yield status.update
    except (ConvpackError, MemoryError) as error:
        print(f"error: {error if str(error) else 'out of memory'}", file=sys.stderr)
        raise typer.Exit(1) from None
