"""Regions written step by step. The node's function is the oracle for the library's kernels."""

import dataclasses
import math

import numpy as np

from convpack._bench.plans import plans
from convpack._rewriter.format.nodes import model_of_steps
from convpack._rewriter.format.steps import TYPES
from convpack._rewriter.format.text import read_steps
from support.sessions import exposed_session, stock_session

TOLERANCES = {"f32": 2e-5, "f16": 4e-3, "bf16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple

    def __str__(self):
        return self.name


def listed(setting):
    return (
        ",".join(map(str, setting)) if isinstance(setting, list | tuple | range) else str(setting)
    )


class Region:
    """Inputs and outputs are fp32 unless a test says otherwise, since NumPy has no bf16."""

    def __init__(self, dtype="f16", seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.lines, self.constants, self.feeds = [], [], {}

    def step(self, head, result_shape, program="", /, **settings):
        name = f"{'s' if head in ('dim', 'size', 'scaled') else 't'}{len(self.lines)}"
        words = [name, head, *(f"{key}={listed(value)}" for key, value in settings.items())]
        self.lines.append(" ".join(words) + (f" | {program}" if program else "") + "\n")
        return Tensor(name, tuple(result_shape))

    def core(self, kind, shape, program="", to=None, **settings):
        return self.step(f"{kind} {to or self.dtype}", shape, program, **settings)

    def input(self, *shape, dtype=None, values=None):
        dtype = dtype or self.dtype
        stored = "f32" if dtype == "bf16" else dtype
        numpy = TYPES[stored.split(":")[0]].numpy()
        if values is None and numpy.kind in "iu":
            values = self.random.integers(np.iinfo(numpy).min, np.iinfo(numpy).max, shape)
        elif values is None:
            values = self.random.standard_normal(shape)
        self.feeds[f"x{len(self.feeds)}"] = np.array(values, numpy).reshape(shape)
        x = self.step(f"input {stored}", shape, rank=len(shape))
        return x if stored == dtype else self.map(f"copy {x}", shape, dtype)

    def known(self, *shape, scale=1.0, mean=0.0, dtype=None):
        """An input, and its values in fp64 as its type holds them."""
        numpy = TYPES[dtype or self.dtype].numpy()
        values = (mean + scale * self.random.standard_normal(shape)).astype(numpy).astype("f8")
        return self.input(*shape, dtype=dtype, values=values), values

    def constant(self, *shape, scale=1.0, dtype="f32"):
        self.constants.append(scale * self.random.standard_normal(shape))
        return self.step(f"constant {dtype}", shape, shape=shape)

    def output(self, *tensors):
        for x in tensors:
            x = self.map(f"copy {x}", x.shape, "f32") if self.dtype == "bf16" else x
            self.step("output", x.shape, x=x)
        return self

    def map(self, program, shape, to=None):
        return self.core("map", shape, program, to)

    def _weights(self, shape, filters):
        scale = math.sqrt(filters / math.prod(shape))
        w = self.constant(*shape, scale=scale, dtype=self.dtype)
        return {"w": w, "bias": self.constant(filters, scale=0.3)}

    def conv(self, x, filters, kernel=1, program="", stride=1, group=1, dilation=1, to=None):
        axes, pad = len(x.shape) - 2, kernel // 2 * dilation
        span = (kernel - 1) * dilation + 1
        sizes = [(size + 2 * pad - span) // stride + 1 for size in x.shape[2:]]
        return self.core(
            "conv",
            (x.shape[0], filters, *sizes),
            program,
            to,
            x=x,
            **self._weights((filters, x.shape[1] // group, *[kernel] * axes), filters),
            group=group,
            strides=[stride] * axes,
            dilations=[dilation] * axes,
            pads=[pad] * 2 * axes,
        )

    def integer_conv(self, x, filters, to, program="", size=(1, 1), group=1, bits=8, **window):
        """Its weights' scales are powers of two. Weights of 16 bits fill their range."""
        window = {"strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4} | window
        padded = np.add(x.shape[2:], np.reshape(window["pads"], (2, 2)).sum(0))
        spans = np.subtract(size, 1) * window["dilations"] + 1
        shape = (x.shape[0], filters, *((padded - spans) // window["strides"] + 1).tolist())
        w = self.constant(filters, x.shape[1] // group, *size, scale=20, dtype=f"i{bits}")
        if bits == 16:
            self.constants[-1] = np.clip(self.constants[-1] * 900, -32768, 32767)
        scale = self.constant(filters)
        self.constants[-1] = 2.0 ** (self.random.integers(-8, -5, filters) - 10 * (bits == 16))
        return self.core("conv", shape, program, to, x=x, w=w, scale=scale, group=group, **window)

    def depthwise(self, x, kernel=3, program="", stride=1):
        return self.conv(x, x.shape[1], kernel, program, stride, group=x.shape[1])

    def conv_transpose(self, x, filters, kernel, stride, program="", group=1):
        axes = len(x.shape) - 2
        return self.core(
            "conv_transpose",
            (x.shape[0], filters, *((size - 1) * stride + kernel for size in x.shape[2:])),
            program,
            x=x,
            **self._weights((x.shape[1], filters // group, *[kernel] * axes), filters),
            group=group,
            strides=[stride] * axes,
            dilations=[1] * axes,
            pads=[0] * 2 * axes,
            output_padding=[0] * axes,
        )

    def matmul(self, x, filters, program=""):
        weights = self._weights((x.shape[-1], filters), filters)
        return self.core("matmul", (*x.shape[:-1], filters), program, x=x, **weights)

    def pool(self, x, reduction="max", kernel=3, stride=1, program="", to=None):
        axes, pad = len(x.shape) - 2, (kernel - 1) // 2
        sizes = [(size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]]
        return self.core(
            "pool",
            (*x.shape[:2], *sizes),
            program,
            to,
            x=x,
            reduction=reduction,
            kernel=[kernel] * axes,
            strides=[stride] * axes,
            dilations=[1] * axes,
            pads=[pad] * 2 * axes,
            ceil_mode=0,
            count_padding=0,
        )

    def reduce(self, x, reduction, axes, program=""):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.core("reduce", shape, program, x=x, reduction=reduction, axes=axes)

    def norm(self, x, axes, program="", measure="deviation", to=None, **settings):
        settings = {"axes": axes, "measure": measure, "epsilon": 1e-5} | settings
        return self.core("norm", x.shape, program, to, x=x, **settings)

    def attention(self, q, k, v, program="", **settings):
        stack = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        settings.setdefault("scale", max(q.shape[-1], 1) ** -0.5)
        shape = (*stack, q.shape[-2], v.shape[-1])
        return self.core("attention", shape, program, x=q, k=k, v=v, **settings)

    def product(self, x, y, program="", to=None):
        shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        return self.core("product", shape, program, to, x=x, y=y)

    def resize(
        self, x, sizes, mode="nearest", coordinates="asymmetric", program="", to=None, **settings
    ):
        shape = (*x.shape[:2], *sizes)
        settings |= {"mode": mode, "coordinates": coordinates, "sizes": shape}
        if mode == "nearest":
            settings.setdefault("nearest", "floor")
        return self.core("resize", shape, program, to, x=x, **settings)

    def pad(self, x, pads, mode="constant", **settings):
        shape = np.add(x.shape, np.reshape(pads, (2, -1)).sum(0)).tolist()
        return self.core("pad", shape, x=x, mode=mode, pads=pads, **settings)

    def shift(self, x, directions, border="zero"):
        """Each direction is (dy, dx), for one channel."""
        shifts = [number for direction in directions for number in (1, 0, *direction)]
        settings = {"frames": 1, "border": border, "ring": (0, 0), "strides": (1, 1)}
        return self.core("shift", x.shape, x=x, shifts=shifts, **settings, ceil_mode=0)

    def reshape(self, x, *shape):
        return self.step("reshape", np.empty(x.shape, "u1").reshape(shape).shape, x=x, shape=shape)

    def transpose(self, x, *perm):
        return self.step("transpose", [x.shape[axis] for axis in perm], x=x, perm=perm)

    def slice(self, x, axis, start, end, step=1):
        shape = list(x.shape)
        shape[axis] = len(range(shape[axis])[start:end:step])
        return self.step("slice", shape, x=x, axis=axis, start=start, end=end, step=step)

    def concat(self, *xs, axis=1):
        shape = list(xs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in xs)
        return self.step("concat", shape, xs=xs, axis=axis)

    def shuffle(self, x, groups):
        n, c, h, w = x.shape
        swapped = self.transpose(self.reshape(x, n, groups, c // groups, h, w), 0, 2, 1, 3, 4)
        return self.reshape(swapped, *x.shape)

    def pixel_shuffle(self, x, factor, mode="CRD"):
        n, _, h, w = x.shape
        blocks, order = {
            "CRD": ((-1, factor, factor), (0, 1, 4, 2, 5, 3)),
            "DCR": ((factor, factor, -1), (0, 3, 4, 1, 5, 2)),
        }[mode]
        moved = self.transpose(self.reshape(x, n, *blocks, h, w), *order)
        return self.reshape(moved, n, -1, h * factor, w * factor)

    def windows(self, x, size):
        """Cuts a channels-last image into squares, each a list of its pixels."""
        n, h, w, c = x.shape
        cut = self.reshape(x, n, h // size, size, w // size, size, c)
        return self.reshape(self.transpose(cut, 0, 1, 3, 2, 4, 5), -1, size * size, c)

    def unwindowed(self, x, n, h, w):
        size = math.isqrt(x.shape[1])
        cut = self.reshape(x, n, h // size, w // size, size, size, -1)
        return self.reshape(self.transpose(cut, 0, 1, 3, 2, 4, 5), n, h, w, -1)

    def roll(self, x, *shifts, program=""):
        return self.core("roll", x.shape, program, x=x, shifts=shifts)

    @property
    def text(self):
        return "".join(self.lines)

    def model(self, **options):
        return model_of_steps(self.text, self.constants, **options)

    def plan(self):
        steps = read_steps(self.text)
        constants = (step for step in steps if step.kind == "constant")
        for step, array in zip(constants, self.constants, strict=True):
            step.data = array.astype(step.type.dtype.numpy())
        return plans(steps, [x.shape for x in self.feeds.values()])[0]

    def kinds(self):
        return [launch["kind"] for launch in self.plan()["launches"]]

    def expected(self):
        return stock_session(self.model()).run(None, self.feeds)

    def run(self, device):
        return exposed_session(self.model(), device, use_tf32=0).run(None, self.feeds)

    def check(self, device, tolerance=None):
        self.assert_close(self.run(device), tolerance)

    def assert_close(self, results, tolerance=None, expected=None):
        tolerance = TOLERANCES[self.dtype] if tolerance is None else tolerance
        for got, want in zip(results, expected or self.expected(), strict=True):
            assert got.shape == want.shape and (expected or got.dtype == want.dtype), self.text
            got, want = got.astype(np.float64), want.astype(np.float64)
            largest = abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, 0, tolerance * largest, err_msg=self.text)
