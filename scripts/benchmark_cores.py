"""Time norms, products and attention in fp16, each beside PyTorch's fastest, in microseconds.

python scripts/benchmark_cores.py

Both sides replay a CUDA graph of eight calls. Needs PyTorch, besides convpack[gpu].
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from convpack import _runtime
from convpack._bench.survey import survey
from convpack._rewriter.format.nodes import model_of_steps

CALLS = 8
NORM = "measure=deviation epsilon=1e-05 | affine %0 t1 t2"
H100_BYTES_PER_MICROSECOND = 3.0e6
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    title: str
    inputs: list[Shape]
    steps: list[str]
    """They follow the inputs' and the constants', and the last is the result."""
    peer: Callable[..., torch.Tensor]
    """It takes the inputs, and then the constants."""
    constants: list[tuple[str, Shape]] = field(default_factory=list)


def listed(shape: Shape) -> str:
    return ",".join(map(str, shape))


def attention(batch: int, heads: int, queries: int, keys: int, depth: int) -> Case:
    return Case(
        f"Attention, {batch} x {heads} heads of {depth}, {queries} on {keys}",
        [(batch, heads, length, depth) for length in (queries, keys, keys)],
        [f"attention f16 x=t0 k=t1 v=t2 scale={depth**-0.5}"],
        functional.scaled_dot_product_attention,
    )


def biased_attention(batch: int, heads: int, length: int, depth: int) -> Case:
    return Case(
        f"Attention with a bias, {batch} x {heads} heads of {depth}, {length} on {length}",
        [(batch, heads, length, depth)] * 3,
        [f"attention f16 x=t0 k=t1 v=t2 bias=t3 scale={depth**-0.5}"],
        functional.scaled_dot_product_attention,
        [("f16", (1, heads, length, length))],
    )


def linear(rows: int, channels: int, filters: int) -> Case:
    return Case(
        f"Linear layer, {rows} x {channels} to {filters}",
        [(rows, channels)],
        ["matmul f16 x=t0 w=t1 bias=t2 transposed=1"],
        functional.linear,
        [("f16", (filters, channels)), ("f32", (filters,))],
    )


def product(count: int, rows: int, depth: int, columns: int) -> Case:
    return Case(
        f"Product, {count} of {rows} x {depth} x {columns}",
        [(count, rows, depth), (count, columns, depth)],
        ["transpose x=t1 perm=0,2,1", "product f16 x=t0 y=t2"],
        lambda x, y: x @ y.mT,
    )


def layer_norm(rows: int, channels: int) -> Case:
    return Case(
        f"Layer norm, {rows} x {channels}",
        [(rows, channels)],
        [f"norm f16 x=t0 axes=1 {NORM}"],
        lambda x, scale, bias: functional.layer_norm(x, [channels], scale, bias),
        [("f32", (channels,))] * 2,
    )


def group_norm(batch: int, side: int, channels: int, groups: int) -> Case:
    """Each side has its own layout: channels-last for convpack, and planes for PyTorch."""
    return Case(
        f"Group norm, {batch} x {side}² x {channels} in {groups}",
        [(batch, side, side, channels)],
        [
            "transpose x=t0 perm=0,3,1,2",
            f"norm f16 x=t3 axes=2,3 groups={groups} {NORM}",
            "transpose x=t4 perm=0,2,3,1",
        ],
        lambda x, scale, bias: functional.group_norm(
            x.view(batch, channels, side, side), groups, scale.view(-1), bias.view(-1)
        ),
        [("f32", (channels, 1, 1))] * 2,
    )


def cases() -> Iterator[Case]:
    for sizes in (
        *((64, 12, 197, 197, 64), (16, 16, 1024, 1024, 64), (2, 8, 4096, 4096, 40)),
        *((4, 16, 2048, 2048, 128), (16, 1, 16384, 256, 32), (1, 1, 4096, 4096, 512)),
    ):
        yield attention(*sizes)
    yield biased_attention(4096, 3, 49, 32)
    yield from (linear(12608, 768, 2304), linear(12608, 3072, 768), linear(200704, 96, 288))
    yield from (linear(197, 768, 3072), product(768, 256, 64, 256), product(8, 2048, 512, 2048))
    yield from (layer_norm(12608, 768), layer_norm(200704, 96))
    yield from (
        group_norm(1, 512, 128, 32),
        group_norm(16, 64, 256, 256),
        group_norm(2, 64, 320, 32),
    )


def own_microseconds(case: Case) -> float:
    random = np.random.default_rng(0)
    lines = [f"input f16 rank={len(shape)}" for shape in case.inputs]
    lines += [f"constant {dtype} shape={listed(shape)}" for dtype, shape in case.constants]
    lines += case.steps
    lines.append(f"output x=t{len(lines) - 1}")
    text = "".join(f"t{number} {line}\n" for number, line in enumerate(lines))
    model = ir.from_proto(
        model_of_steps(text, [random.standard_normal(shape) for _, shape in case.constants])
    )
    feeds = {f"x{i}": noise(shape).cpu().numpy() for i, shape in enumerate(case.inputs)}
    return sum(layer.microseconds for layer in survey(model, feeds).layers)


def noise(shape: Shape) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def replayed_microseconds(call: Callable[[], object]) -> float:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            call()
    times = []
    for _ in range(2):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay(), start.record()
        for _ in range(3):
            graph.replay()
        stop.record(), stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / (3 * CALLS))
    return float(min(times))


def peer_microseconds(case: Case) -> float:
    operands = [noise(shape) for shape in (*case.inputs, *(shape for _, shape in case.constants))]
    times = []
    for backend in (
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    ):
        # Each back end refuses some shapes.
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
            times.append(replayed_microseconds(lambda: case.peer(*operands)))
    return min(times)


if __name__ == "__main__":
    _runtime.preload_cuda_libraries()
    for case in cases():
        ours, peer = own_microseconds(case), peer_microseconds(case)
        floor = f"{4 * math.prod(case.inputs[0]) / H100_BYTES_PER_MICROSECOND:.1f}" * (
            "norm" in case.title
        )
        print(
            f"| {case.title} | {peer:.1f} | {ours:.1f} | {peer / ours:.2f} | {floor} |", flush=True
        )
