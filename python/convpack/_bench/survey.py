"""Has the library time each of its nodes in place, and the kernels that each could use."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from convpack import _graph
from convpack._bench.device_run import DeviceRun
from convpack._operators import is_fused, operator_of
from convpack._operators.base import Operator
from convpack._verify.evaluate import Feeds


@dataclass(frozen=True)
class NodeTiming:
    name: str
    operator: Operator
    types: list[ir.DataType]
    shapes: list[list[int]]
    """Both are of the inputs, and then of the output."""
    microseconds: float
    problem: str
    """Empty, as `kernel` is, unless the node is one convolution."""
    kernel: str
    candidates: dict[str, float]


def survey(model: ir.Model, feeds: Feeds, candidates: int = 0) -> list[NodeTiming]:
    """In order of execution. `candidates` is how many of the most promising kernels to time."""
    model = model.clone()
    nodes = [(node.name or "", node) for node in model.graph.all_nodes() if is_fused(node)]
    # A model's own names may repeat, or hold anything.
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = str(number)
    by_subject = {f"{node.op_type} node '{node.name}'": (name, node) for name, node in nodes}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "survey.txt")
        path.touch()
        with _environment(CONVPACK_SURVEY=str(path), CONVPACK_SURVEY_CANDIDATES=str(candidates)):
            DeviceRun(model, feeds, {}, library=True, warm_up_runs=1)
        lines = [line.split("\t") for line in path.read_text().splitlines()]

    timings = []
    for subject, shapes, nanoseconds, *choice in lines:
        name, node = by_subject[subject]
        problem, kernel, *trials = choice or ("", "")
        times = {key: int(time) / 1000 for key, time in zip(trials[::2], trials[1::2], strict=True)}
        values = (*_graph.present_inputs(node), *node.outputs)
        call = (
            operator_of(node),
            [value.dtype or ir.DataType.FLOAT for value in values],
            json.loads(shapes),
        )
        timings.append(NodeTiming(name, *call, int(nanoseconds) / 1000, problem, kernel, times))
    return timings


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
