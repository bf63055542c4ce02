"""Runs a model on standard operators alone."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx.reference
import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _files, _graph, _runtime
from convpack._errors import ConvpackError, first_line
from convpack._graph import Array

Feeds = Mapping[str, Array]

LONGEST_LOOP = 10
"""In seconds, for one run of a model with a Loop, which made-up input may keep from ending."""

# Through a file, the weights exist once less in each of protobuf, Python and the runtime.
_LARGEST_IN_MEMORY = 2**26


class CannotRun(Exception):
    pass


class DoesNotEnd(CannotRun):
    pass


@contextlib.contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | Path]:
    """The model in a form that ONNX Runtime loads, whatever its size."""
    if _files.weight_bytes(model) < _LARGEST_IN_MEMORY:
        yield ir.to_proto(model).SerializeToString()
        return
    with _files.scratch() as folder:
        path = folder / "model.onnx"
        ir.save(model, path, external_data="weights", size_threshold_bytes=2**16)
        yield path


@contextlib.contextmanager
def _refusals_named() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ConvpackError, CannotRun):
        raise
    except Exception as error:  # The runtimes have no common type for them.
        raise CannotRun(_without_source_code(first_line(error, 2000))) from error


def _without_source_code(message: str) -> str:
    """ONNX Runtime starts with its codes, and names its own files and functions."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    message = re.sub(
        r"/\S+\.(cc|h|cpp):\d+ .*?(was false\. |\) (const )?(\[with .*?\] )?)", "", message
    )
    return message[:300].rstrip(". ")


class Runner:
    """By default without the runtime's optimizations, which have faults of their own."""

    def __init__(self, model: ir.Model, optimized: bool = False, patience: int = 1) -> None:
        has_loop = any(
            _graph.is_standard(node, "Loop") for node in _graph.nodes_with_functions(model)
        )
        self._seconds = LONGEST_LOOP * patience if has_loop else None
        self._session: Any = None
        with _refusals_named():
            if _runtime.is_installed():
                self._session = _session(model, optimized)
            elif has_loop:
                raise CannotRun(
                    "a Loop can be stopped only in ONNX Runtime, which is not installed"
                )
            else:
                self._reference = _reference(model)

    def run(self, feeds: Feeds) -> list[Array]:
        with _refusals_named():
            if self._session is not None:
                return run_session(self._session, feeds, self._seconds)
            with np.errstate(all="ignore"):
                return [np.asarray(y) for y in self._reference.run(None, dict(feeds))]


def evaluate(model: ir.Model, runs: Sequence[Feeds], **options: Any) -> list[list[Array]]:
    """The outputs for each set of inputs."""
    return list(map(Runner(model, **options).run, runs))


def run_session(session: Any, feeds: Feeds, seconds: float | None = None) -> list[Array]:
    """In a thread of its own, because Python sees no signal until a call to the runtime returns."""
    options = _runtime.import_onnxruntime().RunOptions()
    with ThreadPoolExecutor(1) as pool:
        try:
            results: list[Array] = pool.submit(session.run, None, dict(feeds), options).result(
                seconds
            )
        except TimeoutError:
            raise DoesNotEnd(f"it has a Loop, and did not end within {seconds} seconds") from None
        finally:
            options.terminate = True
    return results


def _session(model: ir.Model, optimized: bool) -> Any:
    runtime = _runtime.import_onnxruntime()
    options = runtime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with serialized(model) as source:
        return runtime.InferenceSession(source, options, [_runtime.CPU], enable_fallback=False)


def _reference(model: ir.Model) -> onnx.reference.ReferenceEvaluator:
    model = model.clone()
    passes.InlinePass()(model)
    model.functions.clear()
    return onnx.reference.ReferenceEvaluator(ir.to_proto(model))
