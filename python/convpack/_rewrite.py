"""The rewrite, from one end to the other."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _files, _graph
from convpack._errors import ConvpackError, first_line
from convpack._limits import check_limits
from convpack._operators.functions import embed_functions
from convpack._passes import prepare, quantization, tensorrt
from convpack._passes.align_shifts import align_shifts
from convpack._passes.fuse import Fuser
from convpack._passes.layout import assign_layouts
from convpack._passes.precision import can_lower, lower_precision
from convpack._report import Report
from convpack._verify.evaluate import CannotRun
from convpack._verify.feeds import Shapes, check_shapes, open_inputs
from convpack._verify.nodes import Replacement, verify_replacement
from convpack._verify.whole import WholeModelCheck

Precision = Literal["keep", "fp16", "bf16"]
Target = Literal["onnxruntime", "tensorrt"]
Progress = Callable[[str], None]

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
    without_merges: Collection[str] = ()
    """For measuring what each gains."""


def rewrite(
    model: str | os.PathLike[str] | onnx.ModelProto,
    *,
    target: Target = "onnxruntime",
    precision: Precision = "keep",
    rewrite_all: bool = False,
    skip: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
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
    options = Options(precision, rewrite_all, as_patterns(skip), input_shapes or {}, verify, target)
    rewritten, report = rewrite_model(original, options)
    return ir.to_proto(rewritten), report


def as_patterns(skip: Sequence[str]) -> Sequence[str]:
    """A string is a sequence of strings too, but its letters are not what was meant."""
    return [skip] if isinstance(skip, str) else skip


def rewrite_model(
    original: ir.Model, options: Options, progress: Progress = lambda step: None
) -> tuple[ir.Model, Report]:
    for name, choices in (("precision", get_args(Precision)), ("target", get_args(Target))):
        if (value := getattr(options, name)) not in choices:
            raise ConvpackError(f"{name} is {value!r}, not one of {', '.join(choices)}")
    check_limits(original)
    check_shapes(original, options.input_shapes)
    had_plugins = tensorrt.has_plugin_nodes(original)
    original = tensorrt.from_plugin_nodes(original) if had_plugins else original
    prepare.check_convpack_nodes(original)
    if had_plugins:
        embed_functions(original)

    nodes = _graph.count_nodes(original)
    report = Report(nodes_before=nodes, nodes_after=nodes)
    with _invalid_model_named(original):
        model = _transform(original, options, report, progress)
    if options.target == "tensorrt":
        model = model.clone()
        tensorrt.to_plugin_nodes(model)
    report.nodes_after = _graph.count_nodes(model)
    return model, report


@contextlib.contextmanager
def _invalid_model_named(model: ir.Model) -> Iterator[None]:
    """Runtimes accept models that ONNX's checker does not, so it is asked only on a failure."""
    try:
        yield
    except (ConvpackError, MemoryError):
        raise
    except Exception:
        try:
            passes.CheckerPass(full_check=True)(model)
        except Exception as invalid:
            cause = first_line(invalid.__cause__ or invalid)
            raise ConvpackError(f"the model is not valid ONNX: {cause}") from invalid
        raise


def _transform(
    original: ir.Model, options: Options, report: Report, progress: Progress
) -> ir.Model:
    progress("Folding constants")
    dtype, for_tensorrt = _TYPES[options.precision], options.target == "tensorrt"
    opset = _FIRST_OPSET_WITH_BF16 if dtype == ir.DataType.BFLOAT16 else prepare.OLDEST_OPSET
    model = prepare.with_opset(original, max(opset, quantization.least_opset(original)))
    quantization.standardize_roundings(model)
    with prepare.interface_kept(model):
        prepare.simplify(model)
        progress("Fusing")
        fuser = Fuser(model, report, options.skip, options.rewrite_all, for_tensorrt)
        fuser.run()
        aligned = align_shifts(model, fuser.new_nodes)
        assign_layouts(model, fuser.new_nodes, for_tensorrt)
        fuser.merge(dtype, options.without_merges)
    replacements = fuser.replacements + aligned
    report.fused += fuser.new_nodes.values()
    if not replacements and (dtype is None or not can_lower(model, dtype)):
        return original
    _finish(model)

    whole = (
        _verify(original, model, replacements, options, report, progress)
        if options.verify
        else None
    )
    if dtype is not None:
        progress(f"Converting to {options.precision}")
        lower_precision(model, dtype, report)
        _finish(model)
        if whole is not None:
            try:
                whole.measure_drift(model, report)
            except CannotRun as error:
                report.warnings.append(f"the drift at this precision was not measured: {error}")
    return model


def _finish(model: ir.Model) -> None:
    prepare.tidy(model)
    embed_functions(model)


def _verify(
    original: ir.Model,
    model: ir.Model,
    replacements: Sequence[Replacement],
    options: Options,
    report: Report,
    progress: Progress,
) -> WholeModelCheck | None:
    report.largest_error = 0.0
    for number, replacement in enumerate(replacements, 1):
        progress(f"Verifying node {number} of {len(replacements)}")
        report.largest_error = max(report.largest_error, verify_replacement(replacement))
    progress("Verifying the whole model")
    try:
        whole = WholeModelCheck(original, model, options.input_shapes)
    except CannotRun as error:
        unknown = open_inputs(original, options.input_shapes)
        advice = f". Try --input-shape for {', '.join(map(repr, unknown))}" if unknown else ""
        report.warnings.append(
            "each new node was verified, but not the whole model, because the original cannot be "
            f"run on random input: {error}{advice}"
        )
        return None
    report.largest_error = max(report.largest_error, whole.verify(model))
    return whole
