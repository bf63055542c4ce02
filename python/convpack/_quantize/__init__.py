"""Drives ONNX Runtime's quantizer, with the settings that the int8 kernels run best."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common as passes

from convpack import _files, _graph, _runtime
from convpack._errors import ConvpackError, first_line
from convpack._limits import check_limits
from convpack._quantize.grids import spare_roundings
from convpack._quantize.selection import CONVOLUTIONS, chosen_nodes
from convpack._rewrite import Progress
from convpack._rewriter.canonical.fold import fold
from convpack._rewriter.canonical.interface import DeclaredShapes
from convpack._rewriter.canonical.opset import normalized
from convpack._rewriter.patterns import named_nodes
from convpack._rewriter.verify.compare import relative_error
from convpack._rewriter.verify.evaluate import CannotRun, Feeds, Runner
from convpack._rewriter.verify.input_files import read_inputs

_OPSET_WITH_A_SCALE_FOR_EACH_FILTER = 13


@dataclass(frozen=True)
class Quantized:
    model: ir.Model
    convolutions: tuple[int, int]
    """Those that were quantized, and all."""
    samples: int
    drift: dict[str, float]
    """Of each output on those samples, relative to its largest value."""
    warnings: list[str]


def quantize(
    original: ir.Model, inputs: Sequence[Path], skip: Sequence[str], progress: Progress
) -> Quantized:
    _runtime.import_onnxruntime()
    check_limits(original)
    _check_is_in_floats(original)
    samples, warnings = read_inputs(original, inputs), list[str]()
    try:
        progress("Running the original")
        expected = list(map(Runner(original).run, samples))
    except CannotRun as error:
        raise ConvpackError(f"the model does not run on these inputs: {error}") from error

    progress("Folding constants")
    model = normalized(original, _OPSET_WITH_A_SCALE_FOR_EACH_FILTER)
    declared, skipped = DeclaredShapes(model), named_nodes(model, skip, "skip", warnings)
    fold(model)
    with _files.scratch() as folder:
        _files.write(declared.restored(model), folder / "source.onnx")
        model = _run_quantizer(folder, samples, skipped, progress)
    # It imports every domain that it knows, at versions that an older runtime refuses.
    passes.RemoveUnusedOpsetsPass()(model)
    convolutions = [n for n in model.graph.all_nodes() if _graph.is_standard(n, *CONVOLUTIONS)]
    if not (count := sum(map(_has_integer_weights, convolutions))):
        raise ConvpackError("the model has no convolution that can be quantized")

    progress("Measuring the drift")
    try:
        results = list(map(Runner(model).run, samples))
    except CannotRun as error:
        raise ConvpackError(f"the quantized model does not run: {error}") from error
    drift = {
        value.name or "": max(
            relative_error(want[index], got[index])
            for want, got in zip(expected, results, strict=True)
        )
        for index, value in enumerate(original.graph.outputs)
        if isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    }
    return Quantized(model, (count, len(convolutions)), len(samples), drift, warnings)


def _check_is_in_floats(model: ir.Model) -> None:
    nodes = list(_graph.nodes_with_functions(model))
    if any(node.domain == "convpack" for node in nodes):
        raise ConvpackError(
            "the model is rewritten already: quantize the original, and then rewrite the result"
        )
    if any("QuantizeLinear" in node.op_type or node.op_type == "QLinearConv" for node in nodes):
        raise ConvpackError("the model is quantized already: pass it to rewrite-onnx")


def _has_integer_weights(node: ir.Node) -> bool:
    source = _graph.present_inputs(node)[1].producer()
    return source is not None and source.op_type == "DequantizeLinear"


def _run_quantizer(
    folder: Path, samples: Sequence[Feeds], skipped: set[str], progress: Progress
) -> ir.Model:
    from onnxruntime import quantization

    numbered = enumerate(samples, 1)

    class Samples(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            for number, sample in numbered:
                progress(f"Calibrating on input {number} of {len(samples)}")
                return sample
            progress("Quantizing")
            return None

    with _quantizer_errors_named():
        # This folds each norm into its convolution, which would otherwise be rounded twice.
        quantization.quant_pre_process(
            folder / "source.onnx", folder / "prepared.onnx", skip_symbolic_shape=True
        )
    prepared = _files.load(folder / "prepared.onnx")
    if not (names := chosen_nodes(prepared.graph, skipped)):
        return prepared
    with _quantizer_errors_named():
        quantization.quantize_static(
            folder / "prepared.onnx",
            folder / "quantized.onnx",
            Samples(),
            quantization.QuantFormat.QDQ,
            nodes_to_quantize=names,
            per_channel=True,
            # After a ReLU their zero point is 0, which the fastest loads can pad with.
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={
                # A dead filter would otherwise get a scale that is too small for the kernels.
                "MinimumRealRange": 1e-9,
                "ForceQuantizeNoInputCheck": True,  # Or it skips a move that follows floats.
            },
        )
    model = _files.load(folder / "quantized.onnx")
    spare_roundings(model, prepared.graph)
    return model


@contextlib.contextmanager
def _quantizer_errors_named() -> Iterator[None]:
    logging.disable(logging.WARNING)  # It gives advice for its own CPU kernels.
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ConvpackError(f"ONNX Runtime's quantizer failed: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
