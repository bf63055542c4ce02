"""Runs a model for verification."""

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

# In bytes of weights. ONNX Runtime would copy those of a larger model several times.
_LARGEST_COPIED = 2**26

LARGE_TENSOR = 2**14
"""In elements. No smaller one is worth sparing a copy, and no larger one sets a shape."""


class CannotRun(Exception):
    pass


class DoesNotEnd(CannotRun):
    pass


def is_large(model: ir.Model) -> bool:
    nodes = (node for node in model.graph.all_nodes() if _graph.is_standard(node, "Constant"))
    tensors = (_graph.attribute(node, "value") for node in nodes)
    in_nodes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    return bool(_files.weight_bytes(model) + in_nodes >= _LARGEST_COPIED)


def _with_weights_fed(model: ir.Model) -> tuple[ir.Model, dict[str, ir.TensorProtocol]]:
    """The runtime reads an input where it lies, and folds nothing into it."""
    model = model.clone()
    passes.LiftConstantsToInitializersPass(size_limit=LARGE_TENSOR)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    model.ir_version = max(model.ir_version, 4)
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor and tensor.size >= LARGE_TENSOR and tensor.dtype.numpy().kind in "fiu":
            weights[name] = tensor
            del model.graph.initializers[name]
            value.const_value, value.dtype = None, tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model, weights


@contextlib.contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | Path]:
    """The model in a form that ONNX Runtime loads, whatever its size."""
    if not is_large(model):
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
    """By default without the runtime's optimizations, which have faults of their own, and on
    standard operators. `library` lists the providers for a session with convpack's kernels."""

    def __init__(
        self,
        model: ir.Model,
        optimized: bool = False,
        patience: int = 1,
        library: Sequence[_runtime.Provider] = (),
        meets_empty_tensors: bool = False,
    ) -> None:
        has_loop = any(
            _graph.is_standard(node, "Loop") for node in _graph.nodes_with_functions(model)
        )
        self._seconds = LONGEST_LOOP * patience if has_loop else None
        self._session: Any = None
        self._weights: dict[str, ir.TensorProtocol] = {}
        with _refusals_named():
            if _runtime.is_installed():
                if is_large(model) and not library:
                    model, self._weights = _with_weights_fed(model)
                self._session = _session(model, optimized, library, meets_empty_tensors)
            elif has_loop:
                raise CannotRun(
                    "a Loop can be stopped only in ONNX Runtime, which is not installed"
                )
            else:
                self._reference = _reference(model)

    def run(self, feeds: Feeds) -> list[Array]:
        with _refusals_named():
            if self._session is not None:
                weights = {name: tensor.numpy() for name, tensor in self._weights.items()}
                return _run_session(self._session, {**weights, **feeds}, self._seconds)
            with np.errstate(all="ignore"):
                return [np.asarray(y) for y in self._reference.run(None, dict(feeds))]


def evaluate(model: ir.Model, runs: Sequence[Feeds], **options: Any) -> list[list[Array]]:
    """The outputs for each set of inputs."""
    return list(map(Runner(model, **options).run, runs))


def _run_session(session: Any, feeds: Feeds, seconds: float | None = None) -> list[Array]:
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


def _session(
    model: ir.Model,
    optimized: bool,
    library: Sequence[_runtime.Provider],
    meets_empty_tensors: bool,
) -> Any:
    runtime = _runtime.import_onnxruntime()
    options = runtime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the model's own order, each tensor is freed soon.
        options.execution_order = runtime.ExecutionOrder.PRIORITY_BASED
    elif meets_empty_tensors:
        # In the CPU's blocked layout, a pool with an empty result kills the process.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, the runtime's own integer layers would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if library:
        _runtime.register_library(options)
    with serialized(model) as source:
        providers = library or [_runtime.CPU]
        return runtime.InferenceSession(source, options, providers, enable_fallback=False)


def _reference(model: ir.Model) -> onnx.reference.ReferenceEvaluator:
    model = model.clone()
    passes.InlinePass()(model)
    model.functions.clear()
    return onnx.reference.ReferenceEvaluator(ir.to_proto(model))
