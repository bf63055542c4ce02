"""Time the training kernels beside PyTorch's, in fp16 at batch 64.

python scripts/benchmark_training.py [gradients] [norm] [shift]
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convpack import ops
from convpack.torch import ShiftConv2d, TemporalShiftConv2d

BATCH, CALLS, ROUNDS = 64, 5, 7
Step = Callable[[], object]


def resnet50_layers() -> list[tuple[int, int, int, int, int]]:
    """The distinct ones: channels, input size, filters, window and stride."""
    layers, channels, size = [(3, 224, 64, 7, 2)], 64, 56
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        layers += [
            (channels, size, width, 1, 1),
            (width, size, width, 3, stride),
            (channels, size, 4 * width, 1, stride),
        ]
        channels, size = 4 * width, size // stride
        layers += [
            (width, size, channels, 1, 1),
            (channels, size, width, 1, 1),
            (width, size, width, 3, 1),
        ]
    return list(dict.fromkeys(layers))


def normal(*shape: int, channels_last: bool = True) -> Tensor:
    values = torch.randn(shape, dtype=torch.float16, device="cuda")
    return values.contiguous(memory_format=torch.channels_last) if channels_last else values


def eager_microseconds(step: Step, calls: int = 4 * CALLS) -> float:
    """By the wall clock, so with the host's share wherever the GPU must wait for it."""
    times = []
    for _ in range(1 + ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[1:])


def graph_microseconds(step: Step) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        graph.capture_begin()
        for _ in range(CALLS):
            step()
        graph.capture_end()
    return eager_microseconds(graph.replay, 4) / CALLS


def require_close(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    for got, want in zip(ours, theirs, strict=True):
        if not (got.float() - want.float()).norm() < 3e-3 * want.float().norm():
            sys.exit("the results differ, so their times mean nothing")


def report(label: str, rows: dict[str, list[float]]) -> None:
    """Each pair of columns is PyTorch's time and convpack's."""
    ratios = {
        name: [b / a for a, b in zip(row[::2], row[1::2], strict=True)]
        for name, row in rows.items()
    }
    for name, row in rows.items():
        print(
            f"| {name} |",
            *(
                f"{row[2 * i]:.0f} | {row[2 * i + 1]:.0f} | {ratio:.2f} |"
                for i, ratio in enumerate(ratios[name])
            ),
        )
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    print(f"| geometric mean, {label} |", *(f" | | {mean:.2f} |" for mean in means), flush=True)


def gradient_times(channels: int, size: int, filters: int, window: int, stride: int) -> list[float]:
    x, weights = normal(BATCH, channels, size, size), normal(filters, channels, window, window) / 16
    dy, options = (
        normal(BATCH, filters, size // stride, size // stride) / 16,
        {"stride": stride, "padding": window // 2},
    )
    cudnn = functools.partial(
        torch.ops.aten.convolution_backward,
        dy,
        x,
        weights,
        None,
        [stride] * 2,
        [window // 2] * 2,
        [1, 1],
        False,
        [0, 0],
        1,
    )
    settings: dict[str, Any] = options
    steps = [
        lambda: cudnn([True, False, False])[0],
        lambda: ops.conv_input_gradient(dy, weights, size, **settings),
        lambda: cudnn([False, True, False])[1],
        lambda: ops.conv_weight_gradient(x, dy, window, **settings),
    ]
    results = [step() for step in steps]
    require_close(results[1::2], results[::2])
    return list(map(graph_microseconds, steps))


def gradients() -> None:
    report(
        "dx and dw",
        {
            "{} at {}, to {}, {}/{}".format(*layer): gradient_times(*layer)
            for layer in resnet50_layers()
        },
    )


def with_backward(
    layer: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor, parameters: Sequence[Tensor]
) -> list[Tensor]:
    y = layer(x := x.detach().requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, (x, *parameters), dy)]


def norm_times(channels: int, size: int, channels_last: bool) -> list[float]:
    x, dy = (normal(BATCH, channels, size, size, channels_last=channels_last) for _ in range(2))
    affine = [torch.randn(channels, device="cuda", requires_grad=True) for _ in range(2)]

    def theirs() -> list[Tensor]:
        return with_backward(
            lambda x: functional.batch_norm(x, None, None, *affine, training=True), x, dy, affine
        )

    def ours() -> list[Tensor]:
        y, mean, variance = ops.batch_norm(x, affine[0], affine[1])
        return [y, *ops.batch_norm_gradient(x, dy, affine[0], affine[1], mean, variance)]

    require_close(ours(), theirs())
    return [
        timer(step) for timer in (graph_microseconds, eager_microseconds) for step in (theirs, ours)
    ]


def norm() -> None:
    shapes = dict.fromkeys(
        (filters, size // stride) for _, size, filters, _, stride in resnet50_layers()
    )
    for layout in ("NHWC", "NCHW"):
        report(
            f"{layout}, graph and eager",
            {f"{c} at {size}": norm_times(c, size, layout == "NHWC") for c, size in shapes},
        )


def sliced(x: Tensor, runs: Sequence[int], frames: int) -> Tensor:
    """As TSM's and ShiftNet's authors write it: slices assigned into zeros."""
    source = x.unflatten(0, (-1, frames))
    target, first = torch.zeros_like(source), 0
    for at in range(0, len(runs), 4):
        count, *steps = runs[at : at + 4]
        t, h, w = (
            (slice(max(-s, 0), -s if s > 0 else None), slice(max(s, 0), s if s < 0 else None))
            for s in steps
        )
        run = slice(first, first := first + count)
        target[:, t[0], run, h[0], w[0]] = source[:, t[1], run, h[1], w[1]]
    return target.flatten(0, 1)


def shift_times(layer: Any, channels: int, size: int, filters: int) -> list[float]:
    x, dy, weight = (
        normal(BATCH, channels, size, size),
        normal(BATCH, filters, size, size) / 16,
        layer.cuda().half().weight,
    )
    runs, _, _, frames = layer._shift

    def pytorch(x: Tensor, dy: Tensor) -> list[Tensor]:
        return with_backward(
            lambda x: functional.conv2d(sliced(x, runs, frames), weight), x, dy, [weight]
        )

    ours = functools.partial(with_backward, layer, x, dy, [weight])
    theirs = [
        functools.partial(pytorch, x, dy),
        functools.partial(pytorch, x.contiguous(), dy.contiguous()),
    ]
    require_close(ours(), theirs[0]())
    return [
        best
        for timer in (graph_microseconds, eager_microseconds)
        for best in (min(map(timer, theirs)), timer(ours))
    ]


def shift() -> None:
    rows = {}
    for channels, size, filters in [(256, 56, 64), (512, 28, 128), (1024, 14, 256), (2048, 7, 512)]:
        rows[f"TSM, {channels} at {size}"] = shift_times(
            TemporalShiftConv2d(channels, filters, 8, bias=False), channels, size, filters
        )
    for channels, size, filters in [(192, 56, 64), (384, 28, 128), (768, 14, 256), (1536, 7, 512)]:
        rows[f"3x3 grid, {channels} at {size}"] = shift_times(
            ShiftConv2d(channels, filters, bias=False), channels, size, filters
        )
    report("graph and eager", rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gradients, norm, shift)}
    if set(sys.argv[1:]) - parts.keys():
        sys.exit(__doc__)
    torch.backends.cudnn.benchmark = True
    for name in sys.argv[1:] or parts:
        parts[name]()
