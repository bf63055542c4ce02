"""A first convolution, with the rounding or the scaling before it and the max-pool after it."""

import numpy as np
import pytest

from support.instances import skip_without_wgmma
from support.regions import Region

# The picture, the filters, and the window's size and pads.
POOLED = [
    ((2, 3, 61, 75), 64, 7, (3, 3, 3, 3)),
    ((1, 4, 7, 260), 104, 7, (2, 2, 3, 3)),
    ((3, 1, 37, 121), 8, 3, (0, 0, 0, 0)),
    ((70, 2, 50, 9), 24, 3, (1, 1, 1, 1)),
]


def kernels_of(region):
    return [launch.get("kernel", launch["kind"]) for launch in region.plan()["launches"]]


def channels_last_output(region, y):
    return region.output(region.transpose(y, 0, 2, 3, 1))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(("shape", "filters", "size", "_"), POOLED)
@pytest.mark.parametrize("activation", ["relu %1", "leaky_relu %1 0.2", "silu %1 1"])
def test_sums_are_pooled_where_that_keeps_the_result(
    device, dtype, shape, filters, size, _, activation
):
    """Half of the scales are negative."""
    skip_without_wgmma()
    region = Region(dtype)
    program = f"mul %0 {region.constant(filters, 1, 1)} | {activation}"
    y = region.conv(region.input(*shape), filters, size, program, stride=2)
    channels_last_output(region, region.pool(y, "max", 3, 2))
    assert ("pooled_stem" in kernels_of(region)) == ("silu" not in activation)
    region.check(device)


@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.parametrize("column", [20, 21, 22, 23])
def test_a_nan_reaches_only_the_windows_that_hold_it(device, size, column):
    region = Region()
    x = region.input(1, 3, 40, 44)
    region.feeds["x0"][0, 1, column - 3, column] = np.nan
    region.output(region.pool(region.conv(x, 16, size, stride=2), "max", 3, 2))
    reach = size // 2 + 2
    rows, columns = (
        abs(4 * np.arange(n) - at) <= reach for n, at in ((10, column - 3), (11, column))
    )
    assert (np.isnan(region.run(device)[0]) == np.outer(rows, columns)).all()


@pytest.mark.parametrize(("shape", "filters", "size", "pads"), POOLED)
@pytest.mark.parametrize("grid", ["i8:0.03125:-9", "u8:0.03125:0", "i4:0.5:1"])
@pytest.mark.parametrize("form", ["rounds", "pools", "both"])
def test_a_stem_on_bytes(device, shape, filters, size, pads, grid, form):
    skip_without_wgmma()
    region = Region("f32")
    if form == "pools":
        x = region.input(*shape, dtype=grid.replace("i4", "i8"))
    else:
        x = region.map(f"copy {region.input(*shape)}", shape, grid)
    to = "u8:0.03125:40"
    y = region.integer_conv(x, filters, to, size=(size, size), strides=(2, 2), pads=pads)
    region.constants[-1] *= region.random.choice([-1, 1], filters)
    if form != "rounds":
        y = region.pool(y, "max", 3, 2, to=to)
    region.output(region.map(f"copy {y}", y.shape))
    kernels = kernels_of(region)
    assert len(kernels) == (3 if form == "pools" else 2)
    unpooled = "rolling_stem" if size == 3 else "stem"
    assert kernels[-2].startswith(unpooled if form == "rounds" else "pooled_stem")
    region.check(device, tolerance=0)


@pytest.mark.parametrize("step", [0.03, 0.0187, 7e-5])
def test_a_picture_is_rounded_as_a_division_does(device, monkeypatch, step):
    """Its values lie on and beside the ties, and one weight shows each result."""
    ties = ((np.arange(-140, 140) + 0.5) * np.float32(step)).astype("f4")
    values = [np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf), ties * np.inf]
    region = Region("f32")
    x = region.input(1, 1, 4, 280, values=np.array(values))
    y = region.integer_conv(region.map(f"copy {x}", x.shape, f"i8:{step}:5"), 8, f"i8:{step}:5")
    region.constants[0][:], region.constants[1][:] = 1, 1
    region.output(region.map(f"copy {y}", y.shape))
    assert kernels_of(region)[0].startswith("stem")
    region.check(device, tolerance=0)


# The picture, the filters and the pads.
ROLLING = [
    ((2, 3, 61, 75), 32, (1, 1, 1, 1)),
    ((1, 4, 8, 260), 104, (0, 0, 1, 1)),
    ((3, 1, 37, 31), 8, (0, 0, 0, 0)),
    ((300, 2, 90, 5), 24, (2, 3, 4, 2)),
]


@pytest.mark.parametrize(("shape", "filters", "_"), ROLLING)
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("picture", [None, "f32", "u8:1:0"])
def test_the_rolling_stem(device, monkeypatch, shape, filters, _, dtype, picture):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "rolling_stem")
    region = Region(dtype)
    x = region.input(*shape, dtype=picture)
    if picture:
        scales, means = (region.constant(shape[1], 1, 1, scale=each) for each in (0.02, 1))
        x = region.map(f"affine {x} {scales} {means}", shape)
    channels_last_output(region, region.conv(x, filters, 3, "silu %0 1", stride=2))
    assert kernels_of(region)[0] == "rolling_stem"
    region.check(device)


@pytest.mark.parametrize(("shape", "filters", "pads"), ROLLING)
@pytest.mark.parametrize("grid", ["i8:0.03125:-9", "u8:0.03125:0"])
@pytest.mark.parametrize("zero", [0, 40, 41])
@pytest.mark.parametrize("looks_up", [False, True])
def test_the_rolling_stem_on_bytes(device, monkeypatch, shape, filters, pads, grid, zero, looks_up):
    """Many results are ties, and a zero point that moves into the bias must leave them even."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "rolling_stem")
    region = Region("f32")
    x = region.map(f"copy {region.input(*shape)}", shape, grid)
    to = f"u8:0.03125:{zero}"
    y = region.integer_conv(x, filters, to, size=(3, 3), strides=(2, 2), pads=pads)
    if looks_up:
        y = region.map(f"leaky_relu {y} -0.5", y.shape, "u8:0.015625:3")
    region.output(region.map(f"copy {y}", y.shape))
    assert kernels_of(region) == ["rolling_stem", "map"]
    region.check(device, tolerance=0)


@pytest.mark.parametrize("column", [30, 31, 32, 33])
def test_an_infinity_reaches_only_the_rolling_windows_that_hold_it(device, monkeypatch, column):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "rolling_stem")
    region = Region()
    x = region.input(1, 3, 40, 44)
    region.feeds["x0"][0, 2, column - 3, column] = np.inf
    channels_last_output(region, region.conv(x, 16, 3, stride=2))
    rows, columns = (abs(2 * np.arange(n) - at) <= 1 for n, at in ((20, column - 3), (22, column)))
    assert (np.isfinite(region.run(device)[0]) != np.outer(rows, columns)[..., None]).all()
