"""1x1 layers whose input or result stays on the chip, and what spares L2 beside a residual."""

import pytest

from support.instances import skip_without_wgmma
from support.integer_regions import channels_last_input
from support.regions import Region

# The channels, the window, the stride, and the filters of the first layer and of the second.
POINTWISE = [(64, 1, 1, 256, 64), (16, 1, 2, 208, 16), (48, 1, 1, 224, 144)]
WINDOWS = [(32, 3, 2, 64, 64), (16, 3, 1, 48, 208), (64, 3, 1, 32, 80)]


@pytest.fixture(autouse=True)
def needs_wgmma():
    skip_without_wgmma()


def output(region, *tensors):
    region.output(*(region.transpose(y, 0, 2, 3, 1) for y in tensors))


def chained(region, word="next="):
    return [
        each["problem"] for each in region.plan()["launches"] if word in each.get("problem", "")
    ]


def cases_of(monkeypatch, tile):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", f"resident_{tile}")
    return WINDOWS if "halo" in tile else POINTWISE


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("tile", ["64_by4", "halo_64_by1", "halo_128_by1"])
@pytest.mark.parametrize("adds", [False, True])
def test_floats(device, monkeypatch, dtype, tile, adds):
    region, cases = Region(dtype), cases_of(monkeypatch, tile)
    for channels, size, stride, filters, last in cases:
        x = channels_last_input(region, channels, (19, 13), dtype)
        other = channels_last_input(region, filters, (-(-19 // stride), -(-13 // stride)), dtype)
        program = f"add %0 {other} | relu %1" if adds else "silu %0 1"
        y = region.conv(x, filters, size, program, stride)
        output(region, region.conv(y, last, 1, "leaky_relu %0 0.25"), *[y] * adds)
    assert len(chained(region)) == len(cases)
    region.check(device)


@pytest.mark.parametrize("kind", ["i8", "u8"])
@pytest.mark.parametrize("tile", ["64_by4", "128_by4", "halo_64_by1", "halo_128_by1"])
@pytest.mark.parametrize("adds", [False, True])
def test_bytes(device, monkeypatch, kind, tile, adds):
    """Both layers have a lookup, unless the first adds. On the GPU, each block takes many tiles."""
    region, cases = Region(), cases_of(monkeypatch, tile)
    for index, (channels, size, stride, filters, last) in enumerate(cases):
        images = 900 if device == "cuda" and index == 1 else 2
        x = channels_last_input(region, channels, (19, 23), f"{kind}:0.0625:{index}", images)
        window = {"size": (size, size), "strides": (stride, stride), "pads": (size // 2,) * 4}
        y = region.integer_conv(x, filters, f"{kind}:1:100", **window)
        if adds:
            other = channels_last_input(region, filters, y.shape[2:], f"{kind}:0.25:7", images)
        program = f"add {y} {other} | relu %1" if adds else f"leaky_relu {y} 0.25"
        y = region.map(program, y.shape, f"{kind}:0.5:20")
        z = region.integer_conv(y, last, f"{kind}:4:90")
        output(region, region.map(f"neg {z}", z.shape, f"{kind}:2:60"), *[y] * adds)
    assert len(chained(region)) == len(cases)
    region.check(device, tolerance=0)


# The channels and the stride of the layer and of its shortcut, and their filters.
SHORTCUTS = [((64, 1), (64, 1), 256), ((16, 1), (144, 2), 208), ((48, 2), (32, 1), 224)]


@pytest.mark.parametrize("kind", ["i8", "u8"])
@pytest.mark.parametrize("tile", ["64_by1", "128_by2", "64_by4"])
@pytest.mark.parametrize("rounds", [False, True])
def test_a_shortcut_is_rounded_on_the_chip(device, monkeypatch, kind, tile, rounds):
    """With all filters in one block, the next layer joins too."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", f"resident_{tile}")
    region = Region()

    def layer(images, filters, channels, stride, to, program=""):
        grid, image = f"{kind}:0.0625:{channels // 16}", (11 * stride, 13 * stride)
        x = channels_last_input(region, channels, image, grid, images)
        return region.integer_conv(x, filters, to, program, strides=(stride, stride))

    for index, (own, other, filters) in enumerate(SHORTCUTS):
        result, to = (500 if device == "cuda" and index == 1 else 2, filters), f"{kind}:0.5:20"
        shortcut = layer(*result, *other, f"{kind}:0.5:{100 + index}")
        if rounds:
            y = layer(*result, *own, f"{kind}:1:100")
            y = region.map(f"add {y} {shortcut} | relu %1", y.shape, to)
        else:
            y = layer(*result, *own, to, f"add %0 {shortcut} | relu %1")
        output(region, y, region.integer_conv(y, 48, f"{kind}:4:90"))
    assert len(chained(region, "shortcut=")) == len(SHORTCUTS)
    assert len(chained(region)) == len(SHORTCUTS) * (tile == "64_by4")
    region.check(device, tolerance=0)


@pytest.mark.parametrize("reason", ["output", "activation"])
def test_other_shortcuts_are_stored(device, monkeypatch, reason):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "resident_64_by1")
    region = Region()
    x = channels_last_input(region, 32, (9, 7), "u8:0.0625:0")
    shortcut = region.integer_conv(x, 64, "u8:0.5:100", "relu %0" * (reason == "activation"))
    y = region.integer_conv(x, 64, "u8:0.5:20", f"add %0 {shortcut}")
    output(region, y, *[shortcut] * (reason == "output"))
    assert not chained(region, "shortcut=")
    region.check(device, tolerance=0)


@pytest.mark.parametrize("reader", ["", "pool", "slice"])
def test_a_result_is_stored_if_anything_else_reads_it(device, monkeypatch, reader):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", "resident_64_by2")
    region = Region()
    y = region.conv(channels_last_input(region, 128, (9, 7), "f16"), 128, 1, "relu %0")
    output(region, region.conv(y, 32))
    if reader == "pool":
        output(region, region.pool(y))
    if reader == "slice":
        part = region.step("slice", (3, 16, 9, 7), x=y, axis=1, start=64, end=80, step=1)
        output(region, region.conv(part, 16, 3))
    assert [text.split("next=")[1] for text in chained(region)] == [f"32,{int(not reader)}"]
    region.check(device)


@pytest.mark.parametrize(
    "kernel", ["tma_128x64", "tma_64x64_split2", "halo_8x16x64", "resident_halo_64_by1"]
)
@pytest.mark.parametrize("reader", ["", "later", "window"])
def test_only_a_dead_residual_is_overwritten(device, monkeypatch, kernel, reader):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    x = region.conv(channels_last_input(region, 64, (29, 31), "f16"), 64, 3)
    inner = x if reader == "window" else region.conv(x, 64, 3, "relu %0")
    y = region.conv(inner, 64, 3, f"add %0 {x}")
    output(region, region.conv(y, 64, 3, f"add %0 {x}" * (reader == "later")))
    region.check(device)
    scratch = region.plan()["scratch_bytes"]
    monkeypatch.setenv("CONVPACK_WITHOUT", "overwrite")
    assert (scratch < region.plan()["scratch_bytes"]) == (not reader)


@pytest.mark.parametrize(("images", "against"), [(64, 1), (512, 2)])
def test_a_sweep_starts_where_the_latest_reader_of_its_residual_ended(monkeypatch, images, against):
    """Unless L2 has been filled since."""
    monkeypatch.setenv("CONVPACK_WITHOUT", "next_pointwise")
    region = Region()
    x = region.conv(channels_last_input(region, 8, (28, 28), "f16", images), 256)
    output(region, region.conv(region.conv(region.conv(x, 64), 64, 3), 256, 1, f"add %0 {x}"))
    *_, last = launches = region.plan()["launches"]
    assert len(launches) == 4 and last["sweeps_against"] == against
