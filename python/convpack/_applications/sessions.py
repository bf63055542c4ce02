"""Changes `onnxruntime.InferenceSession` in place, so that earlier imports of it change too."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from convpack import _runtime
from convpack._applications import cache
from convpack._errors import ArgumentError, ConvpackError, first_line
from convpack._rewrite import Precision

# These name weights, which a rewrite packs under other names.
_WEIGHT_SETTERS = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
)
_HAS_WEIGHTS = "convpack.has_own_weights"

_precision: Precision = "keep"


def enable(precision: Precision = "keep") -> None:
    """Make each later `onnxruntime.InferenceSession` on CUDA run its model rewritten.

    A model is rewritten and verified when it is first seen, and then cached. If anything fails, the
    session runs the original. Either way, one line on standard error says what happened.
    """
    global _precision
    if precision not in (choices := get_args(Precision)):
        raise ArgumentError("precision", f"is {precision!r}, not one of {', '.join(choices)}")
    _precision = precision
    runtime = _runtime.import_onnxruntime()
    if not hasattr(runtime.InferenceSession.__init__, "is_convpacks"):
        _hook_sessions(runtime)
        _hook_options(runtime.SessionOptions)


def _hook_sessions(runtime: Any) -> None:
    kind = runtime.InferenceSession
    plain_init, plain_set_providers = kind.__init__, kind.set_providers

    @functools.wraps(plain_init)
    def init(
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **rest: Any,
    ) -> None:
        def start(model: Any, options: Any) -> None:
            plain_init(session, model, options, providers, provider_options, **rest)

        def start_with_library(model: bytes, options: Any) -> None:
            _runtime.register_library(options)
            _runtime.copy_tf32_option(options, providers, provider_options)
            start(model, options)

        is_wanted = _prefers_cuda(runtime, providers) and not _is_called_by_convpack()
        is_rewritten = is_wanted and _start_rewritten(
            session, start_with_library, path_or_bytes, sess_options
        )
        if not is_rewritten:
            start(path_or_bytes, sess_options)
        session._convpack = is_rewritten, path_or_bytes, sess_options, rest

    @functools.wraps(plain_set_providers)
    def set_providers(session: Any, providers: Any = None, provider_options: Any = None) -> None:
        # On the CPU, the original is far faster than the library's plain loops.
        is_rewritten, source, options, rest = getattr(session, "_convpack", (False, None, None, {}))
        if source is not None and (is_rewritten or _prefers_cuda(runtime, providers)):
            init(session, source, options, providers, provider_options, **rest)
        else:
            plain_set_providers(session, providers, provider_options)

    init.__dict__["is_convpacks"] = True
    kind.__init__, kind.set_providers = init, set_providers


def _hook_options(kind: Any) -> None:
    def marking(setter: Callable[..., Any]) -> Callable[..., Any]:
        def call(options: Any, *arguments: Any, **keywords: Any) -> Any:
            if not _runtime.entry_of(options, _HAS_WEIGHTS):
                options.add_session_config_entry(_HAS_WEIGHTS, "1")
            return setter(options, *arguments, **keywords)

        return call

    for name in filter(functools.partial(hasattr, kind), _WEIGHT_SETTERS):
        setattr(kind, name, marking(getattr(kind, name)))


def _prefers_cuda(runtime: Any, providers: Any) -> bool:
    """Applications often list providers that their build lacks, and ONNX Runtime skips those."""
    names = (p[0] if isinstance(p, tuple | list) and p else p for p in providers or ())
    available = runtime.get_available_providers()
    return next((name for name in names if name in available), None) == _runtime.CUDA


def _is_called_by_convpack() -> bool:
    """As verification does, which must run the very model that it gives."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    return any(name.startswith("convpack.") and name != __name__ for name in modules)


def _start_rewritten(
    session: Any, start: Callable[[Any, Any], None], model: Any, options: Any
) -> bool:
    label = repr(os.fspath(model)) if isinstance(model, str | os.PathLike) else "a model in memory"
    try:
        if gap := _runtime.gpu_gap():
            raise ConvpackError(gap)
        options = options or _runtime.import_onnxruntime().SessionOptions()
        if options.optimized_model_filepath:
            raise ConvpackError("the application saves the session's optimized model")
        if _runtime.entry_of(options, _HAS_WEIGHTS):
            raise ConvpackError("the application gives the session weights of its own")
        entry = cache.rewritten(model if isinstance(model, bytes) else Path(model), _precision)
        try:
            start(entry.model, options)
        except Exception:
            with contextlib.suppress(OSError):
                entry.path.unlink()  # It may be damaged.
            raise
        if _runtime.CUDA not in session.get_providers():
            raise ConvpackError("the CUDA provider did not start")
    except Exception as error:  # Whatever it is, the application must go on.
        _say(f"warning: {label} runs unchanged: {first_line(error)}")
        return False
    if not isinstance(model, bytes):
        # Libraries read this to find the model's other files.
        session._model_path, session._model_bytes = os.fspath(model), None
    how = "rewritten, verified and cached" if entry.is_new else "from the cache"
    _say(f"{label} runs on convpack's kernels, at precision {_precision} ({how})")
    return True


def _say(line: str) -> None:
    printable = "".join(character if character.isprintable() else "?" for character in line)
    print(f"convpack: {printable}", file=sys.stderr)
