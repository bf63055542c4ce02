"""Times a model and its rewrite on the GPU, once their results are seen to agree."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import onnx_ir as ir

from convpack import _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._errors import ConvpackError, first_line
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


def compare(
    entry: Entry,
    progress: Progress,
    turn: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Comparison:
    """Each timing is made within a `turn`, and a session is closed once it has been timed."""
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

    # At a lower precision, the stock runtime's drift is that of the functions in the model.
    tolerance = allowed_drift(
        (stock if entry.keeps_precision else DeviceRun(rewritten, feeds, {})).error(exact)
    )

    def timed(run: DeviceRun, is_ours: bool) -> Timing:
        error = run.error(exact)
        if is_ours and not error <= tolerance:
            raise ConvpackError(
                f"the rewritten model is off by {error:.1e} of the largest value, where "
                f"{tolerance:.1e} is allowed, so it was not timed"
            )
        with turn():
            return Timing(run.median_milliseconds(), error, run.settings)

    def captured(settings: Mapping[str, str], is_ours: bool) -> Timing | None:
        try:
            run = DeviceRun(rewritten if is_ours else original, feeds, settings, library=is_ours)
        except Exception:  # The runtime has no common type for its refusals.
            return None
        return timed(run, is_ours)

    progress("Timing")
    ours = timed(DeviceRun(rewritten, feeds, {}, library=True), is_ours=True)
    ours_graph, plain = captured(GRAPH, is_ours=True), timed(stock, is_ours=False)
    del stock
    progress("Timing the original at ONNX Runtime's best settings")
    graphs = [captured(settings, is_ours=False) for settings in _STOCK_GRAPH_SETTINGS]
    best = min(filter(None, graphs), key=lambda timing: timing.milliseconds, default=None)
    shapes = {name: array.shape for name, array in feeds.items()}
    return Comparison(plain, best, ours, ours_graph, shapes)
