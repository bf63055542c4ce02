import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from convpack import _files, _library
from convpack._errors import ConvpackError
from convpack._report import Report
from convpack._rewrite import (
    AnyPath,
    Options,
    Precision,
    Progress,
    as_paths,
    as_patterns,
    rewrite_model,
)
from convpack._rewriter.verify.feeds import Shapes
from convpack._tensorrt import worker
from convpack._tensorrt.profile import Profile, make_profile

_PACKAGES = ("tensorrt", "tensorrt_rtx")


def installed_package() -> str | None:
    return next((name for name in _PACKAGES if importlib.util.find_spec(name)), None)


def build_engine(
    model: AnyPath,
    output: AnyPath,
    *,
    min_shapes: Mapping[str, Sequence[int]] | None = None,
    opt_shapes: Mapping[str, Sequence[int]] | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    timing_cache: AnyPath | None = None,
    precision: Precision = "keep",
    rewrite_all: bool = False,
    skip: Sequence[str] = (),
    keep_fp32: Sequence[str] = (),
    inputs: AnyPath | Sequence[AnyPath] = (),
    verify: bool = True,
) -> Report:
    """Rewrite the model for TensorRT if it needs that, and write an engine to `output`.

    The arguments are those of `convpack build-engine`. Raises ConvpackError on any failure.
    """
    shapes = (min_shapes or {}, opt_shapes or {}, max_shapes or {})
    options = Options(
        precision,
        rewrite_all,
        as_patterns(skip),
        verify=verify,
        keep_fp32=as_patterns(keep_fp32),
        inputs=as_paths(inputs),
    )
    cache = None if timing_cache is None else Path(timing_cache)
    return build(Path(model), Path(output), shapes, cache, options, lambda step: None)


def build(
    source: Path,
    output: Path,
    shapes: tuple[Shapes, Shapes, Shapes],
    cache: Path | None,
    options: Options,
    progress: Progress,
) -> Report:
    if installed_package() is None:
        raise ConvpackError(
            "TensorRT is not installed: install convpack's extra 'tensorrt', or 'tensorrt-rtx'"
        )
    original = _files.load(source)
    cache = cache or output.with_name(f"{output.name}.timing")
    sources = {source, *_files.external_files(original), *options.inputs}
    _files.check_target(output, sources)
    _files.check_target(cache, sources | {output})
    profile = make_profile(original, *shapes)
    smallest = {name: sizes[0] for name, sizes in profile.items()}
    options = dataclasses.replace(options, target="tensorrt", input_shapes=smallest)
    rewritten, report = rewrite_model(original, options, progress)
    report.warnings += compile_engine(rewritten, profile, output, cache, progress)
    return report


def compile_engine(
    model: ir.Model,
    profile: Profile,
    output: Path,
    cache: Path,
    progress: Progress,
    with_library: bool = True,
) -> list[str]:
    """Build the model as it is. Gives any warnings."""
    progress("Starting TensorRT")
    with (
        _files.scratch() as scratch,
        _files.atomic(cache) as new_cache,
        _files.atomic(output) as engine,
    ):
        _files.write(model, scratch / "model.onnx")
        job = {
            "package": installed_package(),
            "library": _library.library_path() if with_library else None,
            "model": str(scratch / "model.onnx"),
            "profile": profile,
            "engine": str(engine),
            "timing_cache": str(cache),
            "new_timing_cache": str(new_cache),
        }
        return _run_worker(json.dumps(job), _environment(scratch), progress)


def _environment(scratch: Path) -> dict[str, str]:
    """TensorRT-RTX's parser opens its library under a name that the wheel does not have."""
    spec = importlib.util.find_spec("tensorrt_rtx_libs")
    if spec is None or spec.origin is None:
        return dict(os.environ)
    for library in sorted(Path(spec.origin).parent.glob("libtensorrt_rtx.so.*"))[:1]:
        (scratch / "libtensorrt_rtx.so").symlink_to(library)
    folders = filter(None, (str(scratch), os.environ.get("LD_LIBRARY_PATH")))
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def _run_worker(job: str, environment: dict[str, str], progress: Progress) -> list[str]:
    warnings: list[str] = []
    errors: list[str] = []
    handlers = {"progress": progress, "warning": warnings.append, "error": errors.append}
    last_line = ""
    # -P keeps this folder's module names from hiding the standard library's.
    with subprocess.Popen(
        [sys.executable, "-P", worker.__file__, job],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in map(str.strip, process.stdout or ()):
                if line.startswith("convpack: "):  # A plugin's own message says the most.
                    errors.insert(0, line.removeprefix("convpack: "))
                elif not line.startswith(worker.PREFIX):
                    last_line = line or last_line
                else:
                    ((kind, text),) = json.loads(line.removeprefix(worker.PREFIX)).items()
                    handlers[kind](text)
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        crash = f"TensorRT stopped with status {process.returncode}: {last_line}"
        raise ConvpackError(" ".join((errors[0] if errors else crash).split()))
    return warnings
