"""Time the training kernels beside PyTorch's, in fp16 at batch 64.

python scripts/benchmark_training.py [gradients] [norm] [shift]
"""

import copy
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

BATCH, LAYERS, CALLS, ROUNDS = 64, 4, 5, 5
Layer = tuple[Callable[..., Tensor], Sequence[Tensor]]
Step = Callable[[], Any]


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


def eager_microseconds(step: Step, calls: int) -> float:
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


def graph_microseconds(step: Step, calls: int = CALLS) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        graph.capture_begin()
        for _ in range(calls):
            step()
        graph.capture_end()
    return eager_microseconds(graph.replay, 4) / calls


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
    dy = normal(BATCH, filters, size // stride, size // stride) / 16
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
    settings: dict[str, Any] = {"stride": stride, "padding": window // 2}
    steps: list[Step] = [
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


def with_backward(layers: Sequence[Layer], x: Tensor, dy: Tensor) -> list[Tensor]:
    """One backward pass for all, as in a network. Gives the first layer's result and gradients."""
    inputs = [x.detach().requires_grad_() for _ in layers]
    outputs = [layer(x, *parameters) for x, (layer, parameters) in zip(inputs, layers, strict=True)]
    leaves = [
        leaf for x, (_, parameters) in zip(inputs, layers, strict=True) for leaf in (x, *parameters)
    ]
    gradients = torch.autograd.grad(outputs, leaves, [dy] * len(layers))
    return [outputs[0].detach(), *gradients[: len(leaves) // len(layers)]]


def layer_times(theirs: Sequence[Step], ours: Step) -> list[float]:
    """For each layer of a step, as a graph and eagerly. PyTorch gets the best of its variants."""
    timers = (
        functools.partial(graph_microseconds, calls=1),
        functools.partial(eager_microseconds, calls=CALLS),
    )
    return [best / LAYERS for timer in timers for best in (min(map(timer, theirs)), timer(ours))]


def norm_times(channels: int, size: int, channels_last: bool) -> list[float]:
    x, dy = (normal(BATCH, channels, size, size, channels_last=channels_last) for _ in range(2))

    def pytorch(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return functional.batch_norm(x, None, None, gamma, beta, training=True)

    layers = [
        (pytorch, [torch.randn(channels, device="cuda", requires_grad=True) for _ in range(2)])
        for _ in range(LAYERS)
    ]

    def ours() -> list[Tensor]:
        outputs = [(ops.batch_norm(x, gamma, beta), gamma, beta) for _, (gamma, beta) in layers]
        return [
            [y, *ops.batch_norm_gradient(x, dy, gamma, beta, mean, variance)]
            for (y, mean, variance), gamma, beta in outputs[::-1]
        ][-1]

    require_close(ours(), with_backward(layers, x, dy))
    return layer_times([functools.partial(with_backward, layers, x, dy)], ours)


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
    x, dy = normal(BATCH, channels, size, size), normal(BATCH, filters, size, size) / 16
    modules, (runs, _, _, frames) = (
        [copy.deepcopy(layer).cuda().half() for _ in range(LAYERS)],
        layer._shift,
    )

    def pytorch(x: Tensor, weight: Tensor) -> Tensor:
        return functional.conv2d(sliced(x, runs, frames), weight)

    def as_layer(module: Any) -> Layer:
        return lambda x, _: module(x), [module.weight]

    ours = functools.partial(with_backward, list(map(as_layer, modules)), x, dy)
    plain = [(pytorch, [module.weight]) for module in modules]
    theirs = [
        functools.partial(with_backward, plain, *images)
        for images in [(x, dy), (x.contiguous(), dy.contiguous())]
    ]
    require_close(ours(), theirs[0]())
    return layer_times(theirs, ours)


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
