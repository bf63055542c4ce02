import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from convpack import _runtime
from convpack._graph import Array
from convpack._rewriter.verify.compare import relative_error
from convpack._rewriter.verify.evaluate import Feeds, serialized

GRAPH = {"enable_cuda_graph": "1"}

_WARM_UP_RUNS, _LEAST_RUNS, _SECONDS = 10, 20, 0.2


class DeviceRun:
    """A session whose inputs and outputs stay in the GPU's memory."""

    def __init__(
        self,
        model: ir.Model,
        feeds: Feeds,
        settings: Mapping[str, str],
        library: bool = False,
        warm_up_runs: int = _WARM_UP_RUNS,
    ) -> None:
        runtime = _runtime.import_onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        if library:
            _runtime.register_library(options)
        providers: list[Any] = [(_runtime.CUDA, dict(settings)), _runtime.CPU]
        with serialized(model) as source:
            self._session = runtime.InferenceSession(source, options, providers, enable_fallback=0)
        self.settings = settings
        self._binding = self._session.io_binding()
        for name, array in feeds.items():
            value = runtime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
            self._binding.bind_ortvalue_input(name, value)
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, "cuda", 0)
        # Enough runs for a graph to be captured and replayed, since the replay is what is timed.
        for _ in range(warm_up_runs):
            self._session.run_with_iobinding(self._binding)

    def outputs(self) -> list[Array]:
        return list(self._binding.copy_outputs_to_cpu())

    def error(self, exact: list[Array]) -> float:
        pairs = zip(exact, self.outputs(), strict=True)
        return max((relative_error(a, b) for a, b in pairs if a.dtype.kind == "f"), default=0.0)

    def median_milliseconds(
        self, seconds: float = _SECONDS, least_runs: int = _LEAST_RUNS
    ) -> float:
        # The call returns once the GPU is done.
        return median_milliseconds(
            lambda: self._session.run_with_iobinding(self._binding), seconds, least_runs
        )


def median_milliseconds(
    run: Callable[[], object], seconds: float = _SECONDS, least_runs: int = _LEAST_RUNS
) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < least_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
