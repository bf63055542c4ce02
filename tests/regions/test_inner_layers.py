"""Layers whose wide results stay on the chip, or are averaged there."""

import numpy as np
import pytest

from support.instances import skip_without_wgmma
from support.regions import Region

HALF_TYPES = ["f16", "bf16"]


def problems_of(region):
    return [launch["problem"] for launch in region.plan()["launches"] if "problem" in launch]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("channels", "hidden", "filters"), [(8, 16, 8), (19, 50, 3), (40, 72, 64), (96, 104, 72)]
)
def test_a_narrow_mlp_is_one_launch(device, dtype, channels, hidden, filters):
    skip_without_wgmma()
    region = Region(dtype)
    x, other = region.input(3, channels, 77, 79), region.input(3, filters, 77, 79)
    wide = region.conv(x, hidden, 1, "gelu %0 0.70710677")
    region.output(region.conv(wide, filters, 1, f"add %0 {other} | relu %1"))
    (problem,) = problems_of(region)
    assert "hidden=" in problem
    region.check(device)


@pytest.mark.gpu
def test_an_mlp_with_several_rounds_of_tokens():
    region = Region()
    x = region.input(5, 14001, 96)
    region.output(region.matmul(region.matmul(x, 384, "silu %0 1"), 96, f"add %0 {x}"))
    region.check("cuda")


@pytest.mark.parametrize(("tokens", "program"), [(100, "relu %0"), (20000, "mish %0")])
def test_other_mlps_stay_apart(tokens, program):
    region = Region()
    region.output(region.matmul(region.matmul(region.input(tokens, 8), 32, program), 8))
    assert len(problems_of(region)) == 2


@pytest.mark.parametrize("kernel", ["depthwise_rolling_4_by3", "depthwise_8x8_warps4", "hidden"])
def test_a_clip_tames_an_infinite_input(device, monkeypatch, kernel):
    """40 channels leave part of each kernel's chunk empty."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    x = region.input(2, 24, 96, 96)
    region.feeds["x0"][1, 23, 5, 7] = np.inf
    wide = region.conv(x, 40, 1, "clip %0 0 6")
    region.output(region.conv(wide if kernel == "hidden" else region.depthwise(wide), 8))
    assert np.isfinite(region.run(device)[0]).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_product_expands_for_a_depthwise_layer(device, dtype, is_in_order):
    region = Region(dtype)
    wide = region.matmul(region.input(2, 9 * 13, 19), 72)
    image = region.reshape(region.transpose(wide, 0, 2, 1), 2, 72, 9, 13)
    image = image if is_in_order else region.transpose(image, 0, 1, 3, 2)
    region.output(region.depthwise(image, 3, "gelu %0 0.70710677"))
    assert any("expand" in problem for problem in problems_of(region)) == is_in_order
    region.check(device)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize(("size", "stride", "expands"), [(3, 1, False), (5, 2, True), (3, 2, True)])
def test_averages_read_partial_means(device, monkeypatch, dtype, rows, size, stride, expands):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", f"depthwise_rolling_{rows}_by3")
    region = Region(dtype)
    x = region.conv(region.input(3, 8, 23, 19), 44, 1 if expands else 3, "silu %0 1")
    y = region.depthwise(x, size, "sigmoid %0 1", stride)
    squeezed = region.conv(region.reduce(y, "mean", (2, 3)), 6, 1, "relu %0")
    means = region.reduce(y, "mean", (2, 3))
    region.output(region.conv(squeezed, 44), means, region.reduce(y, "max", (2, 3)))
    assert sum("partial_means" in launch for launch in region.plan()["launches"]) == 1
    region.check(device)
