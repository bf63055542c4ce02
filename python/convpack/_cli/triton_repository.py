from pathlib import Path
from typing import Annotated

import typer

from convpack import _files
from convpack._applications import triton
from convpack._cli import common
from convpack._cli.summary import print_summary
from convpack._errors import ConvpackError
from convpack._rewrite import Options, rewrite_model


def triton_repository(
    model: common.ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The repository, which may hold other models.")
    ] = Path("model_repository"),
    name: Annotated[str | None, typer.Option(help="By default, MODEL's stem.")] = None,
    served_at: Annotated[
        Path | None,
        typer.Option(help="The repository's absolute path in the server, such as /models."),
    ] = None,
    max_batch_size: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**31 - 1, help="By default 8 if the model has an open batch, and else 0."
        ),
    ] = None,
    instances: Annotated[
        int, typer.Option(min=1, max=2**31 - 1, help="Copies of the model on each GPU.")
    ] = 1,
    precision: common.PrecisionOption = "keep",
) -> None:
    """Rewrite MODEL, and put it in a model repository for Triton Inference Server."""
    with common.running() as progress:
        name = model.stem if name is None else name
        if not name or "/" in name or name.startswith("."):
            raise ConvpackError(f"{name!r} cannot name a model's folder: choose another --name")
        if served_at is not None and not served_at.is_absolute():
            raise ConvpackError(f"--served-at is {served_at}, but must be an absolute path")
        triton.check_place(output / name)
        original, served = _files.load(model), (served_at or output.absolute()) / name
        config = triton.configuration(original, served, max_batch_size, instances)
        rewritten, report = rewrite_model(original, Options(precision=precision), progress)
        progress("Writing")
        triton.write(rewritten, config, output / name)
    print_summary(report, output / name)
