"""Loads and runs the finished model as a user will."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph, _runtime
from convpack._errors import ConvpackError, first_line
from convpack._graph import Array
from convpack._rewriter.format.nodes import regions, written
from convpack._rewriter.verify.compare import allowed_drift, relative_error
from convpack._rewriter.verify.drift import drift_at_outputs
from convpack._rewriter.verify.evaluate import CannotRun, Feeds, evaluate, run_session, serialized
from convpack._rewriter.verify.whole import PATIENCE, WholeModelCheck


def _in_own_types(model: ir.Model, runs: Sequence[Feeds]) -> list[Feeds]:
    halves = {
        x.name: x.dtype.numpy()
        for x in model.graph.inputs
        if x.dtype in _graph.HALF_TYPES and x.dtype
    }
    return [{name: x.astype(halves.get(name, x.dtype)) for name, x in run.items()} for run in runs]


def _errors(
    model: ir.Model, results: Sequence[Sequence[Array]], whole: WholeModelCheck
) -> dict[str, float]:
    errors: dict[str, float] = {}
    names = [value.name or "" for value in model.graph.outputs]
    for name, expected, actual in whole.pairs(names, results):
        if name not in whole.unstable:
            errors[name] = max(errors.get(name, 0.0), relative_error(expected, actual))
    return errors


def _at_default_options(model: ir.Model, whole: WholeModelCheck) -> dict[str, float]:
    runs = _in_own_types(model, whole.runs)
    return _errors(model, evaluate(model, runs, optimized=True, patience=PATIENCE), whole)


def verify_at_default_options(model: ir.Model, whole: WholeModelCheck, drift: float) -> None:
    """On its functions. The original sets the measure, since the optimizer may fail that too."""
    if not _runtime.is_installed():
        return
    bound, problem = max(whole.tolerance, 2 * allowed_drift(drift) if drift else 0), None
    try:
        errors = _at_default_options(written(model), whole)
        if all(error <= bound for error in errors.values()):
            return
    except CannotRun as error:
        errors, problem = {}, f"the result cannot be run ({error})"
    try:
        stock = _at_default_options(whole.original, whole)
    except CannotRun:
        return
    for name, error_found in errors.items():
        if error_found > max(bound, 2 * allowed_drift(stock[name]), whole.noise[name]):
            problem = f"output {name!r} is off by {error_found:.1e} of the largest value"
    if problem:
        raise ConvpackError(f"verification failed at ONNX Runtime's default options: {problem}")


def verify_kernels(model: ir.Model, whole: WholeModelCheck) -> float | None:
    """On the GPU, if there is one. No other check sees the layouts and fusions chosen there."""
    takes_bf16 = any(
        x.dtype == ir.DataType.BFLOAT16 for x in (*model.graph.inputs, *model.graph.outputs)
    )
    if not regions(model) or takes_bf16 or _runtime.gpu_gap() is not None:
        return None
    options = _runtime.import_onnxruntime().SessionOptions()
    options.log_severity_level = 4
    providers: list[_runtime.Provider] = [(_runtime.CUDA, {"use_tf32": 0}), _runtime.CPU]
    try:
        with serialized(written(model)) as source:
            session = _runtime.session(source, options, providers, enable_fallback=False)
        results = [run_session(session, feeds) for feeds in _in_own_types(model, whole.runs)]
    except (ConvpackError, MemoryError):
        raise
    except Exception as error:  # The runtime has no common type for its refusals.
        raise CannotRun(first_line(error)) from error
    errors = _errors(model, results, whole)
    worst = max(errors.values(), default=None)
    if worst is not None and worst > whole.tolerance:
        # The functions round to the same types, so they show how far the network drifts by itself.
        bound = max(whole.tolerance, 2 * allowed_drift(drift_at_outputs(model, whole)[0] or 0))
        for name, error_found in errors.items():
            if error_found > bound and error_found > whole.noise[name] and np.isfinite(bound):
                raise ConvpackError(
                    f"verification failed on the GPU: output {name!r} is off by {error_found:.1e} "
                    "of the largest value, although the functions are right. This is a fault in "
                    "convpack's kernels"
                )
    return worst
