"""Start-up time, GPU memory and planning time of each model that benchmark.py has rewritten.

python scripts/startup_costs.py build/benchmark

Each runs in a new process with default options, while nothing else uses the GPU.
"""

import ctypes
import multiprocessing
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

import convpack
from convpack import _files, _runtime
from convpack._bench.plans import plans
from convpack._rewriter.format.nodes import regions, steps_of
from convpack._rewriter.verify.feeds import random_feeds


def used_bytes(driver: ctypes.CDLL) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def first_run(path: Path, driver: ctypes.CDLL, context: ctypes.c_void_p) -> tuple[float, float]:
    """Seconds, and peak megabytes. cuDNN frees the memory of its search, so a thread watches."""
    before, samples, done = used_bytes(driver), [], threading.Event()

    def watch() -> None:
        driver.cuCtxSetCurrent(context)
        while not done.wait(0.005):
            samples.append(used_bytes(driver))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        runtime, start = _runtime.import_onnxruntime(), time.perf_counter()
        make = convpack.session if ".convpack" in path.suffixes else runtime.InferenceSession
        session = make(path, providers=[_runtime.CUDA, _runtime.CPU])
        x = session.get_inputs()[0]
        session.run(None, {x.name: np.ones(x.shape, np.float16 if "16" in x.type else np.float32)})
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return seconds, (max([*samples, used_bytes(driver)]) - before) / 1e6


def measure(
    path: Path, all_ready: threading.Barrier, turn: AbstractContextManager[object]
) -> tuple[float, float]:
    try:
        _runtime.import_onnxruntime().set_default_logger_severity(3)
        _runtime.preload_cuda_libraries()
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxSetCurrent(context)
    finally:
        all_ready.wait()
    try:
        with turn:
            return first_run(path, driver, context)
    finally:
        all_ready.wait()


def planning_milliseconds(path: Path) -> float:
    """For a new shape, once the weights are packed."""
    model = _files.load(path)
    (region,) = regions(model)
    shapes = [array.shape for array in random_feeds(model, {}, open_sizes=[0]).values()]
    _, *later = plans(steps_of(region), *[shapes] * 6)
    return float(statistics.median(plan["microseconds"] for plan in later)) / 1000


def main(folder: Path) -> None:
    rewritten = sorted(folder.glob("*.convpack.onnx"))
    paths = [
        each for path in rewritten for each in (path.with_suffix("").with_suffix(".onnx"), path)
    ]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(paths), context) as pool:
        shared = manager.Barrier(len(paths)), manager.Lock()
        costs = [job.result() for job in [pool.submit(measure, path, *shared) for path in paths]]
    for path, stock, ours in zip(rewritten, costs[::2], costs[1::2], strict=True):
        seconds, megabytes = f"{stock[0]:.2f} | {ours[0]:.2f}", f"{stock[1]:.0f} | {ours[1]:.0f}"
        print(f"| {path.stem} | {seconds} | {megabytes} | {planning_milliseconds(path):.2f} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
