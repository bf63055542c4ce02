"""Time rewrite-onnx, with its peak memory: on a model, and on chains of two lengths.

python scripts/benchmark_rewriter.py [MODEL...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHAIN_BLOCKS = (100, 1000)


def residual_chain(blocks: int) -> onnx.ModelProto:
    """Blocks of Conv, Relu, Conv, Add and Relu, small enough that only their number counts."""
    generator = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"
    for block in range(blocks):
        a, b, c, d, y = (f"{block}.{step}" for step in range(5))
        for name in (a, c):
            array = 0.02 * generator.standard_normal((16, 16, 3, 3), np.float32)
            weights.append(numpy_helper.from_array(array, f"{name}.w"))
        nodes += [
            helper.make_node("Conv", [x, f"{a}.w"], [a], pads=[1] * 4),
            helper.make_node("Relu", [a], [b]),
            helper.make_node("Conv", [b, f"{c}.w"], [c], pads=[1] * 4),
            helper.make_node("Add", [c, x], [d]),
            helper.make_node("Relu", [d], [y]),
        ]
        x = y
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 16, 8, 8])]
        for name in ("x", x)
    ]
    graph = helper.make_graph(nodes, "chain", ends[0], ends[1], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def measure(model: Path, output: Path) -> None:
    start = time.perf_counter()
    child = subprocess.Popen(["rewrite-onnx", model, "-o", output], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"rewrite-onnx failed on {model}")
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * 1024
    print(
        f"| {model.name} | {model.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f} |",
        flush=True,
    )


def main(models: list[Path]) -> None:
    print("| model | file, MB | seconds | peak memory, MB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for blocks in CHAIN_BLOCKS:
            models.append(Path(scratch, f"chain of {5 * blocks} nodes"))
            onnx.save(residual_chain(blocks), models[-1])
        for model in models:
            measure(model, Path(scratch, "out.onnx"))


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
