"""The rewrite, from one end to the other."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _files, _graph
from convpack._errors import ConvpackError, first_line, unexpected
from convpack._limits import check_limits
from convpack._report import Report
from convpack._rewriter import opset1, reporting
from convpack._rewriter.canonical import bodies, fake_quantization, qoperators
from convpack._rewriter.canonical.contrib import Expander
from convpack._rewriter.canonical.fold import fold, shapes_at
from convpack._rewriter.canonical.interface import DeclaredShapes
from convpack._rewriter.canonical.opset import OLDEST_OPSET, normalized
from convpack._rewriter.canonical.pairs import cancel_pairs
from convpack._rewriter.canonical.precompute import precompute
from convpack._rewriter.format import nodes
from convpack._rewriter.format.steps import SMALLEST_HALF
from convpack._rewriter.join import Region
from convpack._rewriter.layers.layer import Scope
from convpack._rewriter.layers.rolls import window_rolls
from convpack._rewriter.layers.translate import translate
from convpack._rewriter.partition import Policy, insert_regions, plan_regions
from convpack._rewriter.patterns import computed_in_fp32, guarded_by_casts, named_nodes
from convpack._rewriter.precision.lower import Lowered, lower
from convpack._rewriter.shifts.finder import find_shifts
from convpack._rewriter.verify.advice import Mismatch, with_advice
from convpack._rewriter.verify.evaluate import CannotRun
from convpack._rewriter.verify.feeds import Shapes, check_shapes
from convpack._rewriter.verify.input_files import read_inputs
from convpack._rewriter.verify.verifier import Verifier

Precision = Literal["keep", "fp16", "bf16"]
Target = Literal["onnxruntime", "tensorrt"]
Progress = Callable[[str], None]
AnyPath = str | os.PathLike[str]

_TYPES = {"keep": None, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_FIRST_OPSET_WITH_BF16 = 13


@dataclass(frozen=True)
class Options:
    precision: Precision = "keep"
    rewrite_all: bool = False
    skip: Sequence[str] = ()
    input_shapes: Shapes = field(default_factory=dict)
    verify: bool = True
    target: Target = "onnxruntime"
    keep_fp32: Sequence[str] = ()
    inputs: Sequence[Path] = ()


def rewrite(
    model: AnyPath | onnx.ModelProto,
    *,
    target: Target = "onnxruntime",
    precision: Precision = "keep",
    rewrite_all: bool = False,
    skip: Sequence[str] = (),
    keep_fp32: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: AnyPath | Sequence[AnyPath] = (),
    verify: bool = True,
) -> tuple[onnx.ModelProto, Report]:
    """A new model that uses convpack's operators, and a report. `model` is not changed.

    The arguments are those of `rewrite-onnx`. Raises ConvpackError if the model cannot be read,
    or if the result does not compute the same.
    """
    if isinstance(model, onnx.ModelProto):
        # The IR shares the tensors of the proto that it reads, and renames them.
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        original = _files.from_proto(copy, "the model")
    else:
        original = _files.load(Path(model))
    options = Options(
        precision,
        rewrite_all,
        as_patterns(skip),
        input_shapes or {},
        verify,
        target,
        as_patterns(keep_fp32),
        as_paths(inputs),
    )
    rewritten, report = rewrite_model(original, options)
    return ir.to_proto(rewritten), report


def as_patterns(patterns: Sequence[str]) -> Sequence[str]:
    """A string is a sequence of strings too, but its letters are not what was meant."""
    return [patterns] if isinstance(patterns, str) else patterns


def as_paths(paths: AnyPath | Sequence[AnyPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


def rewrite_model(
    original: ir.Model, options: Options, progress: Progress = lambda step: None
) -> tuple[ir.Model, Report]:
    for name, choices in (("precision", get_args(Precision)), ("target", get_args(Target))):
        if (value := getattr(options, name)) not in choices:
            raise ConvpackError(f"{name} is {value!r}, not one of {', '.join(choices)}")
    if options.inputs and not options.verify:
        raise ConvpackError("--inputs is for verification, which --no-verify turns off")
    check_limits(original)
    check_shapes(original, options.input_shapes)

    def skipping(patterns: Sequence[str]) -> tuple[ir.Model, Report]:
        report = Report(nodes_before=_graph.count_nodes(original))
        all_options = replace(options, skip=[*options.skip, *patterns])
        with _causes_named(original):
            model = _Rewrite(original, all_options, report, progress).run()
        report.nodes_after = _graph.count_nodes(model)
        return model, report

    try:
        return skipping(())
    except Mismatch as failure:
        raise ConvpackError(with_advice(failure, skipping)) from failure


@contextlib.contextmanager
def _causes_named(model: ir.Model) -> Iterator[None]:
    """Runtimes accept models that ONNX's checker does not, so it is asked only on a failure."""
    try:
        yield
    except (ConvpackError, MemoryError, OSError):
        raise
    except CannotRun as error:
        raise ConvpackError(f"verification failed: the result cannot be run ({error})") from error
    except Exception as error:
        try:
            passes.CheckerPass(full_check=True)(model)
        except Exception as invalid:
            cause = first_line(invalid.__cause__ or invalid)
            raise ConvpackError(f"the model is not valid ONNX: {cause}") from invalid
        raise unexpected(error) from error


class _Rewrite:
    def __init__(
        self, given: ir.Model, options: Options, report: Report, progress: Progress
    ) -> None:
        self._given, self._options, self._report, self._progress = given, options, report, progress
        self._dtype, self._for_tensorrt = _TYPES[options.precision], options.target == "tensorrt"
        self._verifier = Verifier(report, progress) if options.verify else None
        self._inputs = read_inputs(given, options.inputs)
        self._reasons: dict[ir.Node, str] = {}
        self._skipped: set[str] = set()
        self._kept: set[str] = set()
        self._guarded: set[str] = set()

    def run(self) -> ir.Model:
        original, is_final = self._runnable_original()
        if bodies.has_batched_scan(original):
            self._report.warnings.append(
                "the model is unchanged, because a Scan of opset 8 cannot be converted: export it "
                "again with a newer opset"
            )
            return original
        model = self._normalized(original)
        declared = DeclaredShapes(model)
        regions = self._plan(model, self._canonicalize(model))
        self._check_layers(original, model, regions)
        self._insert(model, regions)
        exact = declared.restored(model)
        if self._verifier and regions:
            self._verifier.check_model(exact)
        lowered = self._lower(model, exact, declared)
        if not regions and lowered is None:
            return self._given if is_final else self._only_retargeted(original)
        finished = lowered or exact
        self._report.added = reporting.added_nodes(exact, finished)
        if self._verifier:
            self._verifier.check_finished(
                finished, self._given, with_library=not self._for_tensorrt
            )
        return self._written(finished)

    def _runnable_original(self) -> tuple[ir.Model, bool]:
        """With no released operator and no plugin; and whether the model is fit to hand back."""
        if not any(map(nodes.is_region, self._given.graph.all_nodes())):
            return self._given, True
        model = self._given.clone()
        was_released = opset1.to_standard_nodes(model)
        plugins = {nodes.is_plugin(node) for node in nodes.regions(model)}
        nodes.read_regions(model)
        return nodes.written(model), not was_released and plugins == {self._for_tensorrt}

    def _only_retargeted(self, original: ir.Model) -> ir.Model:
        model = original.clone()
        nodes.read_regions(model)
        return self._written(model)

    def _normalized(self, original: ir.Model) -> ir.Model:
        opset = _FIRST_OPSET_WITH_BF16 if self._dtype == ir.DataType.BFLOAT16 else OLDEST_OPSET
        model = normalized(original, max(opset, qoperators.least_opset(original)))
        qoperators.standardize_roundings(model)
        nodes.read_regions(model)
        warnings = self._report.warnings
        self._skipped = named_nodes(model, self._options.skip, "skip", warnings)
        self._kept = named_nodes(model, self._options.keep_fp32, "keep in fp32", warnings)
        return model

    def _is_allowed(self, node: ir.Node) -> bool:
        return node.name not in self._skipped and node not in self._reasons

    def _may_expand(self, node: ir.Node) -> bool:
        is_wanted = self._options.rewrite_all or not self._for_tensorrt
        return is_wanted and self._is_allowed(node) and node.name not in self._kept

    def _canonicalize(self, model: ir.Model) -> Scope:
        self._progress("Folding constants")
        expander = Expander(model, self._may_expand)
        sizes = fold(model, self._is_allowed, expand=expander, widens_float8=not self._for_tensorrt)
        self._reasons |= bodies.nodes_to_leave(model)
        self._guarded = guarded_by_casts(model.graph.all_nodes())
        if qoperators.expand_operators(model, self._is_allowed):
            sizes = fold(model, self._is_allowed)
        # TensorRT reads each rounding to find which of its own layers are quantized.
        changed = cancel_pairs(model, self._is_allowed, roundings=not self._for_tensorrt)
        if not self._for_tensorrt and fake_quantization.straighten(model, self._is_allowed):
            sizes = fold(model, self._is_allowed)
        if precompute(model, self._is_allowed):
            sizes = fold(model, self._is_allowed)
        self._progress("Finding shifts")
        rolls = window_rolls(model, self._is_allowed)
        shifts = find_shifts(model, lambda node: self._is_allowed(node) and node not in rolls)
        if changed or shifts:
            sizes = fold(model, self._is_allowed)
            shifts = {y: shift.without_folded_nodes() for y, shift in shifts.items()}
        return Scope(model.opset_imports[""], self._is_allowed, sizes, shifts)

    def _plan(self, model: ir.Model, scope: Scope) -> list[Region]:
        self._progress("Finding regions")
        policy = Policy(self._options.rewrite_all, self._for_tensorrt)
        translation = translate(model, scope)
        regions = plan_regions(model, translation, policy)
        skipped = (node for node in model.graph.all_nodes() if node.name in self._skipped)
        self._reasons |= translation.reasons | dict.fromkeys(skipped, reporting.SKIPPED)
        return regions

    def _check_layers(self, original: ir.Model, model: ir.Model, regions: list[Region]) -> None:
        shapes = self._options.input_shapes
        verifier = self._verifier if regions or self._dtype is not None else None
        if verifier:
            shapes = verifier.run_original(original, model, regions, shapes, self._inputs)
        known = shapes_at(model, shapes)
        self._report.arithmetic_share = reporting.share_of_arithmetic(model, regions, known)
        if verifier:
            verifier.check_layers(model, regions, known)

    def _insert(self, model: ir.Model, regions: list[Region]) -> None:
        layers = [layer for region in regions for layer in region.layers]
        self._kept |= self._guarded - computed_in_fp32(layers)
        for layer in layers:
            if any(node.name in self._kept for node in layer.nodes):
                self._kept.add(layer.name)
        self._report.fused = reporting.fused_nodes(regions)
        names = insert_regions(model, regions)
        self._report.regions = list(map(reporting.fused_region, names, regions))
        self._report.left = reporting.left_nodes(model, self._reasons)

    def _lower(self, model: ir.Model, exact: ir.Model, declared: DeclaredShapes) -> ir.Model | None:
        """None if nothing changes its type."""
        dtype, verifier = self._dtype, self._verifier
        if dtype is None:
            return None
        seen = verifier.ranges(exact) if verifier and dtype == ir.DataType.FLOAT16 else {}
        ranges = {name: largest for name, largest in seen.items() if largest >= SMALLEST_HALF}

        def keeping(*names: str) -> Lowered:
            found = lower(model, dtype, {*self._kept, *self._skipped, *names}, ranges)
            return replace(found, model=found.model and declared.restored(found.model))

        self._progress(f"Converting to {self._options.precision}")
        lowered = keeping()
        # A tensor that underflows often counts for nothing beside the next bias.
        underflows = any(0 < largest < SMALLEST_HALF for largest in seen.values())
        if verifier and underflows and not verifier.is_faithful(lowered):
            ranges = dict(seen)
            lowered = keeping()
        self._report.warnings += reporting.kept_types(lowered.refused)
        if verifier and lowered.model is not None:
            if not self._report.regions:
                verifier.check_model(exact)
            verifier.measure_drift(exact, lowered, dtype, keeping)
        return lowered.model

    def _written(self, model: ir.Model) -> ir.Model:
        model = nodes.written(model, self._for_tensorrt)
        if sum(key[0] == nodes.DOMAIN for key in model.functions) > nodes.MOST_OPERATORS:
            raise ConvpackError(
                f"at this precision the model would have over {nodes.MOST_OPERATORS} different "
                "regions: leave some of it with --skip"
            )
        return model
