"""Layers and programs on 16-bit integers."""

import itertools

import numpy as np
import pytest

from support.instances import generator, is_run_by_regions_alone, skip_without_wgmma
from support.integer_regions import WINDOWS, channels_last_input
from support.regions import Region

ON_WARPGROUPS = [
    (each.kernel, each.type[0] + "16", each.shape["filters"])
    for each in generator.instances()
    if is_run_by_regions_alone(each)
]


def assert_same_on_both(region):
    """The function's fp32 sums are not exact, but the reference kernels' are."""
    for got, want in zip(region.run("cuda"), region.run("cpu"), strict=True):
        assert len(np.unique(want)) > 9
        np.testing.assert_array_equal(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "kind", "width"), ON_WARPGROUPS)
def test_sums_on_warpgroups_are_exact(monkeypatch, kernel, kind, width):
    skip_without_wgmma()
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region, filters = Region(), 24 if width < 64 else width + 40
    source, grid = f"{kind}:0.0625:31099", f"{kind}:1:25100"
    results = []
    for image, channels, size, strides, dilations, pads in WINDOWS:
        x = channels_last_input(region, channels, image, source)
        window = {"strides": strides, "dilations": dilations, "pads": pads}
        results.append(region.integer_conv(x, filters, grid, size=size, bits=16, **window))
    for channels, image, images in [(8, (61, 90), 14), (40, (5, 3), 3), (16384, (1, 2), 1)]:
        x = channels_last_input(region, channels, image, source, images)
        y = region.integer_conv(x, filters, grid, bits=16)
        other = channels_last_input(region, filters, image, f"{kind}:0.25:77", images)
        results.append(region.map(f"add {y} {other} | relu %1", y.shape, f"{kind}:2:9"))
    if width == 64:
        x = channels_last_input(region, 128, (9, 7), source)
        results.append(region.integer_conv(x, 128, grid, size=(2, 3), group=2, bits=16))
    region.output(*(region.transpose(y, 0, 2, 3, 1) for y in results))
    assert {launch["kernel"] for launch in region.plan()["launches"]} == {kernel}
    assert_same_on_both(region)


@pytest.mark.parametrize("kernel", ["tma_128x64", "shorts_64x64"])
@pytest.mark.parametrize("gate", ["sigmoid {} 1", "sigmoid {} 1.702", "hard_sigmoid {} 0.25 0.5"])
@pytest.mark.parametrize("group", [1, 24, 48])
def test_a_gate_keeps_its_rounding(device, monkeypatch, kernel, gate, group):
    """Its grid is coarse, and too short for it."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    x = channels_last_input(region, max(group, 24), (17, 9), "i16:0.000244140625:3")
    y = region.integer_conv(x, 48, "i16:0.0078125:9", size=(3, 3), pads=(1,) * 4, group=group)
    factor = region.map(gate.format(y), y.shape, "i16:0.125:32760")
    z = region.map(f"mul {factor} {y}", y.shape, "i16:0.001953125:-77")
    region.output(region.transpose(z, 0, 2, 3, 1))
    assert region.kinds() == ["convolution"]
    region.check(device, tolerance=0)


@pytest.mark.parametrize("to", ["i16:0.06:-3", "u16:0.09:131", "i16:0.0001:0"])
def test_programs_round_as_a_division_does(device, to):
    region, shape = Region(), (3, 40, 9, 32)
    a, b = region.input(*shape, dtype="i16:0.03:5"), region.input(*shape, dtype="u16:0.045:32020")
    for program in (f"copy {a}", f"add {a} {b} | relu %1"):
        region.output(region.map(program, shape, to))
    region.check(device, tolerance=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["i16", "u16"])
@pytest.mark.parametrize("kernel", ["depthwise_bytes_7", "depthwise_bytes_4"])
def test_depthwise_sums_are_exact(monkeypatch, kind, kernel):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    for image, stride in itertools.product([(19, 23), (3, 2)], (1, 2)):
        x = channels_last_input(region, 40, image, f"{kind}:0.0625:31099")
        window = {"size": (3, 3), "strides": (stride, stride), "pads": (1, 2, 3, 0)}
        y = region.integer_conv(x, 40, f"{kind}:0.25:25100", group=40, bits=16, **window)
        region.output(region.transpose(y, 0, 2, 3, 1))
    assert {launch["kernel"] for launch in region.plan()["launches"]} == {kernel}
    assert_same_on_both(region)
