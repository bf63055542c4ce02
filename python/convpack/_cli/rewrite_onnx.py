import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from convpack import _files
from convpack._cli import common
from convpack._cli.summary import print_summary
from convpack._rewrite import Options, Target, rewrite_model

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(cls=common.CommandWithInputs)
def rewrite_onnx(
    model: common.ModelArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default, MODEL's stem + .convpack.onnx."),
    ] = None,
    target: Annotated[Target, typer.Option(help="The runtime to write for.")] = "onnxruntime",
    precision: common.PrecisionOption = "keep",
    rewrite_all: common.AllOption = False,
    skip: common.SkipOption = None,
    keep_fp32: common.KeepOption = None,
    input_shape: common.InputShapeOption = None,
    inputs: common.InputsOption = None,
    no_verify: common.NoVerifyOption = False,
    report_file: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE.json", help="Also write the report, node by node."),
    ] = None,
    version: common.VersionOption = False,
) -> None:
    """Rewrite MODEL to use convpack's fused GPU operators."""
    with common.running() as progress:
        shapes = common.parse_shapes(input_shape)
        original = _files.load(model)
        output = output or model.with_name(f"{model.stem}.convpack.onnx")
        sources = {model, *_files.external_files(original), *(inputs or ())}
        _files.check_target(output, sources)
        if report_file is not None:
            _files.check_target(report_file, sources | {output})

        options = Options(
            precision,
            rewrite_all,
            skip or (),
            shapes,
            not no_verify,
            target,
            keep_fp32 or (),
            inputs or (),
        )
        rewritten, report = rewrite_model(original, options, progress)

        progress("Writing")
        if _files.needs_external_data(rewritten):
            _files.check_target(_files.data_file(output), sources)
        with _files.atomic(output) as place:
            _files.write(rewritten, place)
            if report_file is not None:
                with _files.atomic(report_file) as report_place:
                    report_place.write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
    print_summary(report, output)
