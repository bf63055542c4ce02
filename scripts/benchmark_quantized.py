"""Time quantized networks in ONNX Runtime and in convpack, beside convpack's own fp16.

python scripts/benchmark_quantized.py FOLDER [MODEL...]

Needs PyTorch and torchvision, besides convpack[gpu]. The folder keeps the exports.
"""

import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from convpack import _files, _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._graph import Array
from convpack._rewrite import Options, rewrite_model
from convpack._rewriter.verify.compare import relative_error

BATCH, SHAPE = 64, (3, 224, 224)
# The format, the activations' type and the weights'.
FORMS = {
    "fp16": None,
    "QDQ, int8": ("QDQ", "QInt8", "QInt8"),
    "QOperator, uint8": ("QOperator", "QUInt8", "QInt8"),
    "QDQ, int8 by int4": ("QDQ", "QInt8", "QInt4"),
    "QDQ, int16": ("QDQ", "QInt16", "QInt16"),
}


def images(count: int) -> Array:
    return np.random.default_rng(0).standard_normal((count, *SHAPE), np.float32)


class Calibration:
    def __init__(self) -> None:
        self._feeds = iter([{"x": images(4)}])

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def prepare(name: str, form: str, folder: Path) -> Path:
    import benchmark_models

    path, settings = folder / f"{name}.{list(FORMS).index(form)}.onnx", FORMS[form]
    benchmark_models.export(name, 4 if settings else BATCH, SHAPE, settings is None, path)
    if settings:
        logging.disable(logging.WARNING)
        activations, weights = (quantization.QuantType[kind] for kind in settings[1:])
        quantization.quantize_static(
            path,
            path,
            Calibration(),
            quantization.QuantFormat[settings[0]],
            per_channel=True,
            activation_type=activations,
            weight_type=weights,
        )
        model = onnx.load(path)
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = BATCH
        onnx.save(model, path)
    _files.write(
        rewrite_model(_files.load(path), Options(verify=False))[0], path.with_suffix(".new")
    )
    return path


def best_run(path: Path, feeds: dict[str, Array], library: bool) -> tuple[float, Array]:
    """An original with nodes on the CPU cannot be a CUDA graph. A rewrite must be one."""
    try:
        run = DeviceRun(_files.load(path), feeds, GRAPH, library, warm_up_runs=3)
    except Exception:
        if library:
            raise
        run = DeviceRun(_files.load(path), feeds, {}, library, warm_up_runs=1)
    return run.median_milliseconds(least_runs=5), run.outputs()[0]


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (name, form): pool.submit(prepare, name, form, folder)
            for name in names
            for form in FORMS
        }
    _runtime.preload_cuda_libraries()
    _runtime.import_onnxruntime().set_default_logger_severity(4)
    for (name, form), job in jobs.items():
        feeds = {"x": images(BATCH).astype(np.float32 if FORMS[form] else np.float16)}
        ours, result = best_run(job.result().with_suffix(".new"), feeds, library=True)
        stock, expected = best_run(job.result(), feeds, library=False)
        error = relative_error(expected, result)
        print(f"| {name} | {form} | {stock:.2f} | {ours:.3f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or ["resnet50", "mobilenet_v2"])
