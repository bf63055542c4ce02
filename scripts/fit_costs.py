"""Fit the corrections of the cost model, which kernels/plan/choice/correction.h describes.

python scripts/fit_costs.py time build/survey.txt   # On an H100 or an H200.
python scripts/fit_costs.py fit build/survey.txt    # Anywhere. Then build again.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer

from convpack._bench.device_run import DeviceRun
from convpack._bench.survey import environment
from convpack._graph import Array
from random_layers import POOL, random_region

TABLE = Path(__file__).parents[1] / "kernels/plan/choice/corrections.inc"

# Each kernel's weights are drawn toward those that it had, moved as its family's are. So a small
# survey suffices, and a kernel that it seldom timed keeps what was known.
_KERNEL_RIDGE, _FAMILY_RIDGE = 2.0, 0.2
# An error that all of a layer's candidates share changes no choice, and so counts for less.
_SHARED_ERROR = 0.2
_BYTES = 100_000  # See correction_key.

app = typer.Typer(help=__doc__)


@dataclass(frozen=True)
class Layer:
    """Each array has a row for each candidate that was timed."""

    names: list[str]
    kernels: list[int]
    modelled: Array
    traits: Array
    microseconds: Array


@app.command()
def time(
    survey: Path,
    regions: Annotated[int, typer.Option(help="Of 25 layers each.")] = 48,
    candidates: Annotated[int, typer.Option(help="To time, for each layer.")] = 16,
    seed: Annotated[int, typer.Option(help="Of the first region.")] = 0,
) -> None:
    """Append the times of random layers to a file."""
    noise = np.random.default_rng(seed).standard_normal(POOL, np.float32)
    pools: dict[ir.DataType | None, Array] = {
        ir.DataType.FLOAT: noise,
        ir.DataType.FLOAT16: noise.astype(np.float16),
        ir.DataType.INT8: (20 * noise).astype(np.int8),
        ir.DataType.UINT8: (40 * noise).clip(0, 255).astype(np.uint8),
    }
    with (
        ProcessPoolExecutor(4) as workers,
        environment(CONVPACK_SURVEY=str(survey), CONVPACK_SURVEY_CANDIDATES=str(candidates)),
    ):
        for model in map(ir.from_proto, workers.map(random_region, range(seed, seed + regions))):
            feeds = {"x0": pools[model.graph.inputs[0].dtype]}
            DeviceRun(model, feeds, {}, library=True, warm_up_runs=1)


def layers_in(survey: Path) -> Iterator[Layer]:
    for line in survey.read_text().splitlines():
        record = json.loads(line.partition("\t")[2])
        for launch, (_, times) in zip(record["plan"]["launches"], record["times"], strict=True):
            if len(times) > 1:
                rows = np.array([launch["estimates"][name] for name in times])
                kernels, measured = rows[:, 0].astype(int).tolist(), np.array([*times.values()])
                yield Layer(list(times), kernels, rows[:, 1], rows[:, 2:], measured / 1000)


def log_estimates(layer: Layer, corrections: Mapping[int, Array]) -> Array:
    none = np.zeros(layer.traits.shape[1])
    weights = np.array([corrections.get(kernel, none) for kernel in layer.kernels])
    estimates: Array = np.log(layer.modelled) + (weights * layer.traits).sum(1)
    return estimates


def fitted(layers: Sequence[Layer], start: Mapping[int, Array]) -> dict[int, Array]:
    """Ridge regression, in which a candidate counts for more the nearer it is to the fastest."""
    kernels = sorted({kernel for layer in layers for kernel in layer.kernels})
    families = sorted({kernel // 1000 for kernel in kernels})
    count = layers[0].traits.shape[1]

    def columns_of(kernel: int) -> Array:
        blocks = kernels.index(kernel), len(kernels) + families.index(kernel // 1000)
        return np.add.outer(np.multiply(blocks, count), np.arange(count))

    ridges = [_KERNEL_RIDGE] * len(kernels) + [_FAMILY_RIDGE] * len(families)
    normal, right = np.diag(np.repeat(ridges, count)), np.zeros(len(ridges) * count)
    for layer in layers:
        rows = np.zeros((len(layer.kernels), len(right) + 1))
        for row, kernel, traits in zip(rows, layer.kernels, layer.traits, strict=True):
            row[columns_of(kernel)] = traits
        rows[:, -1] = np.log(layer.microseconds) - log_estimates(layer, start)
        weights = (layer.microseconds.min() / layer.microseconds) ** 3
        rows -= (1 - _SHARED_ERROR) * np.average(rows, 0, weights)
        used = np.flatnonzero(rows[:, :-1].any(0))
        weighted = rows[:, used].T * weights
        normal[np.ix_(used, used)] += weighted @ rows[:, used]
        right[used] += weighted @ rows[:, -1]
    solution = np.linalg.solve(normal, right)
    moved = {each: start.get(each, 0) + solution[columns_of(each)].sum(0) for each in kernels}
    return {**start, **moved}


def loss(layers: Sequence[Layer], corrections: Mapping[int, Array]) -> float:
    """The chosen kernel's time over the fastest one's, in geometric mean."""
    ratios = [
        layer.microseconds[log_estimates(layer, corrections).argmin()] / layer.microseconds.min()
        for layer in layers
    ]
    return float(np.exp(np.mean(np.log(ratios))))


@app.command()
def fit(surveys: list[Path], table: Path = TABLE) -> None:
    """Mend the table, and say what that gains on layers that the fit has not seen."""
    rows = re.findall(r"{(\d+), {(.*)}},  // (.*)", table.read_text())
    start = {int(kernel): np.array(weights.split(","), float) for kernel, weights, _ in rows}
    layers = [layer for survey in surveys for layer in layers_in(survey)]
    unseen, seen = layers[::5], [layer for i, layer in enumerate(layers) if i % 5]
    before, after = loss(unseen, start), loss(unseen, fitted(seen, start))
    print(f"On {len(unseen)} of {len(layers)} layers, the choice takes {before:.3f} times as long")
    print(f"as the fastest kernel. With a fit to the others, it takes {after:.3f} times.")
    names = {int(kernel): name for kernel, _, name in rows} | {
        kernel: name.split("_split")[0].split("_by")[0] + ", bytes" * (kernel >= _BYTES)
        for layer in layers
        for kernel, name in zip(layer.kernels, layer.names, strict=True)
    }
    lines = ["// Written by scripts/fit_costs.py."]
    for kernel, weights in sorted(fitted(layers, start).items()):
        numbers = ", ".join(f"{weight:.3f}" for weight in weights)
        lines.append(f"{{{kernel}, {{{numbers}}}}},  // {names[kernel]}")
    table.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    app()
