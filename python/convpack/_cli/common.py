"""What the commands share: options, progress, and errors as one line."""

import contextlib
import ctypes
import importlib.metadata
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core
from rich.console import Console

from convpack._errors import ConvpackError, describe, unexpected
from convpack._rewrite import Precision, Progress

_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.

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
KeepOption = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32",
        metavar="PATTERN",
        help="Do not lower the precision of these nodes. A pattern as for --skip. Can be repeated.",
    ),
]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE...",
        help="Verify on this data: .npz, .npy or .pb files, or folders of ONNX test data.",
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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"convpack {importlib.metadata.version('convpack')}")
        raise typer.Exit


VersionOption = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
]


class CommandWithInputs(typer.core.TyperCommand):
    """Lets --inputs take all the files that a shell's pattern gives."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_a_file = words[-2:-1] == ["--inputs"]
            is_data = word.endswith((".npz", ".npy", ".pb")) or os.path.isdir(word)  # noqa: PTH112
            words += ["--inputs", word] if follows_a_file and is_data else [word]
        return super().parse_args(ctx, words)


def console(stderr: bool = False) -> Console:
    # Names come from the model, so nothing in them may be read as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def parse_shapes(
    texts: Sequence[str] | None, option: str = "--input-shape"
) -> dict[str, list[int]]:
    """Each is as `x=1x3x8x8`, or as trtexec's `x:1x3x8x8,'odd:name':1x4`."""
    shapes = {}
    for text in texts or ():
        rest = text
        while found := re.match(r"(.+?)[=:]([0-9]{1,19}(?:x[0-9]{1,19})*)(,(?=.)|$)", rest):
            name, rest = re.sub("^'(.+)'$", r"\1", found[1]), rest[found.end() :]
            shapes[name] = [int(size) for size in found[2].split("x")]
        if rest or not text:
            raise ConvpackError(f"{option} is {text!r}, but should look like x=1x3x224x224")
    return shapes


@contextlib.contextmanager
def running() -> Iterator[Progress]:
    """Show progress on a terminal, and turn any failure into one line and an exit code."""
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    # By default glibc keeps freed blocks of up to 32 MiB, which adds up to a copy of the weights.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
    # Unwinding removes a half-written file, which dying at once would leave.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with console(stderr=True).status("Reading the model") as status:
            yield status.update
    except (ConvpackError, MemoryError) as error:
        print(f"error: {error if str(error) else 'out of memory'}", file=sys.stderr)
        raise typer.Exit(1) from None
    except OSError as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        raise typer.Exit(1) from None
    except Exception as error:
        print(f"error: {unexpected(error)}", file=sys.stderr)
        raise typer.Exit(1) from None
