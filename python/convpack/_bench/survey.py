"""Has the library time each launch of its regions in place, and the kernels that each could use."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from convpack._bench.device_run import DeviceRun
from convpack._rewriter.format.nodes import is_region, steps_of
from convpack._rewriter.format.steps import Step
from convpack._rewriter.verify.evaluate import Feeds

Trials = Mapping[str, Mapping[str, float]]
"""For each problem, the microseconds of some kernels, from the lowest estimate up."""


@dataclass(frozen=True)
class LayerTiming:
    """The launches that work for the same steps. Most often there is one."""

    steps: list[Step]
    shapes: Mapping[Step, tuple[int, ...]]
    """Of the whole region."""
    kernels: list[str]
    microseconds: float

    def names(self) -> list[str]:
        """Of the user's nodes."""
        return list(dict.fromkeys(step.name for step in self.steps if step.name))


@dataclass(frozen=True)
class Survey:
    layers: list[LayerTiming]
    """In order of execution."""
    trials: Trials


def survey(model: ir.Model, feeds: Feeds, candidates: int = 0) -> Survey:
    """`candidates` is how many of each convolution's most promising kernels to time."""
    model = model.clone()
    # A model's own names may repeat, or hold anything.
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = str(number)
    regions = {
        f"{node.op_type} node '{node.name}'": node
        for node in filter(is_region, model.graph.all_nodes())
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "survey.txt")
        path.touch()
        with environment(CONVPACK_SURVEY=str(path), CONVPACK_SURVEY_CANDIDATES=str(candidates)):
            DeviceRun(model, feeds, {}, library=True, warm_up_runs=1)
        lines = [line.split("\t") for line in path.read_text().splitlines()]

    layers: list[LayerTiming] = []
    trials = {}
    for subject, text in lines:
        record = json.loads(text)
        layers += timed_layers(steps_of(regions[subject]), record)
        for launch, (_, times) in zip(record["plan"]["launches"], record["times"], strict=True):
            if times:
                trials[launch["problem"]] = {name: time / 1000 for name, time in times.items()}
    return Survey(layers, trials)


def timed_layers(steps: Sequence[Step], record: Mapping[str, Any]) -> Iterator[LayerTiming]:
    shapes = dict(zip(steps, map(tuple, record["shapes"]), strict=True))
    launches = zip(record["plan"]["launches"], record["times"], strict=True)
    for numbers, group in itertools.groupby(launches, key=lambda pair: pair[0]["steps"]):
        timed = [(launch.get("kernel", launch["kind"]), time) for launch, (time, _) in group]
        kernels = list(dict.fromkeys(kernel for kernel, _ in timed))
        microseconds = sum(time for _, time in timed) / 1000
        yield LayerTiming([steps[number] for number in numbers], shapes, kernels, microseconds)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
