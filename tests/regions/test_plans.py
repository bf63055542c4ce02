"""What the planner fuses, what it leaves in place, and how much memory it takes."""

import math

import numpy as np
import pytest

from convpack import _library
from support.instances import skip_without_wgmma
from support.regions import Region

GRID = [(c % 9 // 3 - 1, c % 3 - 1) for c in range(72)]


def requantization(region):
    x = region.input(2, 16, 6, 6, dtype="i8:0.0625:3")
    y = region.integer_conv(x, 16, "i8:0.25:0")
    return region.map(f"add {y} {x} | relu %1", x.shape, "i8:0.25:0")


def byte_lookup(region):
    y = region.integer_conv(region.input(2, 16, 6, 6, dtype="i8:0.0625:3"), 16, "i8:0.0625:5")
    gate = region.map(f"sigmoid {y} 1", y.shape, "u8:0.0037:0")
    return region.map(f"mul {y} {gate}", y.shape, "i8:0.031:-110")


def rounded_gate(region):
    x = region.input(2, 16, 6, 6, dtype="i16:0.000244140625:3")
    y = region.integer_conv(x, 16, "i16:0.0625:5")
    gate = region.map(f"hard_sigmoid {y} 0.25 0.5", y.shape, "u16:0.0078125:0")
    return region.map(f"mul {y} {gate}", y.shape, "i16:0.03125:-110")


def parallel_branches(region):
    x = region.input(2, 16, 6, 7)
    normed = region.map(f"affine {x} {region.constant(16, 1, 1)} 0.5", x.shape)
    y = region.conv(x, 16, 1, f"add %0 {region.conv(x, 16, 3)} | add %1 {normed}")
    return region.map(f"relu {y}", y.shape)


def upsampling_in_weights(region):
    return region.conv(region.resize(region.input(2, 24, 5, 7), (10, 14)), 16, 3, "relu %0")


def reflection_in_norm(region):
    x = region.norm(region.input(2, 16, 7, 8), (2, 3), "relu %0")
    return region.conv(region.pad(x, (0, 0, 1, 2, 0, 0, 2, 3), "reflect"), 16, 3)


def shift_in_loads(region):
    return region.conv(region.shift(region.input(2, 72, 6, 7), GRID), 16)


def stem_with_pool(region):
    return region.pool(region.conv(region.input(2, 3, 30, 34), 32, 7, "relu %0", 2), "max", 3, 2)


def picture_in_loads(region):
    x = region.transpose(region.input(2, 20, 24, 3, dtype="u8"), 0, 3, 1, 2)
    mean = region.constant(3, 1, 1)
    return region.conv(region.map(f"div {x} 255 | sub %1 {mean}", x.shape), 16, 3)


def squeeze_excite(region):
    mean = region.reduce(region.input(2, 32, 5, 5), "mean", (2, 3))
    return region.conv(region.conv(mean, 8, 1, "relu %0"), 32, 1, "sigmoid %0 1")


def expanded_depthwise(region):
    wide = region.conv(region.input(2, 16, 9, 9), 96, 1, "clip %0 0 6")
    return region.depthwise(wide, 3, "clip %0 0 6")


def inverted_residual(region):
    return region.conv(expanded_depthwise(region), 16)


def separable(region):
    return region.conv(region.depthwise(region.input(2, 32, 9, 9), 3, "relu %0"), 16)


def means_in_depthwise(region):
    y = region.depthwise(region.input(16, 64, 56, 56), 3, "silu %0 1")
    return region.map(f"mul {y} {region.reduce(y, 'mean', (2, 3))}", y.shape)


def narrow_mlp(region):
    skip_without_wgmma()
    return region.matmul(region.matmul(region.input(3, 6000, 8), 24, "gelu %0 0.7071"), 8)


def moves_in_norm(region):
    windows = region.windows(region.norm(region.input(2, 6, 9, 16), [3]), 3)
    return region.matmul(windows, 8)


def layer_norm_in_loads(region):
    skip_without_wgmma()
    return region.matmul(region.norm(region.input(2, 9, 40), [2]), 8)


def norm_in_weights(region):
    x, scale, bias = region.input(2, 19, 5, 5), region.constant(19, 1, 1), region.constant(19, 1, 1)
    return region.conv(region.map(f"affine {x} {scale} {bias}", x.shape), 19, 1, f"add %0 {x}")


def gate_in_loads(region):
    x, gate = region.input(2, 32, 5, 5), region.input(2, 32, 1, 1)
    return region.conv(region.map(f"mul {gate} {x}", x.shape), 16)


def norm_in_loads(region):
    x, scale, bias = region.input(2, 32, 5, 5), region.constant(32, 1, 1), region.constant(32, 1, 1)
    return region.conv(region.map(f"affine {x} {scale} {bias} | relu %1", x.shape), 16)


def projection_shortcut(region):
    shortcut = region.conv(region.input(2, 16, 10, 10), 32, stride=2)
    return region.conv(region.input(2, 24, 5, 5), 32, 1, f"add %0 {shortcut} | relu %1")


def aligned_shift(region):
    return region.conv(region.shift(region.conv(region.input(2, 16, 6, 7), 72, 3), GRID), 16)


def finish_before_concat(region):
    x = region.input(2, 16, 6, 7)
    both = region.concat(region.conv(x, 16, 3), region.depthwise(x, 5))
    scale, bias, slopes = (region.constant(32, 1, 1) for _ in range(3))
    return region.map(f"affine {both} {scale} {bias} | leaky_relu %1 {slopes}", both.shape)


def pixel_shuffle_in_stores(region):
    return region.pool(region.pixel_shuffle(region.conv(region.input(2, 16, 6, 7), 64, 3), 2))


def aligned_slices(region):
    x = region.conv(region.input(2, 16, 6, 7), 39, 1, "sigmoid %0 1")
    return region.concat(*(region.pool(region.slice(x, 1, i, i + 13)) for i in (0, 13, 26)))


def aligned_heads(region):
    x = region.reshape(region.matmul(region.input(2, 9, 16), 90), 2, 9, 3, 30)
    heads = region.transpose(x, 0, 2, 1, 3)
    return region.attention(heads, heads, heads)


def byte_shortcut(region):
    x = region.transpose(region.input(4, 96, 96, 16, dtype="u8:0.0625:0"), 0, 3, 1, 2)
    shortcut = region.integer_conv(x, 64, "u8:0.5:101")
    y = region.integer_conv(x, 64, "u8:0.25:0", f"add %0 {shortcut} | relu %1")
    return region.transpose(y, 0, 2, 3, 1)


def next_pointwise(region):
    x = region.transpose(region.input(2, 96, 96, 16), 0, 3, 1, 2)
    y = region.conv(region.conv(x, 64, 3, "relu %0"), 32, 1, "silu %0 1")
    return region.transpose(y, 0, 2, 3, 1)


def aligned_concat(region):
    parts = (region.pool(region.input(2, channels, 6, 7)) for channels in (26, 13))
    return region.conv(region.concat(*parts), 16, 3)


@pytest.mark.parametrize("name", _library.describe()["fusions"])
def test_a_fusion_applies_and_keeps_the_result(device, monkeypatch, name):
    region = Region()
    region.output(globals()[name](region))
    fused = region.plan()["launches"]
    products = [kind for kind in region.kinds() if kind in ("convolution", "excitation")]
    has_two = name in ("aligned_shift", "finish_before_concat", "pixel_shuffle_in_stores")
    assert len(products) == (2 if has_two else 4 if name == "upsampling_in_weights" else 1)
    region.check(device)
    monkeypatch.setenv("CONVPACK_WITHOUT", name)
    assert region.plan()["launches"] != fused
    region.check(device)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    ("sizes", "settings", "fuses"),
    [
        ((2, 6), {}, True),
        ((2, 6), {"coordinates": "half_pixel", "nearest": "round_prefer_floor"}, True),
        ((2, 6), {"coordinates": "half_pixel", "nearest": "floor"}, False),
        ((2, 6), {"mode": "linear"}, False),
        ((2, 9), {}, False),
    ],
)
def test_only_a_doubling_goes_into_the_weights(device, dtype, sizes, settings, fuses):
    region = Region(dtype)
    region.output(region.conv(region.resize(region.input(3, 3, 1, 3), sizes, **settings), 19, 3))
    assert ("resample" not in region.kinds()) == fuses
    region.check(device)


@pytest.mark.parametrize("expands", [False, True])
@pytest.mark.parametrize(("images", "launches"), [(1, 2), (32, 1)])
def test_few_tiles_of_many_channels_are_projected_apart(device, expands, images, launches):
    skip_without_wgmma()
    region = Region()
    x = region.input(images, 32 if expands else 576, 28, 28)
    wide = region.conv(x, 192, 1, "clip %0 0 6") if expands else x
    region.output(region.conv(region.depthwise(wide, 3, "clip %0 0 6"), 32))
    assert region.kinds().count("convolution") == launches
    region.check(device)


def test_a_session_obeys_a_fusion_that_is_turned_off(device, monkeypatch):
    region = Region()
    rounded_twice = region.output(upsampling_in_weights(region)).run(device)
    monkeypatch.setenv("CONVPACK_WITHOUT", "upsampling_in_weights")
    assert not np.array_equal(region.run(device), rounded_twice)


def test_only_the_named_fusion_is_turned_off(monkeypatch):
    region = Region()
    plan = region.output(norm_in_loads(region)).plan()
    monkeypatch.setenv("CONVPACK_WITHOUT", "layer_norm_in_loads")
    assert region.plan()["launches"] == plan["launches"]


def test_weights_whose_sums_would_overflow_stay_apart(device):
    region = Region()
    x = region.input(1, 8, 3, 3, values=np.full(72, 2.0**-10))
    region.output(region.conv(region.resize(x, (6, 6)), 8, 3))
    region.constants[0][:] = 30000
    region.check(device)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("shape", [(2, 19, 4, 4), (1, 64, 36, 20), (1, 16, 132, 128), (2, 8, 6, 7)])
def test_a_chain_of_reflected_norms(device, dtype, shape):
    """Each one's result lies inside its pad's, and is the next one's residual."""
    region = Region(dtype)
    x = region.norm(region.input(*shape), (2, 3))
    for _ in range(2):
        padded = region.pad(x, (0, 0, 1, 1) * 2, "reflect")
        inner = region.slice(region.slice(padded, 2, 0, shape[2]), 3, 2, shape[3] + 2)
        x = region.norm(inner, (2, 3), f"add %0 {x}")
    region.output(x, padded)
    assert ("resample" not in region.kinds()) == (shape[3] % 4 == 0)
    region.check(device)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [
        *(((1, 960, 3, 3), 120), ((3, 72, 40, 41), 19), ((70, 520, 2, 2), 60)),
        *(((37, 264, 14, 13), 11), ((2, 8, 150, 151), 3), ((301, 24, 3, 3), 6)),
    ],
)
def test_a_gate_is_one_launch(device, dtype, shape, hidden):
    region = Region(dtype)
    mean = region.reduce(region.input(*shape), "mean", (2, 3))
    region.output(region.conv(region.conv(mean, hidden, 1, "relu %0"), shape[1], 1, "sigmoid %0 1"))
    assert region.kinds().count("excitation") == 1
    region.check(device)


def launches_between(middle, channels=32):
    """What a block takes when convolutions stand on both sides of it."""
    region = Region()
    x = region.conv(region.input(2, 3, 12, 12), channels, 3, "relu %0")
    region.output(region.conv(middle(region, x), 16, 3))
    return region, region.kinds()[1:-1]


def split_stage(region, x):
    left, right = region.slice(x, 1, 0, 16), region.slice(x, 1, 16, 32)
    return region.concat(left, right, region.conv(right, 16, 3, f"silu %0 1 | add %1 {right}"))


def dense_block(region, x):
    parts = [x]
    for _ in range(3):
        parts.append(region.conv(region.concat(*parts), 16, 3, "leaky_relu %0 0.2"))
    return region.conv(region.concat(*parts), 32, 3, f"mul %0 0.2 | add %1 {x}")


def skip_connection(region, x):
    deep = region.conv(region.pool(x, "max", 2, 2), 24, 3)
    return region.concat(x, region.resize(deep, x.shape[2:]))


def shuffled(region, x):
    return region.shuffle(region.concat(x, region.conv(x, 32, 3)), 2)


def odd_channels(region, x):
    return region.depthwise(region.conv(region.conv(x, 58, 3), 111, 3), 7)


def prelu(region, x):
    return region.conv(x, 32, 3, f"leaky_relu %0 {region.constant(32, 1, 1)}")


@pytest.mark.parametrize(
    ("middle", "launches"),
    [
        (split_stage, ["convolution"]),
        (dense_block, ["convolution"] * 4),
        (skip_connection, ["pool", "convolution", "resample"]),
        (shuffled, ["convolution"]),
        (odd_channels, ["convolution"] * 3),
        (prelu, ["convolution"]),
    ],
)
def test_nothing_is_copied(device, middle, launches):
    region, found = launches_between(middle)
    assert found == launches
    region.check(device)


def test_odd_channel_counts_get_the_fast_kernels():
    launches = launches_between(odd_channels, 19)[0].plan()["launches"]
    slow = ("gather", "words", "depthwise_any")
    assert not [each["kernel"] for each in launches[1:] if each["kernel"].startswith(slow)]


@pytest.mark.parametrize("patch", [14, 16])
def test_patches_become_rows_of_a_product(device, patch):
    region = Region()
    x = region.input(2, 3, 2 * patch + 1, 3 * patch)
    window = {"strides": (patch, patch), "dilations": (1, 1), "pads": (0,) * 4}
    w = region.constant(72, 3, patch, patch, scale=0.04, dtype="f16")
    region.output(region.core("conv", (2, 72, 2, 3), x=x, w=w, group=1, **window))
    (conv,) = (each for each in region.plan()["launches"] if "kernel" in each)
    assert "window=" not in conv["problem"]
    region.check(device)


def test_a_chain_needs_memory_for_two_tensors():
    region = Region()
    x = region.input(4, 3, 32, 32)
    for _ in range(20):
        x = region.conv(x, 64, 3, "relu %0")
    assert region.output(x).plan()["scratch_bytes"] <= 2 * (2 * math.prod(x.shape) + 1024)


def test_small_branches_overlap(device):
    region, _ = launches_between(lambda r, x: r.concat(r.conv(x, 16, 3), r.conv(x, 16, 5)))
    assert [launch["after"] for launch in region.plan()["launches"]] == [[], [0], [0], [2, 1]]
    region.check(device)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("layout", ["from", "from_planes"])
def test_a_released_tuning_entry_applies_to_a_padded_layer(tuning_file, mark, layout):
    region = Region()
    region.output(region.pool(region.conv(region.input(2, 58, 12, 12), 111, 3)))
    problem = f"fp16 {layout}=2,58,12,12 to=111,12,12 window=3,3 pads=1,1,1,1"
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(
        f"{mark}convpack tuning 1\nGPU\t{problem}\twindow_128x128\nend\n", "utf-8"
    )
    (conv,) = (each for each in region.plan()["launches"] if "kernel" in each)
    assert "from=2,64,12,12 to=112," in conv["problem"]
    assert conv["kernel"] == "window_128x128"
