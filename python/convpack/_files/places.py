"""Where files are written."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from convpack._errors import ConvpackError


def _followed(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises a RuntimeError on a loop.


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConvpackError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a place to write `path` and its companions, which take their places on success.

    A link stays a link, and a file that is replaced keeps its mode.
    """
    with (
        _writing(path),
        tempfile.TemporaryDirectory(dir=_followed(path).parent, prefix=".convpack-") as folder,
    ):
        yield Path(folder, path.name)
        # The main file goes last, so that it never names data which is not there yet.
        written = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
        for file in written:
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
            # A new companion is as private as the main file.
            for older in (path, path.with_name(file.name)):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(older, file)
        for file in written:
            shutil.move(file, _followed(path.with_name(file.name)))


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder, which takes the blame for any OSError."""
    try:
        with tempfile.TemporaryDirectory(prefix="convpack-") as folder:
            yield Path(folder)
    except OSError as error:
        raise ConvpackError(
            f"cannot write to the temporary folder {tempfile.tempdir or ''} "
            f"({error.strerror or error}): set TMPDIR to one with room for the model"
        ) from error


def check_target(target: Path, others: Iterable[Path]) -> None:
    """Refuse a bad place before the work, and above all one that would destroy the input."""
    with _writing(target):
        try:
            found = target.stat()
        except (FileNotFoundError, NotADirectoryError):
            found = None
        real = _followed(target)
        for other in others:
            if real == _followed(other) or (found and other.exists() and target.samefile(other)):
                raise ConvpackError(
                    f"writing {target} would overwrite {other}: choose another name"
                )
        if found and not stat.S_ISREG(found.st_mode):
            raise ConvpackError(f"cannot write {target}: it exists, and is not a regular file")
        if not real.parent.is_dir():
            raise ConvpackError(f"cannot write {target}: there is no folder {real.parent}")
        tempfile.TemporaryFile(dir=real.parent).close()
