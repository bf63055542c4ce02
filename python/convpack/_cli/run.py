import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from convpack import _applications
from convpack._cli import common
from convpack._errors import ConvpackError

# What follows the command's name is its own, with or without `--`.
SETTINGS = {"allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python app.py")
    ],
    precision: common.PrecisionOption = "keep",
) -> None:
    """Run a Python application, with convpack in each of its ONNX Runtime sessions on CUDA."""
    startup = str(Path(_applications.__file__).with_name("startup"))
    paths = filter(None, [startup, os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "CONVPACK_RUN_PRECISION": precision}
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except (OSError, ValueError) as error:
        with common.running():
            cause = getattr(error, "strerror", error)
            raise ConvpackError(f"cannot run {command[0]!r}: {cause}") from error
