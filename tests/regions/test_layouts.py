"""Layouts that spare a copy, or let a kernel read whole runs."""

import pytest

from support.regions import Region

TYPES = ["f32", "f16", "bf16"]
BYTES = "u8:0.0625:120"


def inner_kinds(region, x, middle):
    """What `middle` launches between two convolutions."""
    region.output(region.conv(middle(region.conv(x, 16, 3)), 16, 3))
    kinds = region.kinds()
    first, last = kinds.index("convolution"), len(kinds) - kinds[::-1].index("convolution") - 1
    return kinds[first + 1 : last]


@pytest.mark.parametrize("dtype", TYPES)
def test_branches_of_odd_widths_copy_nothing(device, dtype):
    def branches(x):
        wide = region.conv(x, 78, 1, "relu %0")
        a, b, c = (region.slice(wide, 1, first, first + 26) for first in (0, 26, 52))
        return region.concat(region.conv(a, 26, 3), region.depthwise(b), region.pool(c))

    region = Region(dtype)
    assert inner_kinds(region, region.input(2, 8, 9, 7), branches) == [*["convolution"] * 3, "pool"]
    region.check(device)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("mode", ["CRD", "DCR"])
@pytest.mark.parametrize("factor", [2, 3, 4])
def test_a_pixel_shuffle_is_a_launch_for_each_row(device, dtype, mode, factor):
    def upscale(x):
        slopes = region.constant(8 * factor**2, 1, 1)
        wide = region.conv(x, slopes.shape[0], 3, f"leaky_relu %0 {slopes}")
        return region.pixel_shuffle(wide, factor, mode)

    region = Region(dtype)
    assert inner_kinds(region, region.input(2, 8, 5, 1), upscale) == ["convolution"] * factor
    region.check(device)


def test_a_shift_leaves_the_filters_of_a_pixel_shuffle_in_their_order(device):
    region = Region()
    x = region.pixel_shuffle(region.conv(region.input(2, 16, 5, 6), 96, 3), 2)
    region.output(region.conv(region.shift(x, [(c % 3 - 1, c % 2) for c in range(24)]), 16))
    region.check(device)


def byte_conv(region, x, filters, program=""):
    return region.integer_conv(x, filters, BYTES, program)


@pytest.mark.parametrize(
    "middle",
    [
        lambda region, x: region.pixel_shuffle(byte_conv(region, x, 64), 2),
        lambda region, x: region.concat(byte_conv(region, x, 26), byte_conv(region, x, 13)),
        lambda region, x: region.slice(byte_conv(region, x, 52, "relu %0"), 1, 26, 52),
    ],
)
def test_pieces_of_bytes(device, monkeypatch, middle):
    region = Region("f32")
    region.output(byte_conv(region, middle(region, region.input(2, 16, 5, 6, dtype=BYTES)), 16))
    (result,), launches = region.run(device), region.plan()["launches"]
    monkeypatch.setenv("CONVPACK_WITHOUT", "pixel_shuffle_in_stores,aligned_slices,aligned_concat")
    assert region.plan()["launches"] != launches
    assert result.std() > 3 and (result == region.run(device)[0]).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("depth", [12, 30, 32])
def test_heads_of_any_depth_copy_nothing(device, dtype, depth):
    def attend(x):
        tokens = region.transpose(region.reshape(x, 2, 16, -1), 0, 2, 1)
        wide = region.reshape(region.matmul(tokens, 6 * depth), 2, -1, 6, depth)
        heads = region.transpose(wide, 0, 2, 1, 3)
        y = region.attention(*(region.slice(heads, 1, first, first + 2) for first in (0, 2, 4)))
        y = region.matmul(region.reshape(region.transpose(y, 0, 2, 1, 3), 2, -1, 2 * depth), 16)
        return region.reshape(region.transpose(y, 0, 2, 1), *x.shape)

    region = Region(dtype)
    kinds = inner_kinds(region, region.input(2, 8, 5, 7), attend)
    assert kinds == ["convolution", "attention", "convolution"]
    region.check(device)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("count", [2, 7, 9])
def test_a_reduction_over_a_few_branches_is_a_program(device, reduction, count):
    def combine(x):
        stacked = region.reshape(region.conv(x, 16 * count), 2, count, *x.shape[1:])
        return region.reshape(region.reduce(stacked, reduction, [1]), *x.shape)

    region = Region()
    kinds = inner_kinds(region, region.input(2, 8, 5, 7), combine)
    assert ("reduce" in kinds) == (count == 9)
    region.check(device)


@pytest.mark.parametrize("reduction", ["mean", "max"])
@pytest.mark.parametrize("shape", [(2, 49, 24), (3, 5, 7, 19)])
def test_a_mean_of_tokens_is_a_pool(device, reduction, shape):
    region = Region()
    x = region.matmul(region.input(*shape), shape[-1])
    region.output(region.reduce(x, reduction, range(1, len(shape) - 1)))
    assert "pool" in region.kinds() and "reduce" not in region.kinds()
    region.check(device)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("channels", [19, 64])
def test_a_scale_and_a_residual_of_tokens_are_not_interpreted(device, dtype, channels):
    region = Region(dtype)
    x, scale = region.matmul(region.input(2, 9, 16), channels), region.constant(channels)
    y = region.map(f"mul {region.matmul(x, channels)} {scale} | add %1 {x}", x.shape)
    region.output(region.matmul(y, 8))
    assert region.kinds().count("norm") == 1
    region.check(device)


@pytest.mark.parametrize("keys", [5, 49, 197])
def test_a_softmax_between_products_writes_its_own_padded_rows(device, keys):
    region = Region()
    q, k = region.input(2, 3, 9, 16), region.input(2, 3, keys, 16)
    scores = region.product(q, region.transpose(k, 0, 1, 3, 2), "mul %0 0.25")
    weights = region.core("softmax", scores.shape, x=scores, axes=[3])
    region.output(region.product(weights, k))
    own = [each for each in region.plan()["launches"] if each["steps"] == [int(weights.name[1:])]]
    assert [launch["kind"] for launch in own] == ["reduce"]
    region.check(device)


def test_a_small_operand_takes_the_layout_of_a_large_result(device):
    region = Region()
    x, table = region.conv(region.input(8, 8, 64, 64), 32), region.input(1, 32, 64, 64)
    y = region.map(f"mul {x} {table} | tanh %1", x.shape)
    region.output(region.conv(y, 8))
    own = [each for each in region.plan()["launches"] if each["steps"] == [int(y.name[1:])]]
    assert len(own) == 2
    region.check(device)


@pytest.mark.parametrize("channels", [16, 20])
def test_windows_of_another_size_take_two_copies_of_whole_pixels(device, channels):
    """As between the blocks and the grids of a MaxViT, whose residual shares the norm's copy."""

    def attend_in_windows(x, size):
        count = 6 // size
        x = region.transpose(region.reshape(x, 2, channels, count, size, count, size), *to_windows)
        x = region.reshape(x, 2, count**2, size**2, channels)
        y = region.matmul(region.norm(x, (3,)), channels, f"add %0 {x}")
        y = region.reshape(y, 2, count, count, size, size, channels)
        return region.reshape(region.transpose(y, 0, 5, 1, 3, 2, 4), 2, channels, 6, 6)

    def twice(x):
        return attend_in_windows(attend_in_windows(region.conv(x, channels), 2), 3)

    region, to_windows = Region(), (0, 2, 4, 3, 5, 1)
    assert inner_kinds(region, region.input(2, 8, 6, 6), twice).count("map") == 4
    region.check(device)
