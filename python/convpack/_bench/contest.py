"""Times a model and its rewrite on the GPU, once their results are seen to agree."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._errors import ConvpackError, first_line
from convpack._graph import Array
from convpack._rewrite import Options, Progress, rewrite_model
from convpack._rewriter.format.nodes import regions
from convpack._rewriter.verify.compare import allowed_drift
from convpack._rewriter.verify.evaluate import Feeds
from convpack._rewriter.verify.feeds import open_inputs, random_feeds
from convpack._rewriter.verify.widen import widened

_STOCK_GRAPH_SETTINGS = (
    GRAPH,
    GRAPH | {"prefer_nhwc": "1"},
    GRAPH | {"prefer_nhwc": "1", "fuse_conv_bias": "1"},
)

_ERRORS_ONLY = 3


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


@dataclass(frozen=True)
class Contest:
    """Sessions that are warm and checked. Making them takes far longer than timing them."""

    stock: DeviceRun
    stock_graphs: list[DeviceRun]
    convpack: DeviceRun
    convpack_graph: DeviceRun | None
    exact: list[Array]
    shapes: dict[str, tuple[int, ...]]

    def time(self) -> Comparison:
        def timed(run: DeviceRun) -> Timing:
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


@dataclass(frozen=True)
class Entry:
    original: ir.Model
    rewritten: ir.Model
    feeds: Feeds
    keeps_precision: bool


def enter(original: ir.Model, options: Options, progress: Progress) -> Entry:
    if regions(original):
        raise ConvpackError("this model is rewritten already: give the original, to compare with")
    if gap := _runtime.gpu_gap():
        raise ConvpackError(f"timing needs the GPU, but {gap}")
    if unknown := open_inputs(original, options.input_shapes):
        raise ConvpackError(f"the model leaves sizes open: give --input-shape {unknown[0]}=...")
    _runtime.import_onnxruntime().set_default_logger_severity(_ERRORS_ONLY)
    rewritten, _ = rewrite_model(original, options, progress)
    feeds = random_feeds(original, options.input_shapes, open_sizes=[0])
    return Entry(original, rewritten, feeds, options.precision == "keep")


def prepare(entry: Entry, progress: Progress) -> Contest:
    original, rewritten, feeds = entry.original, entry.rewritten, entry.feeds
    progress("Checking results on the GPU")
    wide = widened(original)
    types = {value.name: value.dtype or ir.DataType.FLOAT for value in wide.graph.inputs}
    wide_feeds = {name: array.astype(types[name].numpy()) for name, array in feeds.items()}
    try:
        exact = DeviceRun(wide, wide_feeds, {"use_tf32": "0"}).outputs()
        stock = DeviceRun(original, feeds, {})
    except Exception as error:
        raise ConvpackError(f"the original does not run on the GPU: {first_line(error)}") from error

    def captured(model: ir.Model, settings: Mapping[str, str], library: bool) -> DeviceRun | None:
        try:
            return DeviceRun(model, feeds, settings, library)
        except Exception:  # The runtime has no common type for its refusals.
            return None

    # At a lower precision, the stock runtime's drift is that of the functions in the model.
    same_precision = stock if entry.keeps_precision else DeviceRun(rewritten, feeds, {})
    tolerance = allowed_drift(same_precision.error(exact))
    ours, ours_graph = DeviceRun(rewritten, feeds, {}, True), captured(rewritten, GRAPH, True)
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
