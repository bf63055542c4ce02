"""Measures what a lower precision does to a model, with true rounding."""

import shlex
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.format.nodes import regions, steps_of
from convpack._rewriter.format.steps import CORES, END
from convpack._rewriter.format.weights import constants_by_flat, flat_tensor
from convpack._rewriter.function.body import FLOAT, Body
from convpack._rewriter.function.steps import FunctionWriter
from convpack._rewriter.precision.lower import STANDS_FOR, Lowered
from convpack._rewriter.verify.compare import relative_error
from convpack._rewriter.verify.evaluate import Feeds, evaluate
from convpack._rewriter.verify.whole import PATIENCE, WholeModelCheck, probing
from convpack._rewriter.verify.widen import widened, with_true_rounding

BOUNDS = {ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 1e-1}
"""On the drift at an output, relative to its largest value."""

_SAMPLE_STRIDE = 13


def _inlined(model: ir.Model) -> tuple[ir.Model, dict[str, ir.Value]]:
    """A copy in standard nodes, and the main graph's floats in order, by the user's names."""
    model = model.clone()
    editor, order = _graph.Editor(model), {node: [] for node in model.graph}  # type: ignore[var-annotated]
    for node in regions(model):
        steps, graph = steps_of(node), node.graph
        assert graph is not None
        flats = []
        for dtype, constants in constants_by_flat(steps).items():
            name = editor.name(f"{node.name}/weights")
            flats.append(ir.val(name, const_value=flat_tensor(constants, dtype, name)))
            if constants:
                model.graph.register_initializer(flats[-1])
        writer = FunctionWriter(
            steps, model.opset_imports[""], editor.name(f"{node.name}/inlined.")
        )
        results = writer.write(flats, _graph.present_inputs(node))
        for inner in writer.body.nodes:
            for value in inner.outputs:
                value.dtype = writer.body.types[value]
        graph.insert_before(node, writer.body.nodes)
        for old, result in zip(node.outputs, results, strict=True):
            identity = ir.node(
                "Identity", [result], outputs=[_graph.twin(old)], name=editor.name("end")
            )
            graph.insert_before(node, identity)
            old.replace_all_uses_with(identity.outputs[0], replace_graph_outputs=True)
        graph.remove(node, safe=True)
        if node in order:
            order[node] = [
                (s.result, writer.tensors.stored[s]) for s in steps if s.kind in CORES and s.result
            ]
    named = [(value.name or "", value) for value in model.graph.inputs]
    for node, inner_values in order.items():
        own = node.outputs if node.graph is not None else ()
        named += inner_values or [(y.meta.get(STANDS_FOR, y.name), y) for y in own]
    floats: dict[str, ir.Value] = {}
    for name, value in named:
        if name and value.dtype in _graph.FLOAT_TYPES and isinstance(value.type, ir.TensorType):
            floats.setdefault(name, value)
    return model, floats


def _summaries(
    model: ir.Model,
    runs: Sequence[Feeds],
    summarize: Callable[[Body, ir.Value], ir.Value],
    rounds: bool,
) -> dict[str, Array]:
    """`summarize` of each float tensor, flattened, over all runs."""
    model, floats = _inlined(model)
    if not floats:
        return {}
    body = Body(model.opset_imports[""], _graph.Editor(model).name("convpack.summary."))
    model.graph.outputs.clear()
    for value in floats.values():
        body.types[value] = value.dtype or FLOAT
        summary = summarize(body, body.reshape(body.cast(value, FLOAT), [-1]))
        summary.dtype = FLOAT
        model.graph.outputs.append(summary)
    model.graph.extend(body.nodes)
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
        rounding = with_true_rounding(probing(_inlined(model)[0], names))
        for name, expected, actual in whole.pairs(
            names, evaluate(rounding, whole.runs, patience=PATIENCE)
        ):
            if expected.shape != actual.shape or not expected.size:
                notes[name] = (
                    "its size depends on a threshold"
                    if expected.size or actual.size
                    else "it was empty"
                )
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
    lower_keeping: Callable[[str], Lowered],
) -> str:
    """The first tensor at fault, and a flag that is seen to cure it."""

    def sample(body: Body, x: ir.Value) -> ir.Value:
        return x if body.opset < 10 else body.slice(x, 0, 0, END, _SAMPLE_STRIDE)

    assert lowered.model is not None
    expected = _summaries(exact, whole.runs, sample, rounds=False)
    actual = _summaries(lowered.model, whole.runs, sample, rounds=True)
    at_fault = (
        n for n in expected if n in actual and relative_error(expected[n], actual[n]) > bound
    )
    name = next(at_fault, whole.outputs[0])
    cure = "--precision keep"
    if (node := lowered.culprits.get(name)) is not None:
        retried = lower_keeping(node).model
        if retried is None or (drift_at_outputs(retried, whole)[0] or 0) <= bound:
            cure = f"--keep-fp32 {shlex.quote(node)}"
    return f"The first tensor at fault is {name!r}, and {cure} cures it"
