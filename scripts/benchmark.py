"""Export the benchmark's networks, and time each beside its peers on this machine's GPU.

Prints a table of docs/performance.md, and writes it and the README's chart to the folder.
Needs PyTorch, torchvision, timm, transformers and psutil, besides convpack[gpu].
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmark_pool import GpuPool, alone
from benchmark_report import Compiled, Result, chart, table
from benchmark_sets import CLASSIFIERS, FIELD, UNTUNED, setting_of
from convpack import _files
from convpack._bench import contest
from convpack._bench.device_run import median_milliseconds
from convpack._rewrite import Options


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    shape: tuple[int, ...]
    precision: str
    rewrite_all: bool
    folder: Path


def time_onnx(row: Row) -> contest.Comparison:
    # ONNX Runtime has too few bf16 kernels, so that original stays in fp32.
    is_lowered = row.precision == "bf16"
    exported = "fp32" if is_lowered else row.precision
    path = row.folder / f"{row.name}.{row.batch}x{row.shape[-1]}.{row.precision}.onnx"
    if not path.exists():
        import benchmark_models

        with _files.atomic(path) as place:
            benchmark_models.export(row.name, row.batch, row.shape, exported, place)
    # The contest checks the results on the GPU, which is quicker than on the CPU.
    precision: Literal["bf16", "keep"] = "bf16" if is_lowered else "keep"
    options = Options(precision=precision, rewrite_all=row.rewrite_all, verify=False)
    entry = contest.enter(_files.load(path), options, lambda step: None)
    _files.write(entry.rewritten, path.with_suffix(".convpack.onnx"))
    return contest.compare(entry, lambda step: None, alone)


def time_compiled(row: Row) -> Compiled:
    import benchmark_models

    floor = benchmark_models.layer_floor(row.name, row.batch, row.shape, row.precision)
    replay, error = benchmark_models.compiled(row.name, row.batch, row.shape, row.precision)
    with alone():
        return Compiled(median_milliseconds(replay), error, floor)


def measure_all(rows: list[Row], jobs: int, with_compile: bool) -> Iterator[Result]:
    with GpuPool(jobs) as pool:
        pairs = [
            (pool.start(time_compiled, row) if with_compile else None, pool.start(time_onnx, row))
            for row in rows
        ]
        for row, (peer, own) in zip(rows, pairs, strict=True):
            if error := own.exception() or (peer and peer.exception()):
                print(f"{row.name} at batch {row.batch} failed: {error!r}", file=sys.stderr)
            else:
                yield Result(row.name, row.batch, own.result(), peer.result() if peer else None)


def main(
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Of benchmark_sets.py, or unet, or a torchvision or timm name."),
    ] = None,
    field: Annotated[
        bool, typer.Option("--field", help="The field, and not the classifiers.")
    ] = False,
    untuned: Annotated[
        bool, typer.Option("--untuned", help="Ten networks that nothing was tuned on.")
    ] = False,
    batch: Annotated[
        list[int] | None, typer.Option(help="By default, each model's own two.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="Of the images.")] = None,
    half: Annotated[bool, typer.Option("--fp16/--fp32")] = True,
    bf16: Annotated[bool, typer.Option("--bf16", help="In place of either.")] = False,
    rewrite_all: Annotated[bool, typer.Option("--all")] = False,
    with_compile: Annotated[
        bool, typer.Option("--compile/--no-compile", help="torch.compile")
    ] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that prepare side by side.")] = 1,
    folder: Annotated[Path, typer.Option(help="Keeps the exports.")] = Path("build/benchmark"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        Row(
            name,
            images,
            (3, size, size) if size else setting_of(name).shape,
            "bf16" if bf16 else "fp16" if half else "fp32",
            rewrite_all,
            folder,
        )
        for name in models or (FIELD if field else UNTUNED if untuned else CLASSIFIERS)
        for images in batch or setting_of(name).batches
    ]
    results = []
    for result in measure_all(rows, jobs, with_compile):
        # After each row, so that an interrupt does not cost those before it.
        results.append(result)
        (folder / "table.md").write_text(table(results) + "\n")
        (folder / "speed.svg").write_text(chart(results))
    if results:
        print(table(results))
    if len(results) < len(rows):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
