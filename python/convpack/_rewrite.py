"""The rewrite, from one end to the other."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from convpack import _files, _graph
from convpack._errors import ConvpackError
from convpack._limits import check_limits
from convpack._operators import is_fused
from convpack._operators.functions import embed_functions
from convpack._passes import prepare
from convpack._passes.align_shifts import align_shifts
from convpack._passes.fuse import Fuser
from convpack._passes.layout import assign_layouts
from convpack._passes.precision import lower_precision
from convpack._report import Report
from convpack._verify.evaluate import CannotRun
from convpack._verify.feeds import Shapes, check_shapes, open_inputs
from convpack._verify.nodes import Replacement, verify_replacement
from convpack._verify.whole import WholeModelCheck

Precision = Literal["keep", "fp16", "bf16"]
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


def rewrite(
    model: str | os.PathLike[str] | onnx.ModelProto,
    *,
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
    patterns = [skip] if isinstance(skip, str) else skip
    options = Options(precision, rewrite_all, patterns, input_shapes or {}, verify)
    rewritten, report = rewrite_model(original, options)
    return ir.to_proto(rewritten), report


def rewrite_model(
    original: ir.Model, options: Options, progress: Progress = lambda step: None
) -> tuple[ir.Model, Report]:
    if options.precision not in _TYPES:
        raise ConvpackError(f"precision is {options.precision!r}, not one of {', '.join(_TYPES)}")
    check_limits(original)
    check_shapes(original, options.input_shapes)
    prepare.check_convpack_nodes(original)
    nodes = _graph.count_nodes(original)
    report = Report(nodes_before=nodes, nodes_after=nodes)
    target = _TYPES[options.precision]

    progress("Folding constants")
    is_bf16 = target == ir.DataType.BFLOAT16
    model = prepare.with_opset(
        original, _FIRST_OPSET_WITH_BF16 if is_bf16 else prepare.OLDEST_OPSET
    )
    with prepare.interface_kept(model):
        prepare.simplify(model)
        progress("Fusing")
        fuser = Fuser(model, report, options.skip, options.rewrite_all)
        fuser.run()
        replacements = fuser.replacements + align_shifts(model, fuser.new_nodes)
        assign_layouts(model, fuser.new_nodes)
    types = {node.outputs[0].dtype for node in model.graph.all_nodes() if is_fused(node)}
    if not replacements and (target is None or types <= {target}):
        return original, report
    _finish(model)

    whole = (
        _verify(original, model, replacements, options, report, progress)
        if options.verify
        else None
    )
    if target is not None:
        progress(f"Converting to {options.precision}")
        lower_precision(model, target, report)
        _finish(model)
        if whole is not None:
            try:
                whole.measure_drift(model, report)
            except CannotRun as error:
                report.warnings.append(f"the drift at this precision was not measured: {error}")
    report.nodes_after = _graph.count_nodes(model)
    return model, report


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
