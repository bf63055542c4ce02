from typing import Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from convpack import _files, _library
from convpack._bench import contest, layers, tuning
from convpack._bench.survey import NodeTiming, survey
from convpack._cli import common
from convpack._rewrite import Options


def bench(
    model: common.ModelArgument,
    precision: common.PrecisionOption = "keep",
    rewrite_all: common.AllOption = False,
    skip: common.SkipOption = None,
    input_shape: common.InputShapeOption = None,
    show_layers: Annotated[
        bool, typer.Option("--layers", help="Time each new node too, beside its floor and cuDNN.")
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
            timings = survey(entry.rewritten, entry.feeds, tuning.CANDIDATES)
            tuned = tuning.store(timings, _library.describe()["gpus"][0]["name"])
        prepared = contest.prepare(entry, progress)
        progress("Timing")
        result = prepared.time()
        del prepared
        if show_layers:
            progress("Timing each layer")
            table = _layer_table(survey(entry.rewritten, entry.feeds))

    _print_comparison(result)
    out = common.console()
    if table is not None:
        out.print()
        out.print(table)
        out.print(
            "Each node is timed alone. cuDNN's time is for its convolutions alone, in fp32 or fp16."
        )
    if tuned is not None:
        out.print(
            f"Tuned {tuned.problems} layers, and {tuned.changed} got a faster kernel: {tuned.path}"
        )


def _layer_table(nodes: list[NodeTiming]) -> Table:
    texts = (Column(header, overflow="fold") for header in ("Node", "Operator", "Output", "Kernel"))
    numbers = (Column(header, justify="right") for header in ("µs", "Floor", "cuDNN"))
    table = Table(*texts, *numbers, box=None, pad_edge=False)
    rows = [
        (n.microseconds, layers.floor_microseconds(n), layers.cudnn_microseconds(n)) for n in nodes
    ]
    for node, row in zip(nodes, rows, strict=True):
        shape = "x".join(map(str, node.shapes[-1]))
        figures = ("" if time is None else f"{time:.1f}" for time in row)
        table.add_row(Text(node.name), type(node.operator).__name__, shape, node.kernel, *figures)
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
