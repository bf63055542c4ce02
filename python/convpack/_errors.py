import traceback
from pathlib import Path


class ConvpackError(Exception):
    """A failure whose message tells the user what is wrong, and needs no traceback."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, cut to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__


class ArgumentError(ConvpackError, ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)

    def __str__(self) -> str:
        return "argument {!r} {}".format(*self.args)


def describe(error: OSError) -> str:
    """Its cause, and its file if it names one."""
    cause = error.strerror or first_line(error)
    return f"{error.filename}: {cause}" if error.filename else cause


def unexpected(error: Exception) -> ConvpackError:
    """One line, with what a report of the fault needs."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(__file__).parent)]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return ConvpackError(
        f"convpack has a fault of its own{place} ({type(error).__name__}: {first_line(error)})"
    )
