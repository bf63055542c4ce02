from typing import Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from convpack import _files, _library
from convpack._bench import contest, layers, tuning
from convpack._bench.survey import LayerTiming, survey
from convpack._cli import common
from convpack._rewrite import Options


def bench(
    model: common.ModelArgument,
    precision: common.PrecisionOption = "keep",
    rewrite_all: common.AllOption = False,
    skip: common.SkipOption = None,
    input_shape: common.InputShapeOption = None,
    show_layers: Annotated[
        bool, typer.Option("--layers", help="Time each layer too, beside its floor and cuDNN.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="First time each layer's kernels, and store the fastest.")
    ] = False,
) -> None:
    """Time MODEL on the GPU beside its rewrite, after checking that they agree."""
    with common.running() as progress:
        options = Options(precision, rewrite_all, skip or (), common.parse_shapes(input_shape))
        if tune:
            tuning.check_replaceable()
        entry = contest.enter(_files.load(model), options, progress)
        tuned = table = None
        if tune:
            progress("Tuning")
            trials = survey(entry.rewritten, entry.feeds, tuning.CANDIDATES).trials
            tuned = tuning.store(trials, _library.describe()["gpus"][0]["name"])
        result = contest.compare(entry, progress)
        if show_layers:
            progress("Timing each layer")
            table = _layer_table(survey(entry.rewritten, entry.feeds).layers)

    _print_comparison(result)
    out = common.console()
    if table is not None:
        out.print()
        out.print(table)
        out.print(
            "Each row is timed alone. cuDNN's time is for its products alone, in fp32 or fp16."
        )
    if tuned is not None:
        out.print(
            f"Tuned {tuned.problems} layers, and {tuned.changed} got a faster kernel: {tuned.path}"
        )


def _layer_table(timings: list[LayerTiming]) -> Table:
    texts = (Column(header, overflow="fold") for header in ("Nodes", "Steps", "Output", "Kernel"))
    numbers = (Column(header, justify="right") for header in ("µs", "Floor", "cuDNN"))
    table = Table(*texts, *numbers, box=None, pad_edge=False)
    rows = [
        (layer.microseconds, layers.floor_microseconds(layer), layers.cudnn_microseconds(layer))
        for layer in timings
    ]
    for layer, row in zip(timings, rows, strict=True):
        table.add_row(
            Text("\n".join(layer.names())),
            " ".join(step.kind for step in layer.steps),
            "x".join(map(str, layer.shapes[layer.steps[-1]])),
            " ".join(layer.kernels),
            *("" if time is None else f"{time:.1f}" for time in row),
        )
    totals = (sum(row[column] or 0 for row in rows) for column in range(3))
    table.add_row("total", "", "", "", *(f"{total:.1f}" for total in totals))
    return table


def _print_comparison(result: contest.Comparison) -> None:
    numbers = (Column(header, justify="right") for header in ("ms", "Speed-up", "Error"))
    table = Table("Model", *numbers, "CUDA provider options", box=None, pad_edge=False)
    for label, timing in (
        ("original, default", result.stock),
        ("original, best", result.stock_best),
        ("convpack", result.convpack),
        ("convpack, graph", result.convpack_graph),
    ):
        if timing is None:
            table.add_row(label, "", "", "", "ONNX Runtime cannot run it as a CUDA graph")
            continue
        speed_up = result.stock.milliseconds / timing.milliseconds
        figures = f"{timing.milliseconds:.3f}", f"{speed_up:.2f}x", f"{timing.error:.1e}"
        table.add_row(label, *figures, " ".join(timing.settings))
    shapes = (f"{name}={'x'.join(map(str, shape))}" for name, shape in result.shapes.items())
    out = common.console()
    out.print(f"{_library.describe()['gpus'][0]['name']}, {' '.join(shapes)}")
    out.print(table)
    out.print(
        "Median per run, with data on the GPU. Errors are against the original in strict fp32."
    )
