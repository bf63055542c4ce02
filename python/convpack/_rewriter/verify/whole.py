"""Checks the whole model: at its outputs, wherever a tensor leaves a region, before each
threshold, and at each constant that was folded. This covers what lies between the layers."""

import contextlib
import functools
import gc
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph, _runtime
from convpack._graph import Array
from convpack._rewriter.arithmetic import count_products
from convpack._rewriter.canonical.fold import shapes_at
from convpack._rewriter.canonical.origins import ORIGIN, roundings_behind
from convpack._rewriter.join import Region
from convpack._rewriter.layers.translate import is_stepped
from convpack._rewriter.verify.advice import Mismatch
from convpack._rewriter.verify.compare import Agreement, relative_error, rounding_noise
from convpack._rewriter.verify.constants import Folded, verify_constants, with_rounded_constants
from convpack._rewriter.verify.evaluate import CannotRun, DoesNotEnd, Feeds, Runner, evaluate
from convpack._rewriter.verify.feeds import Shapes, open_inputs, random_feeds, required_inputs
from convpack._rewriter.verify.inline import runnable
from convpack._rewriter.verify.probe import probing, within_reach
from convpack._rewriter.verify.widen import round_after, widened

# Looser than for one layer, because fp32's rounding grows through a deep network.
TOLERANCE = 1e-3

# A tie that tips the other way moves a value by one step in 255, and later layers spread that.
QUANTIZED_TOLERANCE = 5e-2

# With four bits, or the four digits of fp8, one step can be a seventh of the largest value.
FOUR_BIT_TOLERANCE = 0.3

# Unlike sizes first, so that two axes cannot be mistaken for each other.
_OPEN_SIZES = ((64, 96), (64,), (224,), (48,))

# At the first of those, a decoder or an upscaler would take the CPU many minutes.
_MOST_PRODUCTS, _SMALL_SIZES = 10**11, (16, 24)

# A model with open sizes runs at a second shape too, if the first has no more elements than this.
_LARGEST_RUN_TWICE = 2**18

# A loop that ended in the original gets this many times as long in the result.
PATIENCE = 10

# Past these, two correct models may differ by any amount.
_RANDOM = {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike"}
_RANDOM |= {"Bernoulli", "Multinomial"}
_STEPPED = {"Hardmax", "TopK", "Unique", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"}
_STEPPED |= {"DynamicQuantizeLinear", "IsInf", "IsNaN", "Shrink", "ThresholdedRelu"}


class WholeModelCheck:
    """Holds the original's results. Raises CannotRun if no input can be found that it accepts.

    `canonical` is the model in which `regions` were planned, and not yet put.
    """

    def __init__(
        self,
        original: ir.Model,
        canonical: ir.Model,
        regions: Sequence[Region],
        shapes: Shapes,
        given: Sequence[Feeds],
    ) -> None:
        self.original, graph = original, canonical.graph
        known = {value.name for node in original.graph for value in node.outputs}
        types = {step.type for region in regions for step in region.steps if step.type.is_grid}
        self.tolerance = QUANTIZED_TOLERANCE if types else TOLERANCE
        programs = (step.program for region in regions for step in region.steps)
        has_float8 = any(each.name == "float8" for program in programs for each in program)
        if has_float8 or any(kind.dtype in _graph.PACKED_TYPES for kind in types):
            self.tolerance = FOUR_BIT_TOLERANCE
        self.random, self.unstable = _unstable(graph, regions)
        layers = [layer for region in regions for layer in region.layers]
        self._anchors = {
            value.name or "": layer.anchor
            for layer in layers
            for value in layer.outputs
            if value.name in known
        }
        hidden = [
            value
            for layer in layers
            if any(y.name in self.unstable for y in layer.outputs)
            for value in layer.inputs.values()
        ]
        thresholds = (node for node in graph if _is_threshold(node))
        hidden += [x for node in thresholds for x in _graph.all_reads(node) if x.producer()]
        exits = [value for region in regions for value in region.outputs]
        inner = (v.name or "" for v in (*exits, *hidden) if v.graph is graph and _is_array(v))
        self.outputs = [value.name or "" for value in graph.outputs if _is_array(value)]
        compared = (name for name in inner if name in known and name not in self.unstable)
        self._names = list(dict.fromkeys([*compared, *self.outputs]))
        folded = {
            value.meta[ORIGIN].name: value
            for value in graph.initializers.values()
            if ORIGIN in value.meta and value.meta[ORIGIN].name in known and _is_array(value)
        }
        self._reference = with_rounded_constants(original, folded)
        clip = math.lcm(*(step.get("frames", 1) for region in regions for step in region.steps))
        self.runs, results = self._run_original(canonical, folded, shapes, given, clip)
        self.expected = [dict(zip(self._names, each, strict=False)) for each in results]
        verify_constants(folded, results[0][len(self._names) :])

    def _run_original(
        self, canonical: ir.Model, folded: Folded, shapes: Shapes, given: Sequence[Feeds], clip: int
    ) -> tuple[list[Feeds], list[list[Array]]]:
        if not self._names:
            raise CannotRun("it gives no tensor of numbers")
        model = widened(probing(self._reference, [*self._names, *folded]))
        round_after(model, roundings_behind(x.meta[ORIGIN] for x in folded.values()))
        runner = Runner(model)
        if given:
            runs: list[Feeds] = [{name: in_fp32(x) for name, x in run.items()} for run in given]
            return runs, list(map(runner.run, runs))
        has_flags = any(value.dtype == ir.DataType.BOOL for value in required_inputs(model))
        problems = []
        for sizes in _sizes_to_try(canonical, shapes, clip):
            try:
                flags = [True, False] if has_flags else [True]
                runs = [random_feeds(model, shapes, sizes, clip, flag) for flag in flags]
                results = list(map(runner.run, runs))
            except DoesNotEnd:
                raise
            except CannotRun as error:
                problems.append(error)
                continue
            # One shape cannot show that a size was wrongly taken as fixed, or as equal to another.
            is_quick = sum(x.size for x in runs[0].values()) <= _LARGEST_RUN_TWICE
            if is_quick and _runtime.is_installed():
                with contextlib.suppress(CannotRun):
                    step = 8 if sizes == _SMALL_SIZES else 32
                    other = random_feeds(model, shapes, [n + step for n in sizes[::-1]], 2 * clip)
                    if any(x.shape != runs[0][name].shape for name, x in other.items()):
                        results.append(runner.run(other))
                        runs.append(other)
            return runs, results
        raise problems[0]

    def verify(self, model: ir.Model, agreement: Agreement) -> None:
        """Of a model with drafts, in the original's types."""
        gc.collect()  # A graph has cycles, so the original's widened weights would linger.
        names = within_reach(model, self._names)
        try:
            probed = widened(runnable(probing(model, names)))
            results = evaluate(probed, self.runs, patience=PATIENCE)
        except CannotRun as error:
            raise Mismatch(f"verification failed: the result cannot be run ({error})") from error
        for name, expected, actual in self.pairs(names, results):
            if name in self.unstable:
                continue
            found = relative_error(expected, actual)
            if found > self.tolerance and found > self.noise[name]:
                raise self._mismatch(model, name, found)
            agreement.note(name, found, self.tolerance)

    @functools.cached_property
    def noise(self) -> dict[str, float]:
        runner = Runner(widened(probing(self._reference, self._names)), patience=PATIENCE)
        runs = zip(self.runs, self.expected, strict=True)
        noise = [rounding_noise(runner, feeds, list(each.values())) for feeds, each in runs]
        return dict(zip(self._names, np.max(noise, axis=0), strict=True))

    def pairs(
        self, names: Sequence[str], results: Sequence[Sequence[Array]]
    ) -> Iterator[tuple[str, Array, Array]]:
        """`results` may be those of the first runs alone."""
        for expected, actual in zip(self.expected, results, strict=False):
            for name, array in zip(names, actual, strict=True):
                if name in expected:
                    yield name, expected[name], array

    def _mismatch(self, model: ir.Model, name: str, error: float) -> Mismatch:
        """Suspects the first layer whose result is off."""
        names = [each for each in within_reach(model, self._anchors) if each not in self.unstable]
        suspect = None
        with contextlib.suppress(CannotRun):
            before, after = (
                evaluate(widened(probed), self.runs, patience=PATIENCE)
                for probed in (probing(self._reference, names), runnable(probing(model, names)))
            )
            errors = np.max(
                [list(map(relative_error, *run)) for run in zip(before, after, strict=True)], 0
            )
            at_fault = (n for n, e in zip(names, errors, strict=True) if e > self.tolerance)
            suspect = self._anchors.get(next(at_fault, name))
        start = "" if suspect is None else f", starting at node {suspect.name!r}"
        problem = f"it is off by {error:.1e} of the largest value{start}"
        return Mismatch(f"verification failed at {name!r}: {problem}", suspect)


def _sizes_to_try(model: ir.Model, shapes: Shapes, clip: int) -> Sequence[Sequence[int]]:
    if not open_inputs(model, shapes):
        return _OPEN_SIZES[:1]
    with contextlib.suppress(CannotRun):
        feeds = random_feeds(model, shapes, _OPEN_SIZES[0], clip)
        known = shapes_at(model, {name: x.shape for name, x in feeds.items()})
        if count_products(model.graph.all_nodes(), known) > _MOST_PRODUCTS:
            return _SMALL_SIZES, *_OPEN_SIZES
    return _OPEN_SIZES


def in_fp32(array: Array) -> Array:
    is_half = array.dtype in [dtype.numpy() for dtype in _graph.HALF_TYPES]
    return array.astype(np.float32) if is_half else array


def _is_array(value: ir.Value) -> bool:
    """Of numbers, and such that a runtime hands it over once the model is widened."""
    dtype = value.dtype
    if not isinstance(value.type, ir.TensorType) or dtype is None or dtype == ir.DataType.STRING:
        return False
    return dtype in _graph.FLOAT_TYPES or dtype.numpy().kind in "biu" or dtype == ir.DataType.DOUBLE


def _is_random(node: ir.Node) -> bool:
    if _graph.is_standard(node, "Dropout"):
        training = _graph.operand(node, 2, "training_mode", False)
        return training is None or bool(training.any())
    return node.op_type in _RANDOM


def _is_threshold(node: ir.Node) -> bool:
    return any(is_stepped(n) or n.op_type in _STEPPED for n in _graph.with_inner_nodes(node))


def _unstable(graph: ir.Graph, regions: Sequence[Region]) -> tuple[set[str], set[str]]:
    """What is random; and that with what follows a threshold on a value whose last bits changed."""
    taken = {node for region in regions for layer in region.layers for node in layer.nodes}
    changed, random, stepped = set[ir.Value](), set[ir.Value](), set[ir.Value]()
    for node in graph:
        nodes, reads = _graph.with_inner_nodes(node), set(_graph.all_reads(node))
        if reads & random or any(map(_is_random, nodes)):
            random.update(node.outputs)
        differs = not _graph.reads_sizes(node) and bool(
            reads & changed or taken.intersection(nodes)
        )
        if differs:
            changed.update(node.outputs)
        if reads & stepped or (differs and _is_threshold(node)):
            stepped.update(node.outputs)
    names = [{value.name or "" for value in values} for values in (random, random | stepped)]
    return names[0], names[1]
