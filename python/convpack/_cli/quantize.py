import shlex
from pathlib import Path
from typing import Annotated

import typer

from convpack import _files, _quantize
from convpack._cli import common

_LARGE_DRIFT = 0.1


def quantize(
    model: common.ModelArgument,
    inputs: Annotated[
        list[Path],
        typer.Option(
            metavar="FILE...",
            help="Real inputs to calibrate on: .npz, .npy or .pb files, or ONNX test data.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, MODEL's stem + .int8.onnx.")
    ] = None,
    skip: common.SkipOption = None,
) -> None:
    """Quantize MODEL's convolutions to 8 bits, in standard ONNX for rewrite-onnx to take."""
    with common.running() as progress:
        original = _files.load(model)
        output = output or model.with_name(f"{model.stem}.int8.onnx")
        _files.check_target(output, {model, *_files.external_files(original), *inputs})
        result = _quantize.quantize(original, inputs, skip or (), progress)
        with _files.atomic(output) as place:
            _files.write(result.model, place)
    count, total = result.convolutions
    print(f"Quantized {count} of {total} convolutions, calibrated on {result.samples} input(s).")
    for name, drift in result.drift.items():
        print(f"On those, output {name!r} drifts by {drift:.1e} of its largest value.")
    for warning in result.warnings:
        print(f"Warning: {warning}")
    if max(result.drift.values(), default=0) > _LARGE_DRIFT:
        print("Warning: that is much. Check the accuracy, and leave sensitive layers with --skip.")
    print(f"Wrote {output}. Next: rewrite-onnx {shlex.quote(str(output))}")
