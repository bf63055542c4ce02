"""Rewritten models on disk, by the original's content and by this build of convpack."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from convpack import _files, _library
from convpack._errors import ConvpackError
from convpack._report import Report
from convpack._rewrite import Options, Precision, rewrite_model
from convpack._rewriter.verify.drift import BOUNDS

_MOST_BYTES, _MOST_ENTRIES = 4 * 2**30, 1000
_MODEL, _REFUSAL = ".onnx", ".txt"

Source = Path | bytes


@dataclass(frozen=True)
class Entry:
    path: Path
    model: bytes
    """Not read from `path` later, since another process may have evicted that by then."""
    is_new: bool


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "convpack", "models")


def rewritten(source: Source, precision: Precision) -> Entry:
    """Raises ConvpackError if the original should run."""
    stem = folder() / _key(source, precision)
    if entry := _look_up(stem, is_new=False):
        return entry
    stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(stem.parent):
        if entry := _look_up(stem, is_new=False):
            return entry
        _store(stem, source, precision)
        try:
            entry = _look_up(stem, is_new=True)
        finally:
            _evict(stem.parent)
    if entry is None:
        raise ConvpackError(f"{stem.parent} was emptied while it was in use")
    return entry


def _key(source: Source, precision: Precision) -> str:
    content = source.read_bytes() if isinstance(source, Path) else source
    digests = [hashlib.sha256(content).hexdigest()]
    # Every external tensor has this key, so most models need not be parsed.
    if b"location" in content:
        for path in sorted(_files.external_files(_files.from_path_or_bytes(source))):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    # Builds from source share a version.
    build = importlib.metadata.version("convpack"), Path(_library.library_path()).stat().st_mtime_ns
    return hashlib.sha256(repr((digests, precision, build)).encode()).hexdigest()


def _look_up(stem: Path, is_new: bool) -> Entry | None:
    for path in (stem.with_suffix(_MODEL), stem.with_suffix(_REFUSAL)):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            continue
        with contextlib.suppress(OSError):  # A cache that is read-only still serves.
            os.utime(path, ns=(time.time_ns(),) * 2)  # The file system's own clock is coarse.
        if path.suffix == _REFUSAL:
            raise ConvpackError(content.decode())
        return Entry(path, content, is_new)
    return None


def _store(stem: Path, source: Source, precision: Precision) -> None:
    """An error is not stored, since its cause may pass."""
    model, report = rewrite_model(_files.from_path_or_bytes(source), Options(precision=precision))
    if not any(node.domain == "convpack" for node in model.graph.all_nodes()):
        refusal = "convpack would speed up none of its nodes"
    elif _files.needs_external_data(model):
        refusal = "it is too large for one file: use rewrite-onnx"
    elif report.kernel_error is None and (report.regions or report.precision_drift is not None):
        raise ConvpackError(
            ". ".join(["it could not be verified on the GPU", *report.warnings[:1]])
        )
    else:
        refusal = _too_much_drift(report, precision)
    with _files.atomic(stem.with_suffix(_REFUSAL if refusal else _MODEL)) as place:
        if refusal:
            place.write_bytes(refusal.encode())
        else:
            _files.write(model, place)


def _too_much_drift(report: Report, precision: Precision) -> str:
    """`rewrite-onnx` only warns of it, but here nobody reads a report first."""
    if precision == "keep":
        return ""
    if report.precision_drift is None:
        return next(iter(report.warnings), "")
    if (
        report.precision_drift
        <= BOUNDS[ir.DataType.FLOAT16 if precision == "fp16" else ir.DataType.BFLOAT16]
    ):
        return ""
    return f"in {precision} its outputs drift by {report.precision_drift:.1e} on random input"


@contextlib.contextmanager
def _locked(cache: Path) -> Iterator[None]:
    """One writer at a time. The system frees the lock of a process that is killed."""
    with (cache / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            for leftover in cache.glob(".convpack-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile shares the file.


def _evict(cache: Path) -> None:
    """Those that were used longest ago."""
    found = {path: path.stat() for path in cache.iterdir() if path.suffix in (_MODEL, _REFUSAL)}
    total = 0
    for count, path in enumerate(sorted(found, key=lambda path: -found[path].st_mtime_ns), 1):
        total += found[path].st_size
        if total > _MOST_BYTES or count > _MOST_ENTRIES:
            path.unlink(missing_ok=True)
