"""Measures what a lower precision does to a model, with true rounding."""

import shlex
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.format.steps import END
from convpack._rewriter.function.body import FLOAT, Body
from convpack._rewriter.precision.lower import Lowered
from convpack._rewriter.verify.compare import relative_error
from convpack._rewriter.verify.evaluate import Feeds, evaluate
from convpack._rewriter.verify.inline import inlined
from convpack._rewriter.verify.probe import probing
from convpack._rewriter.verify.whole import PATIENCE, WholeModelCheck
from convpack._rewriter.verify.widen import widened, with_true_rounding

BOUNDS = {ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 1e-1}
"""On the drift at an output, relative to its largest value."""

_SAMPLE_STRIDE = 13

# Of the nodes to keep in fp32. Each costs two runs of the model.
_MOST_ADVISED = 6


def _summaries(
    model: ir.Model,
    runs: Sequence[Feeds],
    summarize: Callable[[Body, ir.Value], ir.Value],
    rounds: bool,
) -> dict[str, Array]:
    """`summarize` of each float tensor, flattened, over all runs."""
    model, floats = inlined(model)
    if not floats:
        return {}
    body = Body(model.opset_imports[""], _graph.Editor(model).name("convpack.summary."))
    model.graph.outputs.clear()
    for value in floats.values():
        body.types[value], start = value.dtype or FLOAT, len(body.nodes)
        summary = summarize(body, body.reshape(body.cast(value, FLOAT), [-1]))
        summary.dtype = FLOAT
        model.graph.outputs.append(summary)
        # Beside the tensor, which can then be freed.
        if (source := value.producer()) is not None:
            model.graph.insert_after(source, body.nodes[start:])
        else:
            model.graph.extend(body.nodes[start:])
    model.graph.sort()
    results = evaluate((with_true_rounding if rounds else widened)(model), runs, patience=PATIENCE)
    return {name: np.concatenate(each) for name, *each in zip(floats, *results, strict=True)}


def measure_ranges(model: ir.Model, runs: Sequence[Feeds]) -> dict[str, float]:
    """The largest magnitude of each tensor. Infinities, as in a mask, fit any type."""

    def largest(body: Body, x: ir.Value) -> ir.Value:
        sizes = body.op("Abs", x)
        is_finite = body.op("Less", sizes, np.inf, gives=ir.DataType.BOOL)
        finite = body.op("Where", is_finite, sizes, body.number(0, FLOAT), gives=FLOAT)
        padded = body.op("Concat", finite, body.array(np.zeros(1, np.float32)), axis=0)
        return body.reduce("ReduceMax", padded, [0])

    found = _summaries(model, runs, largest, rounds=False)
    return {name: float(array.max()) for name, array in found.items()}


def drift_at_outputs(model: ir.Model, whole: WholeModelCheck) -> tuple[float | None, list[str]]:
    """With a sentence for each output that the figure does not cover."""
    names = [name for name in whole.outputs if name not in whole.random]
    notes = {name: "it is random" for name in whole.outputs if name in whole.random}
    notes |= {
        value.name or "": "it is not a tensor of numbers"
        for value in model.graph.outputs
        if value.name not in whole.outputs
    }
    errors = []
    if names:
        rounding = with_true_rounding(probing(inlined(model)[0], names))
        for name, expected, actual in whole.pairs(
            names, evaluate(rounding, whole.runs, patience=PATIENCE)
        ):
            if expected.shape != actual.shape or not expected.size:
                notes[name] = (
                    "its size depends on a threshold"
                    if expected.size or actual.size
                    else "it was empty"
                )
            elif expected.dtype.kind == "f" and not np.isfinite(expected).any():
                notes[name] = "the original gave no finite value"
            elif expected.dtype.kind == "f":
                errors.append(relative_error(expected, actual))
            elif (expected != actual).any():
                notes[name] = (
                    f"it holds integers, of which {(expected != actual).mean():.1%} changed"
                )
    sentences = [
        f"the drift at output {name!r} is not measured: {why}" for name, why in notes.items()
    ]
    return max(errors, default=None), sentences


def advice_on_drift(
    exact: ir.Model,
    lowered: Lowered,
    bound: float,
    whole: WholeModelCheck,
    lower_keeping: Callable[..., Lowered],
) -> str:
    """The first tensor at fault, and flags that are seen to cure it."""

    def sample(body: Body, x: ir.Value) -> ir.Value:
        return x if body.opset < 10 else body.slice(x, 0, 0, END, _SAMPLE_STRIDE)

    expected = _summaries(exact, whole.runs, sample, rounds=False)

    def first_at_fault(model: ir.Model) -> str:
        actual = _summaries(model, whole.runs, sample, rounds=True)
        names = (n for n in expected if n in actual and n not in whole.random)
        at_fault = (n for n in names if relative_error(expected[n], actual[n]) > bound)
        return next(at_fault, whole.outputs[0])

    assert lowered.model is not None
    name = first = first_at_fault(lowered.model)
    cure, kept = "--precision keep", list[str]()
    while len(kept) < _MOST_ADVISED and (node := lowered.culprits.get(name)):
        kept.append(node)
        lowered = lower_keeping(*kept)
        if lowered.model is None or (drift_at_outputs(lowered.model, whole)[0] or 0) <= bound:
            cure = " ".join(f"--keep-fp32 {shlex.quote(node)}" for node in kept)
            break
        name = first_at_fault(lowered.model)
    return f"The first tensor at fault is {first!r}, and {cure} cures it"
