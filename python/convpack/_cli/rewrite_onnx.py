import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from convpack import _files
from convpack._cli import common
from convpack._cli.summary import print_summary
from convpack._errors import ConvpackError
from convpack._rewrite import Options, rewrite_model

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def rewrite_onnx(
    model: common.ModelArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default, MODEL's stem + .convpack.onnx."),
    ] = None,
    precision: common.PrecisionOption = "keep",
    rewrite_all: common.AllOption = False,
    skip: common.SkipOption = None,
    input_shape: common.InputShapeOption = None,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Do not check the result against the original.")
    ] = False,
    report_file: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE.json", help="Also write the report, node by node."),
    ] = None,
) -> None:
    """Rewrite MODEL to use convpack's fused GPU operators."""
    with common.running() as progress:
        shapes = common.parse_shapes(input_shape)
        original = _files.load(model)
        output = output or model.with_name(f"{model.stem}.convpack.onnx")
        sources = {model, *_files.external_files(original)}
        _check_target(output, sources)
        if report_file is not None:
            _check_target(report_file, sources | {output})

        options = Options(precision, rewrite_all, skip or (), shapes, verify=not no_verify)
        rewritten, report = rewrite_model(original, options, progress)

        progress("Writing")
        if _files.needs_external_data(rewritten):
            _check_target(_files.data_file(output), sources)
        with _files.atomic(output) as place:
            _files.write(rewritten, place)
            if report_file is not None:
                with _files.atomic(report_file) as report_place:
                    report_place.write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
    print_summary(report, output)


def _check_target(target: Path, others: Iterable[Path]) -> None:
    """Refuse a bad place before the work, and above all one that would destroy the input."""
    for other in others:
        both_exist = target.exists() and other.exists()
        if target.resolve() == other.resolve() or (both_exist and target.samefile(other)):
            raise ConvpackError(f"writing {target} would overwrite {other}: choose another name")
    if target.exists() and not target.is_file():
        raise ConvpackError(f"cannot write {target}: it exists, and is not a regular file")
    if not target.parent.is_dir():
        raise ConvpackError(f"cannot write {target}: there is no folder {target.parent}")
