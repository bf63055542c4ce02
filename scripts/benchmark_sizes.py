"""Time a model with an open height and width on pictures of many sizes, as a service meets them.

python scripts/benchmark_sizes.py build/test-models/ocr_detector.onnx

Each session takes and gives arrays on the host, and sees every size twice.
"""

import ctypes
import itertools
import random
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import convpack
from convpack import _runtime
from startup_costs import used_bytes

SIDES = range(320, 1281, 32)


def two_passes(session: Any, sizes: list[tuple[int, int]], limit: float) -> str:
    """The seconds of each, and the megabytes of GPU memory that the runs have added after each."""
    driver = ctypes.CDLL("libcuda.so.1")
    noise = np.random.default_rng(0).standard_normal(3 * max(SIDES) ** 2, np.float32)
    name, before = session.get_inputs()[0].name, used_bytes(driver)

    def added() -> str:
        return str((used_bytes(driver) - before) // 10**6)

    cells: list[str] = []
    for _ in range(2):
        start = time.perf_counter()
        for done, (height, width) in enumerate(sizes):
            if time.perf_counter() - start > limit:
                return " | ".join([*cells, f"over {limit:g}, after {done} sizes", added()])
            session.run(None, {name: noise[: 3 * height * width].reshape(1, 3, height, width)})
        cells += [f"{time.perf_counter() - start:.2f}", added()]
    return " | ".join(cells)


def main(
    model: Path,
    count: int = 200,
    limit: Annotated[float, typer.Option(help="Seconds, after which a pass is given up.")] = 300,
) -> None:
    sizes = random.Random(0).sample(list(itertools.product(SIDES, SIDES)), count)
    _runtime.preload_cuda_libraries()
    # A closed session's memory could be freed during another's turn, so all stay open.
    sessions = {}
    for precision in ("keep", "fp16"):
        rewritten, _ = convpack.rewrite(model, precision=precision, verify=False)
        sessions[f"convpack, {precision}"] = convpack.session(rewritten)
    runtime = _runtime.import_onnxruntime()
    sessions["ONNX Runtime"] = runtime.InferenceSession(model, providers=[_runtime.CUDA])
    sessions["ONNX Runtime, heuristic"] = runtime.InferenceSession(
        model, providers=[(_runtime.CUDA, {"cudnn_conv_algo_search": "HEURISTIC"})]
    )
    for title, session in sessions.items():
        print(f"| {title} | {two_passes(session, sizes, limit)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
