"""Checks the whole model: at its outputs, wherever a tensor leaves a region, and at each constant
that was folded. This covers what lies between the layers."""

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
from convpack._rewriter.canonical.fold import FOLDED_FROM
from convpack._rewriter.format.nodes import written
from convpack._rewriter.join import Region
from convpack._rewriter.layers.translate import is_stepped
from convpack._rewriter.verify.compare import Agreement, relative_error, rounding_noise
from convpack._rewriter.verify.evaluate import CannotRun, DoesNotEnd, Feeds, Runner, evaluate
from convpack._rewriter.verify.feeds import Shapes, open_inputs, random_feeds, required_inputs
from convpack._rewriter.verify.widen import widened

# Looser than for one layer, because fp32's rounding grows through a deep network.
TOLERANCE = 1e-3

# A tie that tips the other way moves a value by one step in 255, and later layers spread that.
QUANTIZED_TOLERANCE = 5e-2

# Here one step can be a seventh of the largest value.
FOUR_BIT_TOLERANCE = 0.3

# Unlike sizes first, so that two axes cannot be mistaken for each other.
_OPEN_SIZES = ((64, 96), (64,), (224,), (48,))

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
        if any(kind.dtype in _graph.PACKED_TYPES for kind in types):
            self.tolerance = FOUR_BIT_TOLERANCE
        self.random, self.unstable = _unstable(graph, regions)
        self._last_layers = {
            value.name: layer.name for r in regions for layer in r.layers for value in layer.outputs
        }
        exits = [value for region in regions for value in region.outputs if value.graph is graph]
        self.outputs = [value.name or "" for value in graph.outputs if _is_array(value)]
        self._names = [
            name
            for name in dict.fromkeys(
                [*(v.name or "" for v in exits if _is_array(v)), *self.outputs]
            )
            if name in known or name in self.outputs
        ]
        self._folded = {
            name: value
            for name, value in graph.initializers.items()
            if FOLDED_FROM in value.meta and name in known and _is_array(value)
        }
        clip = math.lcm(*(step.get("frames", 1) for region in regions for step in region.steps))
        self.runs, results = self._run_original(shapes, given, clip)
        self.expected = [dict(zip(self._names, each, strict=False)) for each in results]
        self._verify_constants(results[0][len(self._names) :])

    def _run_original(
        self, shapes: Shapes, given: Sequence[Feeds], clip: int
    ) -> tuple[list[Feeds], list[list[Array]]]:
        if not self._names:
            raise CannotRun("it gives no tensor of numbers")
        model = widened(probing(self.original, [*self._names, *self._folded]))
        runner = Runner(model)
        if given:
            runs: list[Feeds] = [{name: in_fp32(x) for name, x in run.items()} for run in given]
            return runs, list(map(runner.run, runs))
        has_flags = any(value.dtype == ir.DataType.BOOL for value in required_inputs(model))
        problems = []
        for sizes in _OPEN_SIZES if open_inputs(model, shapes) else _OPEN_SIZES[:1]:
            try:
                flags = [True, False] if has_flags else [True]
                runs = [random_feeds(model, shapes, sizes, clip, flag) for flag in flags]
                return runs, list(map(runner.run, runs))
            except DoesNotEnd:
                raise
            except CannotRun as error:
                problems.append(error)
        raise problems[0]

    def _verify_constants(self, results: Sequence[Array]) -> None:
        for (name, value), expected in zip(self._folded.items(), results, strict=True):
            actual = _graph.constant(value)
            assert actual is not None
            # The original has been widened, and the constant has not.
            tolerance = 2**-6 if value.dtype in _graph.HALF_TYPES else 1e-5
            is_float = value.dtype is not None and value.dtype.is_floating_point()
            is_rounded = value.dtype is not None and value.dtype.bitwidth <= 16 and not is_float
            if is_float or is_rounded:
                is_right = relative_error(expected, actual) <= (tolerance if is_float else 2**-6)
            else:
                is_right = np.array_equal(expected, actual)
            if not is_right:
                node = value.meta[FOLDED_FROM]
                raise ConvpackError(
                    f"verification failed at node {node!r}: the constant {name!r} was folded "
                    f"wrongly. --skip {shlex.quote(node)} leaves it as it is"
                )
        self._folded = {}

    def verify(self, model: ir.Model, agreement: Agreement) -> None:
        """Of a model with drafts, in the original's types."""
        gc.collect()  # A graph has cycles, so the original's widened weights would linger.
        try:
            probed = widened(written(probing(model, self._names)))
            results = evaluate(probed, self.runs, patience=PATIENCE)
        except CannotRun as error:
            raise ConvpackError(
                f"verification failed: the result cannot be run ({error})"
            ) from error
        for name, expected, actual in self.pairs(self._names, results):
            if name in self.unstable:
                continue
            found = relative_error(expected, actual)
            if found > self.tolerance and found > self.noise[name]:
                raise ConvpackError(
                    f"verification failed at {name!r}: it is off by {found:.1e} of the largest "
                    f"value{self._advice(model.graph, name)}"
                )
            agreement.note(name, found, self.tolerance)

    @functools.cached_property
    def noise(self) -> dict[str, float]:
        runner = Runner(widened(probing(self.original, self._names)), patience=PATIENCE)
        runs = zip(self.runs, self.expected, strict=True)
        noise = [rounding_noise(runner, feeds, list(each.values())) for feeds, each in runs]
        return dict(zip(self._names, np.max(noise, axis=0), strict=True))

    def pairs(
        self, names: Sequence[str], results: Sequence[Sequence[Array]]
    ) -> Iterator[tuple[str, Array, Array]]:
        for expected, actual in zip(self.expected, results, strict=True):
            for name, array in zip(names, actual, strict=True):
                if name in expected:
                    yield name, expected[name], array

    def _advice(self, graph: ir.Graph, name: str) -> str:
        """The --skip of the nearest layer that `name` depends on."""
        pending = [value for node in graph for value in node.outputs if value.name == name]
        seen = set(pending)
        for value in pending:
            if (layer := self._last_layers.get(value.name)) is not None:
                return f". Its region ends at node {layer!r}: try --skip {shlex.quote(layer)}"
            node = value.producer()
            fresh = [
                x for x in dict.fromkeys(_graph.all_reads(node) if node else ()) if x not in seen
            ]
            seen.update(fresh)
            pending += fresh
        return ""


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
        if reads & stepped or (
            differs and any(is_stepped(n) or n.op_type in _STEPPED for n in nodes)
        ):
            stepped.update(node.outputs)
    names = [{value.name or "" for value in values} for values in (random, random | stepped)]
    return names[0], names[1]


def probing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy that gives the named values and nothing else."""
    model = model.clone()
    values = {value.name: value for value in _graph.values_of(model.graph)}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    _graph.remove_unused(model.graph.all_nodes())
    return model
