"""Writes the tuning file, which the library reads. docs/usage.md describes it."""

from dataclasses import dataclass
from pathlib import Path

from convpack import _files, _library
from convpack._bench.survey import Trials
from convpack._errors import ConvpackError

CANDIDATES = 16

_HEAD_PREFIX = "convpack tuning "
_HEAD, _FOOT = _HEAD_PREFIX + "1", "end"

# A smaller gain is within the noise of one timing.
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class Tuned:
    path: Path
    problems: int
    changed: int
    """How many now get another kernel than the cost model's."""


def store(trials: Trials, gpu: str) -> Tuned:
    """Entries for other GPUs and other problems stay."""
    path = _library.tuning_path()
    kernels, changed = _read(path), 0
    for problem, times in trials.items():
        estimated, fastest = next(iter(times)), min(times, key=times.__getitem__)
        gains = times[estimated] > _LEAST_GAIN * times[fastest]
        kernels[gpu, problem] = fastest if gains else estimated
        changed += gains
    lines = ("\t".join((*key, kernel)) for key, kernel in sorted(kernels.items()))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConvpackError(f"cannot make {path.parent}: {error.strerror}") from error
    with _files.atomic(path) as place:
        place.write_text("\n".join((_HEAD, *lines, _FOOT, "")))
    return Tuned(path, len(trials), changed)


def check_replaceable() -> None:
    """Before the work of tuning, and not after it."""
    _read(_library.tuning_path())


def _read(path: Path) -> dict[tuple[str, str], str]:
    """What can be saved of a damaged file is. Someone else's file is never overwritten."""
    try:
        head, *lines = path.read_text("utf-8-sig", errors="replace").splitlines() or [_HEAD]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConvpackError(f"cannot read {path}: {error.strerror}") from error
    if head != _HEAD:
        kind = "from a later release" if head.startswith(_HEAD_PREFIX) else "not a tuning file"
        raise ConvpackError(f"{path} is {kind}: delete it, or set CONVPACK_TUNING to another path")
    # The last line is the foot, or else it may have been cut short.
    entries = (line.split("\t") for line in lines[:-1])
    return {(entry[0], entry[1]): entry[2] for entry in entries if len(entry) == 3}
