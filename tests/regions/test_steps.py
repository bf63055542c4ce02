"""Each kind of step that is no convolution, and each instruction."""

import itertools
import re

import numpy as np
import pytest

from convpack._rewriter.instructions import INSTRUCTIONS
from support.instances import ROOT
from support.regions import TOLERANCES, Region

OPERAND_COUNTS = dict(
    re.findall(r'X\(k\w+, +"(\w+)", +(\d)', (ROOT / "kernels/problem/instructions.h").read_text())
)

dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def both_layouts(region, *shape):
    """A tensor in planes, as inputs are, and one that lies channels-last."""
    x = region.input(*shape)
    return x, region.conv(x, shape[1])


@pytest.mark.parametrize("name", sorted({*INSTRUCTIONS, *OPERAND_COUNTS}))
def test_an_instruction(device, name):
    region, values = Region("f32"), [-20, -2.5, -1, -0.5, 0, 0.25, 0.5, 1, 1.5, 2, 3, 20]
    x = region.input(1, 12, 1, values=values)
    other = region.input(12, values=values[::-1])
    last = region.input(values=4.0)
    operands = " ".join(map(str, [x, other, last][: int(OPERAND_COUNTS[name])]))
    region.output(region.map(f"{name} {operands}", (1, 12, 12)))
    (got,), (want,) = region.run(device), region.expected()
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@dtypes
@pytest.mark.parametrize("shape", [(2, 16, 8, 8), (3, 19, 5, 7), (1, 72, 33, 40)])
def test_operands_broadcast_in_any_layout(device, dtype, shape):
    region = Region(dtype)
    for x, mask in itertools.product(both_layouts(region, *shape), range(16)):
        other = region.input(*(size if mask >> i & 1 else 1 for i, size in enumerate(shape)))
        region.output(region.map(f"mul {x} {other} | sub {x} %1", shape))
    region.check(device)


@dtypes
@pytest.mark.parametrize("channels", [16, 12, 19])
def test_chains_of_residuals_and_gates(device, dtype, channels):
    region, shape = Region(dtype), (2, channels, 9, 20)
    a, b, c = (both_layouts(region, *shape)[1] for _ in range(3))
    gate, mask = region.reduce(a, "mean", [2, 3]), region.reduce(b, "max", [1])
    for program in (
        f"mul {a} 0.2 | add %1 {b} | mul 0.2 %2 | add {c} %3",
        f"silu {a} 1 | mul {b} %1 | relu %2 | affine %3 2 -1",
        f"mul {gate} {a} | mul %1 {mask} | add %2 1 | mul %3 3",
        f"add {a} {b} | add %1 {c} | add %2 {a}",
    ):
        y = region.map(program, shape)
        region.output(y, region.conv(y, 8))
    region.check(device)


@dtypes
@pytest.mark.parametrize("reduction", ["mean", "sum", "max", "min", "sum_squares"])
@pytest.mark.parametrize("shape", [(2, 24, 5, 7), (1, 3, 70, 90), (3, 40, 33, 40)])
def test_reduce(device, dtype, reduction, shape):
    region = Region(dtype)
    for x in both_layouts(region, *shape):
        for axes in ([0], [1], [3], [2, 3], [1, 2, 3], [0, 2], [0, 1, 2, 3]):
            region.output(
                region.reduce(x, reduction, axes), region.reduce(x, reduction, axes, "abs %0")
            )
    region.check(device, 3 * TOLERANCES[dtype])


@dtypes
@pytest.mark.parametrize("log", [0, 1])
def test_softmax(device, dtype, log):
    region = Region(dtype)
    for x in (*both_layouts(region, 2, 16, 4, 9), region.input(2, 1000, 3, 1)):
        for axes in ([0], [1], [3], [1, 2, 3]):
            region.output(region.core("softmax", x.shape, x=x, axes=axes, log=log))
    region.check(device)


@dtypes
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(device, dtype, mode, coordinates):
    region, cubic = Region(dtype), {"cubic": -0.75} if mode == "cubic" else {}
    for x in (*both_layouts(region, 2, 16, 5, 8), *both_layouts(region, 1, 21, 5, 8)):
        for sizes in ((10, 16), (40, 64), (7, 11), (3, 1), (5, 24)):
            region.output(region.resize(x, sizes, mode, coordinates, "relu %0", **cubic))
            region.output(region.resize(x, sizes, mode, coordinates, to="f32", **cubic))
    region.check(device)


@dtypes
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(device, dtype, mode):
    region = Region(dtype)
    for x in both_layouts(region, 2, 24, 5, 8):
        for pads in ((0, 0, 1, 2, 0, 0, 3, 4), (1, 3, 0, 0, 0, 2, 0, 0)):
            y = region.pad(x, pads, mode)
            region.output(y, region.conv(y, 8, 3))
    region.check(device)


@dtypes
def test_roll(device, dtype):
    region = Region(dtype)
    for x in both_layouts(region, 3, 40, 5, 8):
        for shifts in ((0, 0, -3, 2), (1, 3, 0, 0), (2, -1, 12, -7)):
            region.output(region.core("roll", x.shape, x=x, shifts=shifts))
    region.check(device)


@dtypes
def test_gather(device, dtype):
    region = Region(dtype)
    for x, axis in itertools.product(both_layouts(region, 3, 8, 5, 7), range(4)):
        shape = [4 if at == axis else size for at, size in enumerate(x.shape)]
        region.output(region.core("gather", shape, x=x, axis=axis, indices=(2, -1, 0, 2)))
    region.check(device)


@dtypes
@pytest.mark.parametrize("shape", [(2, 19, 9), (2, 16, 9, 7), (1, 8, 4, 5, 6)])
def test_pools_and_norms_of_each_rank(device, dtype, shape):
    region = Region(dtype)
    for x in both_layouts(region, *shape):
        region.output(region.pool(x, "max", 3, 2), region.pool(x, "average", 3, 1, f"add %0 {x}"))
        if len(shape) <= 4:
            region.output(region.core("batch_norm", shape, "relu %0", x=x, epsilon=1e-3))
    region.check(device)


def test_sizes_follow_the_input(device):
    region = Region("f32")
    x = region.input(2, 6, 5, 8)
    height = region.step("dim", (), x=x, axis=2)
    half = region.step("size", (), op="floor_div", of=(height, 2))
    region.output(region.step("slice", (), x=x, axis=2, start=half, end=height, step=1))
    (y,) = region.run(device)
    np.testing.assert_array_equal(y, region.feeds["x0"][:, :, 2:])


@pytest.mark.parametrize(("count_padding", "mean"), [(0, 1), (1, 1), (2, 4 / 9)])
def test_a_pool_that_overhangs_its_image(device, count_padding, mean):
    region = Region("f32")
    x = region.input(1, 8, 2, 2, values=np.ones(32))
    window = {"kernel": (3, 3), "strides": (3, 3), "dilations": (1, 1), "pads": (0,) * 4}
    settings = {"reduction": "average", "ceil_mode": 0, "count_padding": count_padding}
    region.output(region.core("pool", (1, 8, 1, 1), x=x, **window, **settings))
    np.testing.assert_allclose(region.run(device)[0], np.full((1, 8, 1, 1), mean), 1e-6)


def test_an_empty_batch(device):
    region = Region("f16")
    y = region.pool(region.conv(region.input(0, 3, 8, 8), 16, 3, "relu %0"))
    region.output(region.reduce(region.concat(y, y), "mean", [2, 3]))
    assert region.run(device)[0].shape == (0, 32, 1, 1)
