"""Loads and runs the finished model as a user will."""

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph, _runtime
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._rewriter.format.nodes import regions, written
from convpack._rewriter.verify.compare import allowed_drift, relative_error
from convpack._rewriter.verify.drift import drift_at_outputs
from convpack._rewriter.verify.evaluate import CannotRun, Feeds, Runner, evaluate
from convpack._rewriter.verify.inline import runnable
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


def _optimized(
    model: ir.Model,
    runs: Sequence[Feeds],
    whole: WholeModelCheck,
    library: Sequence[_runtime.Provider] = (),
) -> list[list[Array]]:
    has_empty = any(array.size == 0 for run in whole.expected for array in run.values())
    return evaluate(
        model,
        runs,
        optimized=True,
        patience=PATIENCE,
        library=library,
        meets_empty_tensors=has_empty,
    )


def _at_default_options(model: ir.Model, whole: WholeModelCheck) -> dict[str, float]:
    runs = _in_own_types(model, whole.runs)
    return _errors(model, _optimized(model, runs, whole), whole)


def verify_at_default_options(model: ir.Model, whole: WholeModelCheck, drift: float) -> str | None:
    """On its functions. The original sets the measure, since the optimizer may fail that too.

    Gives what keeps the result from running, if the original does not run either.
    """
    if not _runtime.is_installed():
        return None
    bound, problem = max(whole.tolerance, 2 * allowed_drift(drift) if drift else 0), None
    try:
        errors = _at_default_options(runnable(model), whole)
        if all(error <= bound for error in errors.values()):
            return None
    except CannotRun as error:
        errors, problem = {}, f"the result cannot be run ({error})"
    try:
        stock = _at_default_options(whole.original, whole)
    except CannotRun:
        return problem
    for name, error_found in errors.items():
        if error_found > max(bound, 2 * allowed_drift(stock[name]), whole.noise[name]):
            problem = f"output {name!r} is off by {error_found:.1e} of the largest value"
    if problem:
        raise ConvpackError(f"verification failed at ONNX Runtime's default options: {problem}")
    return None


def verify_loading(model: ir.Model, original: ir.Model) -> None:
    """For a model that cannot be run as it will be written, for its size or for want of input."""
    if not _runtime.is_installed():
        return
    try:
        Runner(written(model), optimized=True)
    except CannotRun as error:
        with contextlib.suppress(CannotRun):
            Runner(original, optimized=True)
            raise ConvpackError(
                "verification failed at ONNX Runtime's default options: the result cannot be "
                f"loaded ({error})"
            ) from error


def verify_kernels(model: ir.Model, whole: WholeModelCheck, on_gpu: bool) -> float | None:
    """With the library. No other check sees the layouts and fusions that it chooses."""
    edges = (*model.graph.inputs, *model.graph.outputs)
    if not regions(model) or any(x.dtype == ir.DataType.BFLOAT16 for x in edges):
        return None
    runs = _in_own_types(model, whole.runs if on_gpu else whole.runs[:1])
    library: list[_runtime.Provider] = [(_runtime.CUDA, {"use_tf32": 0})] if on_gpu else []
    library.append(_runtime.CPU)
    results = _optimized(written(model), runs, whole, library)
    errors = _errors(model, results, whole)
    if on_gpu and any(error > whole.tolerance for error in errors.values()):
        # A node that was left may compute otherwise on CUDA than on the CPU, in the original too.
        with contextlib.suppress(CannotRun):
            own = _in_own_types(whole.original, whole.runs)
            stock = _optimized(whole.original, own, whole, library)
            for index, output in enumerate(model.graph.outputs):
                if (name := output.name or "") in errors:
                    pairs = zip(stock, results, strict=True)
                    beside = max(relative_error(want[index], got[index]) for want, got in pairs)
                    errors[name] = min(errors[name], beside)
    worst = max(errors.values(), default=None)
    if worst is not None and worst > whole.tolerance:
        # The functions round to the same types, so they show how far the network drifts by itself.
        bound = max(whole.tolerance, 2 * allowed_drift(drift_at_outputs(model, whole)[0] or 0))
        for name, error_found in errors.items():
            if error_found > bound and error_found > whole.noise[name] and np.isfinite(bound):
                raise ConvpackError(
                    f"verification failed {'on the GPU' if on_gpu else 'with the library'}: output "
                    f"{name!r} is off by {error_found:.1e} of the largest value, although the "
                    "functions are right. This is a fault in convpack's kernels"
                )
    return worst
