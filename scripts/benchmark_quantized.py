"""Time quantized networks in convpack, beside its own fp16, and in ONNX Runtime.

Needs what benchmark.py needs. The folder keeps the exports.
"""

import logging
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from onnxruntime import quantization

from benchmark_pool import GpuPool, alone
from benchmark_sets import setting_of
from convpack import _files, _runtime
from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._graph import Array
from convpack._quantize import quantize
from convpack._rewrite import Options, rewrite_model

BATCH, CALIBRATION_BATCH = 64, 2
# ONNX Runtime's quantizer as others call it: the format, the activations' type and the weights'.
OTHER_FORMS = {
    "QDQ, int8": ("QDQ", "QInt8", "QInt8"),
    "QOperator, uint8": ("QOperator", "QUInt8", "QInt8"),
    "QDQ, int8 by int4": ("QDQ", "QInt8", "QInt4"),
    "QDQ, int16": ("QDQ", "QInt16", "QInt16"),
}
FORMS = ["fp16", "`convpack quantize`", *OTHER_FORMS]


def images(name: str, count: int) -> Array:
    return np.random.default_rng(0).standard_normal((count, *setting_of(name).shape), np.float32)


class Calibration:
    def __init__(self, x: Array) -> None:
        self._feeds = iter([{"x": x}])

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def write_original(name: str, form: str, path: Path) -> None:
    import benchmark_models

    x, precision = images(name, CALIBRATION_BATCH), "fp16" if form == "fp16" else "fp32"
    benchmark_models.export(name, len(x), x.shape[1:], precision, path, opens_batch=True)
    logging.disable(logging.WARNING)
    if form in OTHER_FORMS:
        layout, activations, weights = OTHER_FORMS[form]
        quantization.quantize_static(
            path,
            path,
            Calibration(x),
            quantization.QuantFormat[layout],
            per_channel=True,
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType[weights],
        )
    elif form != "fp16":
        np.save(sample := path.with_suffix(".npy"), x)
        _files.write(quantize(_files.load(path), [sample], (), lambda step: None).model, path)


def milliseconds(path: Path, feeds: dict[str, Array], library: bool) -> float:
    """An original with nodes on the CPU cannot be a CUDA graph. A rewrite must be one."""
    try:
        run = DeviceRun(_files.load(path), feeds, GRAPH, library, warm_up_runs=3)
    except Exception:
        if library:
            raise
        run = DeviceRun(_files.load(path), feeds, {}, library, warm_up_runs=1)
    with alone():
        return run.median_milliseconds(least_runs=3)


def measure(name: str, form: str, folder: Path, with_stock: bool) -> str:
    path = folder / f"{name}.{FORMS.index(form)}.onnx"
    write_original(name, form, path)
    rewritten = path.with_suffix(".convpack.onnx")
    _files.write(rewrite_model(_files.load(path), Options(verify=False))[0], rewritten)
    _runtime.preload_cuda_libraries()
    _runtime.import_onnxruntime().set_default_logger_severity(4)
    feeds = {"x": images(name, BATCH).astype(np.float16 if form == "fp16" else np.float32)}
    ours = milliseconds(rewritten, feeds, library=True)
    stock = f"{milliseconds(path, feeds, library=False):.2f}" if with_stock else ""
    return f"| {setting_of(name).title} | {form} | {stock} | {ours:.3f} |"


def main(
    folder: Path,
    models: Annotated[list[str] | None, typer.Argument(help="As for benchmark.py.")] = None,
    with_stock: Annotated[
        bool, typer.Option("--stock/--no-stock", help="ONNX Runtime, which takes minutes.")
    ] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that prepare side by side.")] = 1,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with GpuPool(jobs) as pool:
        rows = {
            (name, form): pool.start(measure, name, form, folder, with_stock)
            for name in models or ["resnet50", "mobilenet_v2", "yolov8s"]
            for form in FORMS
        }
        for (name, form), row in rows.items():
            error = row.exception()
            print(f"{name} as {form} failed: {error!r}" if error else row.result(), flush=True)


if __name__ == "__main__":
    typer.run(main)
