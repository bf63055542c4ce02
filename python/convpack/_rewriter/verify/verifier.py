"""The checks of one rewrite, in the order in which it needs them."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from convpack import _files, _graph, _runtime
from convpack._errors import ConvpackError
from convpack._report import Report
from convpack._rewriter.arithmetic import count_products
from convpack._rewriter.format.nodes import is_region, written
from convpack._rewriter.join import Region
from convpack._rewriter.precision.lower import Lowered
from convpack._rewriter.verify import drift, final
from convpack._rewriter.verify.compare import Agreement, allowed_drift
from convpack._rewriter.verify.evaluate import CannotRun, DoesNotEnd, Feeds, is_large
from convpack._rewriter.verify.feeds import Shapes, open_inputs
from convpack._rewriter.verify.layers import verify_layer
from convpack._rewriter.verify.samples import Dims
from convpack._rewriter.verify.whole import WholeModelCheck

# The library's CPU kernels are plain loops. In products and in bytes of weights.
_LARGEST_ON_CPU_KERNELS = 2**25


class Verifier:
    def __init__(self, report: Report, progress: Callable[[str], None]) -> None:
        self._report, self._progress = report, progress
        self._agreement = Agreement()
        self._whole: WholeModelCheck | None = None
        self._is_small = False

    def run_original(
        self,
        original: ir.Model,
        canonical: ir.Model,
        regions: Sequence[Region],
        shapes: Shapes,
        given: Sequence[Feeds],
    ) -> Shapes:
        """Gives the shapes of the inputs that it ran on."""
        self._progress("Running the original")
        try:
            self._whole = WholeModelCheck(original, canonical, regions, shapes, given)
        except CannotRun as error:
            if given and not isinstance(error, DoesNotEnd):
                raise ConvpackError(f"the original cannot be run on --inputs: {error}") from error
            unknown = open_inputs(original, shapes)
            advice = f"--input-shape for {', '.join(map(repr, unknown))}, or " if unknown else ""
            self._report.warnings.append(
                "each new step was verified, but not the whole model, because the original cannot "
                + (
                    f"be run: {error}"
                    if given
                    else f"be run on random input: {error}. Try {advice}--inputs"
                )
            )
            return shapes
        return {name: x.shape for name, x in self._whole.runs[0].items()}

    def check_layers(
        self, model: ir.Model, regions: Sequence[Region], shapes: Mapping[str, Dims]
    ) -> None:
        nodes = list(model.graph.all_nodes())
        work = max(count_products(nodes, shapes), _files.weight_bytes(model))
        self._is_small = work <= _LARGEST_ON_CPU_KERNELS and not any(map(is_region, nodes))
        layers, unverified = [layer for region in regions for layer in region.layers], []
        for number, layer in enumerate(layers, 1):
            self._progress(f"Verifying step {number} of {len(layers)}")
            if not verify_layer(layer, shapes, self._agreement):
                unverified.append(layer.name)
        if unverified:
            self._report.warnings.append(
                f"{len(unverified)} of the new steps, such as node {unverified[0]!r}, were not "
                "verified by themselves, because no input was found that they accept"
            )

    def check_model(self, model: ir.Model) -> None:
        self._progress("Verifying the whole model")
        if self._whole is not None:
            self._whole.verify(model, self._agreement)
        self._report.largest_error = self._agreement.largest
        if excused := self._agreement.excused:
            name = max(excused, key=excused.__getitem__)
            self._report.warnings.append(
                f"{name!r} is off by {excused[name]:.1e}, which is past the usual bound. It passes "
                "because the original moves as far when only its input's last bits change"
            )

    def ranges(self, model: ir.Model) -> Mapping[str, float]:
        self._progress("Finding the tensors' ranges")
        return {} if self._whole is None else drift.measure_ranges(model, self._whole.runs)

    def is_faithful(self, lowered: Lowered) -> bool:
        """Whether every output drifts no more than fp16 ordinarily makes it."""
        if self._whole is None or lowered.model is None:
            return True
        found, notes = drift.drift_at_outputs(lowered.model, self._whole)
        return not notes and (found or 0) <= allowed_drift(0)

    def measure_drift(
        self,
        exact: ir.Model,
        lowered: Lowered,
        dtype: ir.DataType,
        lower_keeping: Callable[..., Lowered],
    ) -> None:
        """Drift is the user's choice, so it is never an error."""
        self._progress("Measuring the drift")
        report, bound = self._report, drift.BOUNDS[dtype]
        if self._whole is None or lowered.model is None:
            report.warnings.append("the drift at this precision was not measured")
            return
        bound = max(bound, self._whole.tolerance)
        report.precision_drift, notes = drift.drift_at_outputs(lowered.model, self._whole)
        report.warnings += notes
        if (report.precision_drift or 0) > bound:
            advice = drift.advice_on_drift(exact, lowered, bound, self._whole, lower_keeping)
            report.warnings.append(
                f"the outputs drift by {report.precision_drift:.1e} at this precision, which is "
                f"past the bound of {bound:.0e}. {advice}"
            )

    def check_finished(self, model: ir.Model, given: ir.Model, with_library: bool) -> None:
        """`given` is the user's own model, with any operators of an earlier release."""
        self._progress("Running the result")
        if self._whole is None or is_large(written(model)):
            final.verify_loading(model, given)
        if self._whole is None:
            return
        values = _graph.values_of(self._whole.original.graph)
        is_half = any(x.dtype in _graph.HALF_TYPES for x in values)
        floor = drift.BOUNDS[ir.DataType.FLOAT16] if is_half else 0.0
        moved = max(self._report.precision_drift or 0, floor)
        if problem := final.verify_at_default_options(model, self._whole, moved):
            final.verify_loading(model, given)
            self._report.warnings.append(
                f"at ONNX Runtime's default options, without the library, {problem}. Nor can the "
                "original"
            )
        if not with_library or not _runtime.is_installed():
            return
        on_gpu = _runtime.gpu_gap() is None
        try:
            if on_gpu:
                self._report.kernel_error = final.verify_kernels(model, self._whole, on_gpu)
            elif self._is_small:
                final.verify_kernels(model, self._whole, on_gpu)
        except CannotRun as error:
            # A GPU may just be full, and a runtime's own fault is no reason to refuse.
            if not on_gpu and not problem:
                raise ConvpackError(f"verification failed with the library: {error}") from error
            where = "on the GPU" if on_gpu else "with the library"
            self._report.warnings.append(f"the result could not be run {where}: {error}")
