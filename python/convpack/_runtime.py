"""ONNX Runtime: finding it, and making sessions that use the library."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx

from convpack import _library
from convpack._errors import ConvpackError
from convpack._tensorrt import provider as tensorrt

if TYPE_CHECKING:
    import onnxruntime

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

Provider = str | tuple[str, dict[str, Any]]


def gpu_requirement() -> str:
    """As a shell takes it. The builds for CUDA 13 do not start on an older driver."""
    is_cuda_12 = _library.describe()["driver_cuda"] // 1000 == 12
    return f"'onnxruntime-gpu[cuda,cudnn]{'<1.27' if is_cuda_12 else ''}'"


def _install() -> str:
    return f"pip install {gpu_requirement()}"


def _reinstall() -> str:
    return f"pip uninstall onnxruntime onnxruntime-gpu, then {_install()}"


def installed_packages() -> dict[str, str]:
    """The versions of whichever of ONNX Runtime's two packages are installed."""
    versions = {}
    for name in ("onnxruntime", "onnxruntime-gpu"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ConvpackError(
            f"ONNX Runtime cannot be imported ({error}): {_install()}, "
            "or pip install onnxruntime on a machine without a GPU"
        ) from error
    return onnxruntime


def package_clash() -> str | None:
    if len(installed_packages()) < 2:
        return None
    return f"onnxruntime and onnxruntime-gpu overwrite each other's files: {_reinstall()}"


def missing_cuda_provider() -> str | None:
    """Why ONNX Runtime cannot use a GPU here, and the cure; None if it should be able to."""
    library = _library.describe()
    if not library["gpus"]:
        return "no NVIDIA GPU is visible" if library["driver_cuda"] else "there is no NVIDIA driver"
    if not is_installed():
        return f"ONNX Runtime is not installed: {_install()}"
    if CUDA not in import_onnxruntime().get_available_providers():
        return package_clash() or f"this ONNX Runtime is built for the CPU only: {_reinstall()}"
    return None


@functools.cache
def preload_cuda_libraries() -> None:
    """Load the CUDA libraries that pip installed, which are on no search path."""
    # Before 1.21, ONNX Runtime leaves that to LD_LIBRARY_PATH.
    if hasattr(runtime := import_onnxruntime(), "preload_dlls"):
        runtime.preload_dlls()


def session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    sess_options: onnxruntime.SessionOptions | None = None,
    providers: Sequence[Provider] | None = None,
    *,
    cuda_graph: bool = False,
    **arguments: Any,
) -> onnxruntime.InferenceSession:
    """An ordinary `onnxruntime.InferenceSession`, made from the same arguments.

    `providers` defaults to CUDA where there is a GPU. On CUDA the session uses convpack's
    kernels. On the CPU it uses the functions that the model carries, which are faster there.

    With TensorRT's provider, a model for that target runs on convpack's plugins.

    `cuda_graph` has no effect: each region replays a CUDA graph of its own in a plain run.
    """
    runtime = import_onnxruntime()
    if providers is None:
        providers = _default_providers()
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    options = sess_options or runtime.SessionOptions()
    wants_cuda = CUDA in names and CUDA in runtime.get_available_providers()
    if wants_cuda:
        preload_cuda_libraries()
        if not _cuda_provider_starts(runtime):
            wants_cuda = False
            warnings.warn(
                "ONNX Runtime's CUDA provider did not start, so this session runs on the CPU. "
                f"Its libraries may be missing: {_install()}",
                stacklevel=2,
            )
    if wants_cuda:
        register_library(options)
        copy_tf32_option(options, providers, arguments.get("provider_options"))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    if tensorrt.NAME in names and tensorrt.NAME in runtime.get_available_providers():
        source = tensorrt.prepared(source)
    return runtime.InferenceSession(source, options, providers, **arguments)


def entry_of(options: onnxruntime.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def register_library(options: onnxruntime.SessionOptions) -> None:
    # A second registration makes ONNX Runtime refuse the options, and callers reuse them.
    if not entry_of(options, marker := "convpack.registered"):
        options.register_custom_ops_library(_library.library_path())
        options.add_session_config_entry(marker, "1")


def copy_tf32_option(
    options: onnxruntime.SessionOptions,
    providers: Sequence[Provider],
    provider_options: Sequence[dict[str, Any]] | None,
) -> None:
    """Behind another provider, the library cannot see the CUDA provider's own `use_tf32`."""
    pairs = [
        *zip(providers, provider_options or (), strict=False),
        *(provider for provider in providers if not isinstance(provider, str)),
    ]
    is_strict = any(
        name == CUDA and str(own.get("use_tf32")).lower() in ("0", "false") for name, own in pairs
    )
    key, marker = "convpack.use_tf32", "convpack.copied_tf32"
    # Callers reuse options, so our own entry is taken back. One that they made stays.
    is_ours = entry_of(options, marker) is not None
    if is_strict != (entry_of(options, key) == "0") and (is_strict or is_ours):
        options.add_session_config_entry(key, "0" if is_strict else "1")
        if not is_ours:
            options.add_session_config_entry(marker, "1")


def _default_providers() -> list[Provider]:
    problem = missing_cuda_provider()
    if problem is None:
        return [CUDA, CPU]
    if _library.describe()["gpus"]:
        warnings.warn(f"running on the CPU although there is a GPU: {problem}", stacklevel=3)
    return [CPU]


@functools.cache
def _cuda_provider_starts(runtime: Any) -> bool:
    """A session falls back to the CPU by itself, where our plain kernels would be the slow way."""
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    empty = onnx.helper.make_model(
        onnx.helper.make_graph([], "empty", [value], [value]),
        ir_version=8,
        opset_imports=[onnx.helper.make_opsetid("", 13)],
    )
    probe = runtime.InferenceSession(empty.SerializeToString(), providers=[CUDA, CPU])
    return CUDA in probe.get_providers()


def gpu_gap() -> str | None:
    """What keeps convpack's kernels off the GPU here, and the cure; None if nothing does."""
    problem = _library.describe()["obstacle"] or missing_cuda_provider()
    if problem:
        return problem
    preload_cuda_libraries()
    if not _cuda_provider_starts(import_onnxruntime()):
        return f"ONNX Runtime's CUDA provider does not start, and may lack libraries: {_install()}"
    return None
