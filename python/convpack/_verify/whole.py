"""Checks the whole model, at its outputs and wherever a tensor leaves a region.

This covers what lies between the new nodes: layouts, folded constants and the wiring.
"""

import functools
import gc
import math
import shlex
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._operators import is_fused, is_quantized
from convpack._report import Report
from convpack._verify.compare import relative_error, rounding_noise
from convpack._verify.evaluate import CannotRun, Feeds, evaluate, widened
from convpack._verify.feeds import Shapes, open_inputs, random_feeds, required_inputs

# Looser than for one node, because fp32's rounding grows through a deep network.
TOLERANCE = 1e-3

# A tie that tips the other way moves a value by one step in 255, and later layers spread that.
QUANTIZED_TOLERANCE = 5e-2

# Here one step can be a seventh of the largest value.
FOUR_BIT_TOLERANCE = 0.3

_OPEN_SIZES = (64, 224, 48)

# Past these, two correct models may differ by any amount.
_RANDOM = {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike"}
_RANDOM |= {"Bernoulli", "Multinomial"}
_STEPPED = {"Round", "Floor", "Ceil", "Sign", "Mod", "Hardmax", "TopK", "Unique"}


class WholeModelCheck:
    """Holds the original's results. Raises CannotRun if no input can be found that it accepts."""

    def __init__(self, original: ir.Model, rewritten: ir.Model, shapes: Shapes) -> None:
        known = {value.name for node in original.graph for value in node.outputs}
        fused = list(filter(is_fused, rewritten.graph.all_nodes()))
        in_integers = any(map(is_quantized, fused))
        self._tolerance = QUANTIZED_TOLERANCE if in_integers else TOLERANCE
        if any(node.outputs[0].dtype in _graph.PACKED_TYPES for node in fused):
            self._tolerance = FOUR_BIT_TOLERANCE
        self._names = [name for name in _comparable(rewritten.graph, in_integers) if name in known]
        self._outputs = {value.name for value in original.graph.outputs}
        if not self._names:
            raise CannotRun("all of its results depend on random numbers or on thresholds")
        self._original = _probing(original, self._names)
        model = widened(self._original)
        has_flags = any(value.dtype == ir.DataType.BOOL for value in required_inputs(model))
        clip = math.lcm(*(_graph.attribute(node, "frames", 1) for node in fused))
        problems = []
        for size in _OPEN_SIZES if open_inputs(model, shapes) else _OPEN_SIZES[:1]:
            try:
                self._runs: list[Feeds] = [
                    random_feeds(model, shapes, size, clip, flags)
                    for flags in ([True, False] if has_flags else [True])
                ]
                self._expected = evaluate(model, self._runs)
                return
            except (CannotRun, ConvpackError) as error:
                problems.append(str(error))
        raise CannotRun(problems[0])

    def verify(self, rewritten: ir.Model) -> float:
        gc.collect()  # A graph has cycles, so the original's widened weights would linger.
        try:
            results = evaluate(widened(_probing(rewritten, self._names)), self._runs)
        except CannotRun as error:
            raise ConvpackError(
                f"verification failed: the result cannot be run ({error})"
            ) from error
        largest = 0.0
        for name, expected, actual in self._pairs(results):
            found = relative_error(expected, actual)
            if found > self._tolerance and found > self._noise[name]:
                raise ConvpackError(
                    f"verification failed at {name!r}: it is off by {found:.1e} of the largest "
                    f"value{_advice(rewritten.graph, name)}"
                )
            largest = max(largest, found)
        return largest

    @functools.cached_property
    def _noise(self) -> dict[str, float]:
        runs = zip(self._runs, self._expected, strict=True)
        model = widened(self._original)
        noise = np.max([rounding_noise(model, *run) for run in runs], axis=0)
        return dict(zip(self._names, noise, strict=True))

    def measure_drift(self, lowered: ir.Model, report: Report) -> None:
        """Run the model in its new types. Drift is the user's choice, so it is never an error."""
        present = {value.name: value for node in lowered.graph for value in node.outputs}
        # NumPy has no bf16 that ONNX Runtime would hand over.
        names = [
            n for n in self._names if n in present and present[n].dtype != ir.DataType.BFLOAT16
        ]
        types = {value.name: value.dtype for value in lowered.graph.inputs}
        runs = [
            {
                name: x.astype((types[name] or ir.DataType.FLOAT).numpy())
                for name, x in feeds.items()
            }
            for feeds in self._runs
        ]
        pairs = list(self._pairs(evaluate(_probing(lowered, names), runs), names))
        for name, expected, actual in pairs:
            if (np.isfinite(expected) & ~np.isfinite(actual)).any():
                report.warnings.append(
                    f"{name!r} overflows at this precision, on random input: "
                    "use --precision bf16, or keep the model's own"
                )
                return
        at_outputs = [pair for pair in pairs if pair[0] in self._outputs] or pairs
        report.precision_drift = max(relative_error(*pair[1:]) for pair in at_outputs)

    def _pairs(
        self, results: list[list[Array]], names: Sequence[str] | None = None
    ) -> Iterator[tuple[str, Array, Array]]:
        for expected, actual in zip(self._expected, results, strict=True):
            by_name = dict(zip(self._names, expected, strict=True))
            for name, array in zip(names or self._names, actual, strict=True):
                yield name, by_name[name], array


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    yield from _graph.present_inputs(node)
    for graph in _graph.subgraphs(node):
        for inner in graph.all_nodes():
            yield from _graph.present_inputs(inner)


def _with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in _graph.subgraphs(node) for inner in graph.all_nodes())]


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_stepped(node: ir.Node) -> bool:
    """Whether the last bit of an input can change an output by a whole step."""
    if _graph.reads_sizes(node) or not any(map(_is_float, _graph.present_inputs(node))):
        return False
    to_integers = any(v.dtype is not None and not _is_float(v) and v.uses() for v in node.outputs)
    return node.op_type in _STEPPED or to_integers


def _comparable(graph: ir.Graph, in_integers: bool) -> list[str]:
    """The graph's outputs and the exits of regions, where two correct models must agree."""
    rounded: set[ir.Value] = set()
    unstable: set[ir.Value] = set()
    names = []
    for node in graph:
        nodes, reads = _with_inner_nodes(node), list(_reads(node))
        is_requantization = in_integers and (is_fused(node) or _graph.is_per_tensor(node))
        differs = any(map(is_fused, nodes)) or any(value in rounded for value in reads)
        if differs and not _graph.reads_sizes(node):
            rounded.update(node.outputs)
        if (
            any(value in unstable for value in reads)
            or any(inner.op_type in _RANDOM for inner in nodes)
            or (differs and any(map(_is_stepped, nodes)) and not is_requantization)
        ):
            unstable.update(node.outputs)
            continue
        # Inside a region, values have new names, which the caller filters out.
        is_exit = any(map(is_fused, nodes)) or (differs and node.op_type == "Transpose")
        names += [
            value.name or ""
            for value in node.outputs
            if (is_exit or value.is_graph_output())
            and _is_float(value)
            and isinstance(value.type, ir.TensorType)
        ]
    return names


def _probing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy that computes the named values and nothing else."""
    model = model.clone()
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    _graph.remove_unused(model.graph.all_nodes())
    return model


def _advice(graph: ir.Graph, name: str) -> str:
    """The --skip of the nearest new node that `name` depends on."""
    pending = [node for node in graph if any(value.name == name for value in node.outputs)]
    seen = set(pending)
    for node in pending:
        if fused := next(filter(is_fused, _with_inner_nodes(node)), None):
            pattern = shlex.quote(fused.name or "")
            return f". Its region ends at node {fused.name!r}: try --skip {pattern}"
        producers = {value.producer() for value in _reads(node)}
        fresh = [producer for producer in producers if producer and producer not in seen]
        seen.update(fresh)
        pending += fresh
    return ""
