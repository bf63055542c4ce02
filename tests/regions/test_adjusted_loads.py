"""Norms that the layers after them apply as they load their pixels, or take into their weights."""

import numpy as np
import pytest

from support.instances import generator, skip_without_wgmma
from support.regions import Region

INSTANCES = [each for each in generator.instances() if each.path == "tmaadjusted"]


@pytest.fixture(autouse=True)
def _whatever_it_costs(monkeypatch):
    skip_without_wgmma()
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "tmaadjusted_64x64")


def layer_norm(region, x, axis=-1):
    shape = (x.shape[axis], *[1] * (len(x.shape) - 1 - axis % len(x.shape)))
    program = f"affine %0 {region.constant(*shape)} {region.constant(*shape)}"
    return region.norm(x, [axis % len(x.shape)], program)


def normed_kernels(region):
    launches = region.plan()["launches"]
    return [each["kernel"] for each in launches if "pixel_norm" in each.get("problem", "")]


@pytest.mark.parametrize("instance", INSTANCES, ids=lambda each: f"{each.type}-{each.kernel}")
def test_each_kernel(device, monkeypatch, instance):
    """Depths that end in each half of a slice. On the GPU, each team takes several tiles."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", instance.kernel)
    region, width = Region(instance.type.replace("fp", "f")), instance.shape["filters"]
    filters = 24 if width < 64 else width + 40
    many = 600 * instance.shape["pixels"] if device == "cuda" else 9
    for tokens, channels, count in [(197, 456, filters), (3, 104, 19), (many, 32, 8), (70, 128, 8)]:
        x = region.input(2, tokens, channels)
        region.output(region.matmul(layer_norm(region, x), count, "gelu %0 0.70710677"))
    assert normed_kernels(region) == [instance.kernel] * 4
    region.check(device)


@pytest.mark.parametrize(
    ("tokens", "channels", "filters", "fuses"),
    [(3136, 128, 384, True), (49, 2048, 64, False), (12608, 768, 3072, False)],
)
def test_deep_and_large_layers_leave_the_norm_alone(monkeypatch, tokens, channels, filters, fuses):
    monkeypatch.delenv("CONVPACK_PREFER_KERNEL")
    region = Region()
    region.output(region.matmul(layer_norm(region, region.input(tokens, channels)), filters))
    assert len(normed_kernels(region)) == fuses


def test_a_large_norm_and_relu_stay_in_the_loads(monkeypatch):
    monkeypatch.delenv("CONVPACK_PREFER_KERNEL")
    region = Region()
    x = region.transpose(region.input(16, 28, 28, 256), 0, 3, 1, 2)
    y = region.map(f"mul {x} {region.constant(256, 1, 1)} | relu %1", x.shape)
    region.output(region.transpose(region.conv(y, 128), 0, 2, 3, 1))
    (launch,) = region.plan()["launches"]
    assert launch["kernel"].startswith("tmaadjusted")


def test_several_readers_and_views(device):
    region = Region()
    image = region.conv(region.input(2, 8, 9, 7), 48)
    rows = layer_norm(region, region.transpose(image, 0, 2, 3, 1))
    back = region.conv(region.transpose(rows, 0, 3, 1, 2), 40, 1, "relu %0")
    region.output(back, region.matmul(region.reshape(rows, 2, 63, 48), 16))
    region.output(region.conv(layer_norm(region, image, axis=1), 8))
    assert len(normed_kernels(region)) == 3 and "standardize" not in region.kinds()
    region.check(device)


@pytest.mark.parametrize("other", ["output", "residual", "window", "other axis", "rms"])
def test_a_norm_with_another_use_keeps_its_launch(device, other):
    region = Region()
    x = region.input(2, 32, 3, 32)
    y = region.norm(x, [1], measure="rms" if other == "rms" else "deviation")
    region.output(region.conv(y, 32, 1, f"add %0 {y}" if other == "residual" else ""))
    if other == "output":
        region.output(y)
    elif other in ("window", "other axis"):
        region.output(region.conv(y, 8, 3) if other == "window" else region.matmul(y, 8))
    assert not normed_kernels(region)
    region.check(device)


@pytest.mark.parametrize("channels", [40, 768])
@pytest.mark.parametrize(
    "rows", ["large mean", "negative mean", "constant", "first outlier", "huge", "tiny"]
)
def test_hard_rows_are_as_exact_as_their_type(device, channels, rows):
    region = Region()
    noise = region.random.standard_normal((50, channels))
    values = {
        "large mean": 1000 + noise,
        "negative mean": -300 + noise / 4,
        "constant": 1000 * noise[:, :1] + 0 * noise,
        "first outlier": noise + 3000 * (np.arange(channels) == 0),
        "huge": 10000 * noise.clip(-6, 6),
        "tiny": noise / 1000,
    }[rows].astype("f2")
    y = region.matmul(layer_norm(region, region.input(50, channels, values=values)), 24)
    assert len(normed_kernels(region.output(y))) == 1
    (scale, shift, weights, bias), x = region.constants, values.astype("f8")
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    exact = (normed * scale + shift) @ weights.astype("f2") + bias
    region.assert_close(region.run(device), expected=[exact])


@pytest.mark.parametrize("size", [1e-4, 3e4])
def test_scales_and_weights_may_reach_the_ends_of_the_type(device, size):
    region = Region()
    y = region.norm(region.input(9, 64), [1], f"mul %0 {size / 10}")
    region.output(region.matmul(y, 8, f"mul %0 {1 / size**2}"))
    region.constants[0] = size * np.sign(region.constants[0])
    region.constants[1][:] = 0
    x = region.feeds["x0"].astype("f8")
    normed = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    exact = normed @ region.constants[0].astype("f2") / (10 * size)
    assert len(normed_kernels(region)) == 1
    region.assert_close(region.run(device), expected=[exact])


@pytest.mark.parametrize(("mean", "scale"), [(1000, 1), (0, 1e-9), (0, 0)])
def test_a_folded_norm_keeps_its_bias(device, mean, scale):
    """One that cancels a large mean, and those of channels whose scale has died."""
    region = Region()
    x, array = region.known(50, 43, mean=mean)
    scales, biases = region.constant(43), region.constant(43)
    region.constants[0][1:] *= scale
    region.constants[1] -= mean * region.constants[0]
    region.output(region.matmul(region.map(f"affine {x} {scales} {biases}", x.shape), 24))
    assert "norm" not in region.kinds() and len(region.kinds()) == 2
    scales, biases, weights, bias = (constant.astype("f4") for constant in region.constants)
    exact = (array * scales + biases) @ weights.astype("f2") + bias
    region.assert_close(region.run(device), expected=[exact])
