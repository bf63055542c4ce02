"""Build TensorRT engines of a model with and without convpack, check one against the other, and
time both.

    python examples/run_engine.py MODEL [NAME:1x3x224x224 ...] [--all]

Needs a GPU, PyCUDA, and TensorRT or TensorRT-RTX. Give a shape for each input with open sizes.
"""

import importlib
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pycuda.autoprimaryctx  # noqa: F401  The plugins and TensorRT share the primary context.
import pycuda.driver as cuda

import convpack

trt = importlib.import_module(
    "tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx"
)
LOGGER = trt.Logger(trt.Logger.WARNING)
TOLERANCE = 5e-2  # Of the largest value: a deep network drifts by a few percent in fp16.


def run(path: Path, shapes: dict[str, list[int]]) -> tuple[dict[str, npt.NDArray[Any]], float]:
    """The outputs for seeded random input, and the median milliseconds of a run."""
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    context, stream = engine.create_execution_context(), cuda.Stream()
    for name, shape in shapes.items():
        context.set_input_shape(name, shape)

    arrays, buffers, outputs = {}, {}, []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        values = np.random.default_rng(0).standard_normal(tuple(context.get_tensor_shape(name)))
        arrays[name] = values.astype(trt.nptype(engine.get_tensor_dtype(name)))
        buffers[name] = cuda.to_device(arrays[name])
        context.set_tensor_address(name, int(buffers[name]))
        if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
            outputs.append(name)

    times = []
    for _ in range(100):
        start, stop = cuda.Event(), cuda.Event()
        start.record(stream)
        if not context.execute_async_v3(stream.handle):
            sys.exit(f"{path.name} failed to run")
        stop.record(stream)
        stop.synchronize()
        times.append(stop.time_since(start))
    for name in outputs:
        cuda.memcpy_dtoh(arrays[name], buffers[name])
    return {name: arrays[name].astype(float) for name in outputs}, statistics.median(times)


def main(model: str, *arguments: str) -> None:
    pairs = (text.rsplit(":", 1) for text in arguments if text != "--all")
    shapes = {name: [int(size) for size in sizes.split("x")] for name, sizes in pairs}
    # An engine names its plugins, so the library must be loaded before the engine is.
    trt.get_plugin_registry().load_library(convpack.library_path())
    with tempfile.TemporaryDirectory() as folder:
        stock, ours = Path(folder, "original.engine"), Path(folder, "convpack.engine")
        convpack.build_engine(model, stock, opt_shapes=shapes, skip=["*"])
        convpack.build_engine(model, ours, opt_shapes=shapes, rewrite_all="--all" in arguments)
        (expected, stock_time), (actual, our_time) = run(stock, shapes), run(ours, shapes)

    for name, want in expected.items():
        error = np.abs(actual[name] - want).max() / np.abs(want).max()
        print(f"{name}: differs by {error:.1e} of its largest value")
        if not error <= TOLERANCE:
            sys.exit("The engines disagree.")
    print(f"original {stock_time:.3f} ms, convpack {our_time:.3f} ms")


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    main(*sys.argv[1:])
