"""Export the benchmark's networks, and time each beside its rewrite on this machine's GPU.

Prints the table of docs/performance.md. Needs PyTorch and torchvision, besides convpack[gpu].
"""

import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier
from typing import Annotated

import typer

from convpack import _bench, _files
from convpack._rewrite import Options

MODELS = (
    *("resnet50", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "densenet121"),
    *("tsm_resnet50", "shiftnet"),
)


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    half: bool
    rewrite_all: bool
    folder: Path


def measure(
    row: Row, all_ready: Barrier, turn: AbstractContextManager[object]
) -> _bench.Comparison:
    """Rows export and warm up side by side, which is the slow part, and are then timed in turn."""
    try:
        path = row.folder / f"{row.name}.{row.batch}.{'fp16' if row.half else 'fp32'}.onnx"
        if not path.exists():
            import benchmark_models

            with _files.atomic(path) as place:
                benchmark_models.export(row.name, row.batch, row.half, place)
        # The contest checks the results on the GPU, which is quicker than on the CPU.
        options = Options(rewrite_all=row.rewrite_all, verify=False)
        contest = _bench.prepare(_files.load(path), options, lambda step: None)
    finally:
        all_ready.wait()
    with turn:
        result = contest.time()
        # Freeing GPU memory would disturb the next row's turn.
        del contest
    return result


def measure_all(rows: list[Row], jobs: int) -> Iterator[tuple[Row, _bench.Comparison]]:
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(rows), jobs):
        group = rows[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            shared = manager.Barrier(len(group)), manager.Lock()
            futures = [pool.submit(measure, row, *shared) for row in group]
            yield from zip(group, (future.result() for future in futures), strict=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Any torchvision name works.")] = None,
    batch: Annotated[list[int] | None, typer.Option(help="By default, 1 and 64.")] = None,
    half: Annotated[bool, typer.Option("--fp16/--fp32")] = True,
    rewrite_all: Annotated[bool, typer.Option("--all")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Rows to hold on the GPU at once.")] = 1,
    folder: Annotated[Path, typer.Option(help="Keeps the exports.")] = Path("build/benchmark"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        Row(name, max(size, 8) if name.startswith("tsm") else size, half, rewrite_all, folder)
        for name in models or MODELS
        for size in batch or (1, 64)
    ]

    times = ("ORT default", "convpack", "ratio", "ORT best", "convpack, graph", "ratio")
    print_row("model", "batch", *times, "ORT error", "convpack error")
    print_row(*["---"] * 10)
    plain_ratios: list[float] = []
    graph_ratios: list[float] = []
    for row, result in measure_all(rows, jobs):
        assert result.stock_best and result.convpack_graph, f"{row.name} cannot run as a CUDA graph"
        cells = []
        for stock, ours, ratios in (
            (result.stock, result.convpack, plain_ratios),
            (result.stock_best, result.convpack_graph, graph_ratios),
        ):
            ratios.append(stock.milliseconds / ours.milliseconds)
            cells += [f"{stock.milliseconds:.3f}", f"{ours.milliseconds:.3f}", f"{ratios[-1]:.2f}"]
        print_row(
            row.name, row.batch, *cells, f"{result.stock.error:.1e}", f"{result.convpack.error:.1e}"
        )
    plain, graph = (f"{statistics.geometric_mean(r):.2f}" for r in (plain_ratios, graph_ratios))
    print_row("geometric mean", "", "", "", plain, "", "", graph, "", "")


if __name__ == "__main__":
    typer.run(main)
