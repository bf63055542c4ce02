"""Export the benchmark's networks, and time each beside its peers on this machine's GPU.

Prints a table of docs/performance.md, and writes it and the README's chart to the folder.
Needs PyTorch and torchvision besides convpack[gpu], and for the field, timm and transformers.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier
from typing import Annotated, TypeVar

import typer

from benchmark_report import Compiled, Result, chart, table
from benchmark_sets import CLASSIFIERS, FIELD, setting_of
from convpack import _files
from convpack._bench import contest
from convpack._bench.device_run import median_milliseconds
from convpack._rewrite import Options

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    shape: tuple[int, ...]
    half: bool
    rewrite_all: bool
    folder: Path


def prepare_onnx(row: Row) -> Callable[[], contest.Comparison]:
    path = (
        row.folder / f"{row.name}.{row.batch}x{row.shape[-1]}.{'fp16' if row.half else 'fp32'}.onnx"
    )
    if not path.exists():
        import benchmark_models

        with _files.atomic(path) as place:
            benchmark_models.export(row.name, row.batch, row.shape, row.half, place)
    # The contest checks the results on the GPU, which is quicker than on the CPU.
    options = Options(rewrite_all=row.rewrite_all, verify=False)
    entry = contest.enter(_files.load(path), options, lambda step: None)
    _files.write(entry.rewritten, path.with_suffix(".convpack.onnx"))
    return contest.prepare(entry, lambda step: None).time


def prepare_compiled(row: Row) -> Callable[[], Compiled]:
    import benchmark_models

    replay, error = benchmark_models.compiled(row.name, row.batch, row.shape, row.half)
    floor = benchmark_models.layer_floor(row.name, row.batch, row.shape, row.half)
    return lambda: Compiled(median_milliseconds(replay), error, floor)


def measure(
    prepare: Callable[[Row], Callable[[], Outcome]],
    row: Row,
    all_ready: Barrier,
    turn: AbstractContextManager[object],
) -> Outcome:
    """All export, compile and warm up side by side, which is slow, and are then timed in turn."""
    try:
        try:
            time = prepare(row)
        finally:
            all_ready.wait()
        with turn:
            return time()
    finally:
        all_ready.wait()  # Freeing GPU memory would disturb another's turn.


def measure_all(rows: list[Row], jobs: int, with_compile: bool) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(rows), jobs):
        group = rows[first : first + jobs]
        workers = len(group) * (1 + with_compile)
        with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
            ready, turn = manager.Barrier(workers), manager.Lock()
            onnx = [pool.submit(measure, prepare_onnx, row, ready, turn) for row in group]
            peers = [
                pool.submit(measure, prepare_compiled, row, ready, turn) if with_compile else None
                for row in group
            ]
            for row, own, peer in zip(group, onnx, peers, strict=True):
                if error := own.exception() or (peer and peer.exception()):
                    print(f"{row.name} at batch {row.batch} failed: {error!r}", file=sys.stderr)
                else:
                    yield Result(row.name, row.batch, own.result(), peer.result() if peer else None)


def main(
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Of benchmark_sets.py, or unet, or any torchvision name."),
    ] = None,
    field: Annotated[
        bool, typer.Option("--field", help="The field, and not the classifiers.")
    ] = False,
    batch: Annotated[
        list[int] | None, typer.Option(help="By default, each model's own two.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="Of the images.")] = None,
    half: Annotated[bool, typer.Option("--fp16/--fp32")] = True,
    rewrite_all: Annotated[bool, typer.Option("--all")] = False,
    with_compile: Annotated[
        bool, typer.Option("--compile/--no-compile", help="torch.compile")
    ] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to hold on the GPU at once.")] = 1,
    folder: Annotated[Path, typer.Option(help="Keeps the exports.")] = Path("build/benchmark"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        Row(
            name,
            images,
            (3, size, size) if size else setting_of(name).shape,
            half,
            rewrite_all,
            folder,
        )
        for name in models or (FIELD if field else CLASSIFIERS)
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
