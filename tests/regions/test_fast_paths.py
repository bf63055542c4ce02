"""The faster kernels for transpositions, chains, softmaxes, pools and depthwise multipliers."""

import numpy as np
import pytest

from support.integer_regions import channels_last_input
from support.regions import Region


@pytest.mark.parametrize("source", ["f16", "bf16", "f32", "u8:0.05:131", "i8:0.05:-3"])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(("start", "end"), [(0, 48), (8, 29), (40, 45), (4, 44)])
def test_channels_become_planes(device, source, dtype, start, end):
    region = Region(dtype)
    x = region.slice(channels_last_input(region, 48, (60, 76), source), 1, start, end)
    region.output(region.map(f"mul {x} 0.5 | sigmoid %1 1", x.shape))
    region.check(device)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("channels", [5, 19, 36, 72])
def test_planes_become_padded_channels(device, dtype, channels):
    region = Region(dtype)
    x = region.input(3, channels, 60, 76, dtype="f32")
    region.output(region.conv(region.map(f"sigmoid {x} 1", x.shape), 8))
    region.check(device)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("length", [8, 16, 24, 72, 256, 264, 1000, 1024, 1032])
def test_short_softmax(device, dtype, length):
    region = Region(dtype)
    x = region.slice(region.input(3, 67, length + 16), 2, 8, length + 8)
    region.feeds["x0"][1, :, 8:14] = -np.inf
    region.feeds["x0"][2] -= 200
    region.output(region.core("softmax", x.shape, x=x, axes=[2]))
    region.check(device)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("log", [0, 1])
@pytest.mark.parametrize("length", [2, 7, 49, 197, 250, 577, 1030])
def test_a_softmax_over_padded_rows(device, dtype, log, length):
    region = Region(dtype)
    scores = region.product(region.input(2, 37, 8), region.input(2, 8, length))
    weights = region.core("softmax", scores.shape, x=scores, axes=[2], log=log)
    region.output(region.matmul(weights, 16)).check(device)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("op", ["sub", "div"])
@pytest.mark.parametrize("other", [(3, 35, 24), (3, 35, 1), (24,)])
def test_a_chain_subtracts_and_divides(device, dtype, op, other):
    region = Region(dtype)
    (x, a), (y, b) = region.known(3, 35, 24), region.known(*other, scale=0.2, mean=2)
    region.output(region.map(f"relu {x} | {op} %1 {y} | {op} %2 {y}", x.shape))
    function = {"sub": np.subtract, "div": np.divide}[op]
    region.assert_close(region.run(device), expected=[function(function(np.maximum(a, 0), b), b)])


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize(
    ("program", "is_epilogue"),
    [
        ("relu {x} | mul %1 %1", True),
        ("add {x} {other} | relu %1 | mul %2 %2 | affine %3 0.9 -0.4", True),
        ("relu {x} | mul %1 %1 | add %2 {other}", True),
        ("relu {x} | add %1 {other} | mul %2 %2", False),
        ("relu {x} | add %1 -1 | mul %2 %2", False),
        ("relu {x} | mul %1 %1 | mul %2 %2", False),
        ("relu {x} | add %1 %1", False),
    ],
)
def test_a_squared_relu(device, dtype, program, is_epilogue):
    region = Region(dtype)
    other = channels_last_input(region, 64, (13, 9), dtype)
    y = region.conv(other, 64, 3, program.format(x="%0", other=other))
    alone = region.map(program.format(x=other, other=other), other.shape)
    region.output(*(region.transpose(each, 0, 2, 3, 1) for each in (y, alone))).check(device)
    steps = [launch["steps"] for launch in region.plan()["launches"]]
    assert (steps.count([int(y.name[1:])]) == 1) == is_epilogue


@pytest.mark.parametrize("shape", [(), (1, 1), (19,), (5, 1), (5, 19)])
@pytest.mark.parametrize(("value", "dtype"), [(1, "f32"), (1 + 2**-12, "f32"), (1, "f16")])
def test_a_constant_in_a_chain_keeps_all_of_its_bits(device, shape, value, dtype):
    region = Region("f16")
    ones = region.product(
        region.input(2, 5, 1, values=np.ones(10)), region.input(1, 19, values=np.ones(19))
    )
    table = region.constant(*shape, dtype=dtype)
    values = value + np.arange(np.prod(shape)).reshape(shape) / 1024
    region.constants[-1] = values
    difference = region.map(f"sub {ones} {table} | mul %1 {ones}", ones.shape)
    region.output(region.product(difference, region.input(19, 19, values=np.eye(19))))
    np.testing.assert_array_equal(region.run(device)[0], np.broadcast_to(1 - values, ones.shape))


@pytest.mark.parametrize("grids", [("u8:0.05:131", "i8:0.004:-128"), ("i8:0.1:3", "u8:0.002:0")])
def test_short_softmax_on_bytes(device, grids):
    region = Region("f32")
    x = region.input(5, 61, 16, dtype=grids[0])
    region.output(region.core("softmax", x.shape, to=grids[1], x=x, axes=[2]))
    steps = abs(region.run(device)[0].astype(int) - region.expected()[0])
    assert steps.max() <= 1 and steps.mean() < 0.01


@pytest.mark.parametrize("grid", ["f16", "bf16", "u8:0.05:131", "i8:0.05:-3"])
@pytest.mark.parametrize("image", [(1, 2), (13, 9)])
def test_pools_at_stride_one(device, grid, image):
    region = Region("f32" if ":" in grid else grid)
    x = channels_last_input(region, 32, image, grid)
    kinds = [("max", 3), ("max", 5), ("max", 7)] + [("average", 3)] * (":" not in grid)
    for reduction, size in kinds:
        region.output(region.transpose(region.pool(x, reduction, size, to=grid), 0, 2, 3, 1))
    region.check(device)


@pytest.mark.parametrize("size", [3, 5, 7])
def test_a_largest_value_keeps_a_nan(device, size):
    region = Region()
    x = channels_last_input(region, 8, (12, 12), "f16", images=1)
    region.feeds["x0"][0, 5, 6, 3] = np.nan
    region.output(region.pool(x, "max", size))
    assert np.isnan(region.run(device)[0]).sum((2, 3)).tolist() == [[0] * 3 + [size**2] + [0] * 4]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "u8:0.0625:7"])
@pytest.mark.parametrize("channels", [4, 12, 48])
def test_two_filters_for_each_channel(device, dtype, channels):
    region = Region("f32" if ":" in dtype else dtype)
    x = channels_last_input(region, channels, (13, 9), dtype)
    if ":" in dtype:
        y = region.integer_conv(x, 2 * channels, dtype, size=(3, 3), group=channels, pads=(1,) * 4)
    else:
        y = region.conv(x, 2 * channels, 7, "relu %0", stride=2, group=channels)
    region.output(region.transpose(y, 0, 2, 3, 1)).check(device)
