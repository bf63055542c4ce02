"""Export the benchmark's networks, and time each beside its rewrite on this machine's GPU.

Prints the table of docs/performance.md. Needs PyTorch and torchvision, besides convpack[gpu].
"""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from convpack import _bench, _files
from convpack._rewrite import Options

MODELS = (
    *("resnet50", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "densenet121"),
    *("tsm_resnet50", "shiftnet"),
)


def export(name: str, batch: int, half: bool, path: Path) -> None:
    import torch

    import benchmark_models

    torch.set_num_threads(2)
    with _files.atomic(path) as place:
        benchmark_models.export(name, batch, half, place)


def export_all(rows: dict[tuple[str, int], Path], half: bool) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context) as pool:
        missing = {row: path for row, path in rows.items() if not path.exists()}
        for job in [pool.submit(export, *row, half, path) for row, path in missing.items()]:
            job.result()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Any torchvision name works.")] = None,
    batch: Annotated[list[int] | None, typer.Option(help="By default, 1 and 64.")] = None,
    half: Annotated[bool, typer.Option("--fp16/--fp32")] = True,
    rewrite_all: Annotated[bool, typer.Option("--all")] = False,
    folder: Annotated[Path, typer.Option(help="Keeps the exports.")] = Path("build/benchmark"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = {}
    for name in models or MODELS:
        for size in batch or (1, 64):
            images = max(size, 8) if name.startswith("tsm") else size  # At least one clip.
            rows[name, images] = folder / f"{name}.{images}.{'fp16' if half else 'fp32'}.onnx"
    export_all(rows, half)

    times = ("ORT default", "convpack", "ratio", "ORT best", "convpack, graph", "ratio")
    print_row("model", "batch", *times, "ORT error", "convpack error")
    print_row(*["---"] * 10)
    plain_ratios, graph_ratios = [], []
    for (name, images), path in rows.items():
        # The comparison checks the results on the GPU, which is quicker than on the CPU.
        options = Options(rewrite_all=rewrite_all, verify=False)
        result = _bench.compare(_files.load(path), options, lambda step: None)
        assert result.stock_best and result.convpack_graph, f"{name} cannot run as a CUDA graph"
        cells = []
        for stock, ours, ratios in (
            (result.stock, result.convpack, plain_ratios),
            (result.stock_best, result.convpack_graph, graph_ratios),
        ):
            ratios.append(stock.milliseconds / ours.milliseconds)
            cells += [f"{stock.milliseconds:.3f}", f"{ours.milliseconds:.3f}", f"{ratios[-1]:.2f}"]
        print_row(name, images, *cells, f"{result.stock.error:.1e}", f"{result.convpack.error:.1e}")
    plain, graph = (f"{statistics.geometric_mean(r):.2f}" for r in (plain_ratios, graph_ratios))
    print_row("geometric mean", "", "", "", plain, "", "", graph, "", "")


if __name__ == "__main__":
    typer.run(main)
