"""Times a model and its rewrite on the GPU, once their results are seen to agree."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from convpack import _runtime
from convpack._errors import ConvpackError, first_line
from convpack._graph import Array
from convpack._operators import is_fused
from convpack._rewrite import Options, Progress, rewrite_model
from convpack._verify.compare import allowed_drift, relative_error
from convpack._verify.evaluate import Feeds, serialized, widened
from convpack._verify.feeds import open_inputs, random_feeds

_GRAPH = {"enable_cuda_graph": "1"}
_STOCK_GRAPH_SETTINGS = (
    _GRAPH,
    _GRAPH | {"prefer_nhwc": "1"},
    _GRAPH | {"prefer_nhwc": "1", "fuse_conv_bias": "1"},
)

_ERRORS_ONLY = 3
_WARM_UP_RUNS, _LEAST_RUNS, _SECONDS = 10, 30, 0.3


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    error: float
    """Against the original in strict fp32, relative to the largest value."""
    settings: Mapping[str, str]


@dataclass(frozen=True)
class Comparison:
    """The two with CUDA graphs are None for a model that ONNX Runtime cannot capture."""

    stock: Timing
    stock_best: Timing | None
    convpack: Timing
    convpack_graph: Timing | None
    shapes: dict[str, tuple[int, ...]]


class _DeviceRun:
    """A session whose inputs and outputs stay in the GPU's memory."""

    def __init__(
        self, model: ir.Model, feeds: Feeds, settings: Mapping[str, str], library: bool = False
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
        for _ in range(_WARM_UP_RUNS):
            self._session.run_with_iobinding(self._binding)

    def outputs(self) -> list[Array]:
        return list(self._binding.copy_outputs_to_cpu())

    def error(self, exact: list[Array]) -> float:
        pairs = zip(exact, self.outputs(), strict=True)
        return max((relative_error(a, b) for a, b in pairs if a.dtype.kind == "f"), default=0.0)

    def median_milliseconds(self) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS
        while len(times) < _LEAST_RUNS or time.perf_counter() < deadline:
            start = time.perf_counter()
            self._session.run_with_iobinding(self._binding)  # Returns once the GPU is done.
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)


@dataclass(frozen=True)
class Contest:
    """Sessions that are warm and checked. Making them takes far longer than timing them."""

    stock: _DeviceRun
    stock_graphs: list[_DeviceRun]
    convpack: _DeviceRun
    convpack_graph: _DeviceRun | None
    exact: list[Array]
    shapes: dict[str, tuple[int, ...]]

    def time(self) -> Comparison:
        def timed(run: _DeviceRun) -> Timing:
            return Timing(run.median_milliseconds(), run.error(self.exact), run.settings)

        return Comparison(
            stock=timed(self.stock),
            stock_best=min(
                map(timed, self.stock_graphs), key=lambda t: t.milliseconds, default=None
            ),
            convpack=timed(self.convpack),
            convpack_graph=timed(self.convpack_graph) if self.convpack_graph else None,
            shapes=self.shapes,
        )


def prepare(original: ir.Model, options: Options, progress: Progress) -> Contest:
    if any(map(is_fused, original.graph.all_nodes())):
        raise ConvpackError("this model is rewritten already: give the original, to compare with")
    if gap := _runtime.gpu_gap():
        raise ConvpackError(f"timing needs the GPU, but {gap}")
    if unknown := open_inputs(original, options.input_shapes):
        raise ConvpackError(f"the model leaves sizes open: give --input-shape {unknown[0]}=...")
    _runtime.import_onnxruntime().set_default_logger_severity(_ERRORS_ONLY)
    rewritten, _ = rewrite_model(original, options, progress)
    feeds = random_feeds(original, options.input_shapes, open_size=0)

    progress("Checking results on the GPU")
    wide = widened(original)
    types = {value.name: value.dtype or ir.DataType.FLOAT for value in wide.graph.inputs}
    wide_feeds = {name: array.astype(types[name].numpy()) for name, array in feeds.items()}
    try:
        exact = _DeviceRun(wide, wide_feeds, {"use_tf32": "0"}).outputs()
        stock = _DeviceRun(original, feeds, {})
    except Exception as error:
        raise ConvpackError(f"the original does not run on the GPU: {first_line(error)}") from error

    def captured(model: ir.Model, settings: Mapping[str, str], library: bool) -> _DeviceRun | None:
        try:
            return _DeviceRun(model, feeds, settings, library)
        except Exception:  # The runtime has no common type for its refusals.
            return None

    # At a lower precision, the stock runtime's drift is that of the functions in the model.
    same_precision = stock if options.precision == "keep" else _DeviceRun(rewritten, feeds, {})
    tolerance = allowed_drift(same_precision.error(exact))
    ours, ours_graph = _DeviceRun(rewritten, feeds, {}, True), captured(rewritten, _GRAPH, True)
    for run in filter(None, (ours, ours_graph)):
        if not run.error(exact) <= tolerance:
            raise ConvpackError(
                f"the rewritten model is off by {run.error(exact):.1e} of the largest value, where "
                f"{tolerance:.1e} is allowed, so it was not timed"
            )

    progress("Preparing the original at ONNX Runtime's best settings")
    stock_graphs = [captured(original, settings, False) for settings in _STOCK_GRAPH_SETTINGS]
    shapes = {name: array.shape for name, array in feeds.items()}
    return Contest(stock, list(filter(None, stock_graphs)), ours, ours_graph, exact, shapes)
