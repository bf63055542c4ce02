"""Operands for convpack.ops, and the check of a result against PyTorch's autograd in fp64."""

import math

import torch
from torch.nn import functional

from convpack import ops
from support.cases import SUM_ERROR

# The type, the type whose values the operands take, and the rounding of a result.
TYPES = {
    "fp16": (torch.float16, torch.float16, 2.0**-11),
    "bf16": (torch.bfloat16, torch.bfloat16, 2.0**-8),
    "tf32": (torch.float32, torch.float16, 2.0**-24),
    "fp32": (torch.float32, torch.float32, 2.0**-24),
    "fp64": (torch.float64, torch.float64, 2.0**-53),
}
LAYOUTS = ("NCHW", "NHWC", "CHWN")


def order_of(layout, rank):
    spatial = list(range(2, rank))
    return {"NCHW": [0, 1, *spatial], "NHWC": [0, *spatial, 1], "CHWN": [1, *spatial, 0]}[layout]


class Bench:
    """Oracles are channels-first fp64 on the CPU. Operands are dense in `layout`."""

    def __init__(self, device, arithmetic, layout="NHWC"):
        self.device, self.arithmetic, self.layout = device, arithmetic, layout
        self.dtype, self._digits, self.rounding = TYPES[arithmetic]
        self.sum_error = 2.0**-48 if arithmetic == "fp64" else SUM_ERROR
        self.options = {"layout": layout, "tf32": arithmetic == "tf32"}
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, scale=1.0, mean=0.0):
        values = torch.randn(shape, generator=self._generator, dtype=torch.float64)
        return (values * scale + mean).to(self._digits).double()

    def plain(self, oracle):
        return oracle.detach().to(self.device, self.dtype, copy=True)

    def image(self, oracle):
        return self.plain(oracle).permute(order_of(self.layout, oracle.dim())).contiguous()

    def poisoned(self, *shape):
        return self.image(torch.full(shape, math.nan))

    def oracle(self, image):
        order = order_of(self.layout, image.dim())
        return image.permute([order.index(i) for i in range(image.dim())]).cpu().double()

    def expect(self, got, want, magnitude, what, rounding=None):
        """One rounding, and those of a sum whose terms have `magnitude` in all."""
        got, want = got.detach().cpu().double(), want.detach()
        assert got.shape == want.shape, what
        smallest = torch.finfo(self.dtype).tiny  # Below it, a rounding is no longer relative.
        allowed = (rounding or self.rounding) * (want.abs() + smallest) + self.sum_error * magnitude
        wrong = ~((got - want).abs() <= allowed)
        first = tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None
        assert first is None, (
            f"{what}: {wrong.sum()} wrong, first {first}: {got[first]} for {want[first]}"
        )


def per_axis(value, axes):
    return [value] * axes if isinstance(value, int) else list(value)


def reference_conv(x, weights, stride=1, padding=0, dilation=1, upsampling=1, groups=1):
    axes = x.dim() - 2
    spacing = per_axis(upsampling, axes)
    spaced = x.new_zeros(
        *x.shape[:2], *((n - 1) * u + 1 for n, u in zip(x.shape[2:], spacing, strict=True))
    )
    spaced[(..., *(slice(None, None, u) for u in spacing))] = x
    pads = [side for pair in reversed(per_axis(padding, axes)) for side in per_axis(pair, 2)]
    convolve = getattr(functional, f"conv{axes}d")
    return convolve(functional.pad(spaced, pads), weights, None, stride, 0, dilation, groups)


def with_gradients(function, x, weights, make_dy):
    """For a function that is linear in each: dy, then y, dx and dw, and then their magnitudes."""
    results, dy = [], None
    for change in (torch.clone, torch.abs):
        inputs = change(x).requires_grad_(), change(weights).requires_grad_()
        y = function(*inputs)
        dy = make_dy(*y.shape) if dy is None else dy
        results.append((y.detach(), *torch.autograd.grad(y, inputs, change(dy))))
    return dy, *results


def check_conv(bench, shape, filters, size, directions=("y", "dx", "dw"), **window):
    kernel = per_axis(size, len(shape) - 2)
    depth = shape[1] // window.get("groups", 1)
    x, weights = (
        bench.normal(*shape),
        bench.normal(filters, depth, *kernel, scale=(depth * math.prod(kernel)) ** -0.5),
    )
    dy, wanted, magnitudes = with_gradients(
        lambda x, w: reference_conv(x, w, **window), x, weights, bench.normal
    )
    # Weights follow the images: channels-last, or as PyTorch makes them.
    given = bench.plain(weights)
    given = given.movedim(1, -1).contiguous().movedim(-1, 1) if bench.layout == "NHWC" else given
    options, what = window | bench.options, f"{shape}, {filters}, {size}, {window}"
    if "y" in directions:
        y = ops.conv(bench.image(x), given, out=bench.poisoned(*dy.shape), **options)
        bench.expect(bench.oracle(y), wanted[0], magnitudes[0], f"y of {what}")
    if "dx" in directions:
        dx = ops.conv_input_gradient(
            bench.image(dy), given, shape[2:], out=bench.poisoned(*shape), **options
        )
        bench.expect(bench.oracle(dx), wanted[1], magnitudes[1], f"dx of {what}")
    if "dw" in directions:
        dw = ops.conv_weight_gradient(
            bench.image(x), bench.image(dy), kernel, out=torch.full_like(given, math.nan), **options
        )
        bench.expect(dw, wanted[2], magnitudes[2], f"dw of {what}")


def reference_shift(x, runs, stride=(1, 1), border="zero", frames=1):
    """By the definition in docs/operators.md, index by index."""
    images, channels, height, width = x.shape
    steps = torch.tensor([run[1:] for run in runs for _ in range(run[0])]).T[:, None, :, None, None]
    ends = [
        n // step * step if border == "ring" else n
        for n, step in zip((height, width), stride, strict=True)
    ]
    n, c, h, w = torch.meshgrid(
        torch.arange(images),
        torch.arange(channels),
        torch.arange(0, ends[0], stride[0]),
        torch.arange(0, ends[1], stride[1]),
        indexing="ij",
    )
    place, sizes = (
        torch.stack([n % frames, h, w]),
        torch.tensor([frames, height, width]).view(3, 1, 1, 1, 1),
    )
    source = place + steps
    if border == "ring":
        ring = steps.abs().amax((1, 2, 3, 4), keepdim=True)
        in_ring = ((place < ring) | (place >= sizes - ring))[1:].any(0)
        source[1:] = torch.where(in_ring, place[1:], source[1:])
    inside = ((source >= 0) & (source < sizes)).all(0)
    source = source % sizes if border == "wrap" else torch.where(inside, source, place)
    y = x[n - n % frames + source[0], c, source[1], source[2]]
    return y if border in ("wrap", "keep") else y * inside


def check_shift_conv(bench, shape, filters, runs, directions=("y", "dx", "dw"), **settings):
    x, weights, bias = (
        bench.normal(*shape),
        bench.normal(filters, shape[1], scale=shape[1] ** -0.5),
        bench.normal(filters),
    )
    dy, wanted, magnitudes = with_gradients(
        lambda x, w: functional.conv2d(reference_shift(x, runs, **settings), w[..., None, None]),
        x,
        weights,
        bench.normal,
    )
    shift, given, what = ops.Shift(runs, **settings), bench.plain(weights), f"{shape}, {settings}"
    if "y" in directions:
        y = ops.shift_conv(
            bench.image(x),
            given,
            shift,
            bench.plain(bias),
            out=bench.poisoned(*dy.shape),
            **bench.options,
        )
        bias = bias[:, None, None]
        bench.expect(bench.oracle(y), wanted[0] + bias, magnitudes[0] + bias.abs(), f"y of {what}")
    if "dx" in directions:
        dx = ops.shift_conv_input_gradient(
            bench.image(dy), given, shift, shape[2:], out=bench.poisoned(*shape), **bench.options
        )
        # At these borders an input has two readers, whose terms are each rounded before their sum.
        twice = settings.get("border") in ("keep", "ring")
        bench.expect(
            bench.oracle(dx),
            wanted[1],
            magnitudes[1] * (1 + twice * bench.rounding / bench.sum_error),
            f"dx of {what}",
        )
    if "dw" in directions:
        dw = ops.shift_conv_weight_gradient(
            bench.image(x),
            bench.image(dy),
            shift,
            out=torch.full_like(given, math.nan),
            **bench.options,
        )
        bench.expect(dw, wanted[2], magnitudes[2], f"dw of {what}")


def check_fixed_conv(
    device, shape, filters, size, fill=None, directions=("y", "dx", "dw"), **window
):
    """At a scale that saturates the largest results. Doubles hold all of these sums exactly."""
    generator, kernel = torch.Generator().manual_seed(0), per_axis(size, len(shape) - 2)

    def values(*shape):
        return (
            torch.randint(-32768, 32768, shape, generator=generator).double()
            if fill is None
            else torch.full(shape, float(fill)).double()
        )

    def fixed(array, scale):
        return ops.Fixed(array.to(device, torch.int16), scale)

    x, weights = values(*shape), values(filters, shape[1] // window.get("groups", 1), *kernel)
    dy, wanted, _ = with_gradients(lambda x, w: reference_conv(x, w, **window), x, weights, values)
    calls = {
        "y": (ops.conv, x, weights, ()),
        "dx": (ops.conv_input_gradient, dy, weights, [shape[2:]]),
        "dw": (ops.conv_weight_gradient, x, dy, [kernel]),
    }
    for (name, (function, first, second, rest)), sums in zip(calls.items(), wanted, strict=True):
        if name not in directions:
            continue
        addend, peak = values(*sums.shape), torch.full((1,), 1e30, device=device)
        exact = 0.75 * 2.0**-10 * 2.0**-12 * sums - 1.5 * 2.0**-7 * addend
        scale = exact.abs().max().item() / 40000
        out = ops.Fixed(torch.empty(sums.shape, dtype=torch.int16, device=device), scale, peak)
        function(
            fixed(first, 2.0**-10),
            fixed(second, 2.0**-12),
            *rest,
            alpha=0.75,
            beta=-1.5,
            addend=fixed(addend, 2.0**-7),
            out=out,
            **window,
        )
        steps = (out.values.cpu() - (exact / scale).clamp(-32768, 32767)).abs().max()
        assert steps < 0.52, f"{name} of {shape}, {window}"
        assert math.isclose(peak.item(), exact.abs().max().item(), rel_tol=2.0**-21)
