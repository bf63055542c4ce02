"""Layers and programs on bytes. Their sums are exact, so every kernel must give the same."""

import numpy as np
import pytest

from support.instances import generator, skip_without_wgmma
from support.integer_regions import WINDOWS, channels_last_input
from support.regions import Region

ON_WARPGROUPS = [
    (each.kernel, each.type, each.shape["filters"])
    for each in generator.instances()
    if each.family.startswith("warpgroup") and each.type in ("int8", "uint8")
]
RESIDENT = [
    (f"resident{halo}_{pixels}_by1", kind, 64)
    for halo in ("", "_halo")
    for pixels in (64, 128)
    for kind in ("int8", "uint8")
]


@pytest.mark.parametrize(
    ("kernel", "kind", "width"), [*ON_WARPGROUPS, *RESIDENT, ("tma_64x64_split2", "int8", 64)]
)
def test_padding_holds_the_zero_point(device, monkeypatch, kernel, kind, width):
    if device == "cuda":
        skip_without_wgmma()
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region, name = Region(), kind.replace("uint", "u").replace("int", "i")
    filters = width + 16 if width == 128 else width - 16
    for image, channels, size, strides, dilations, pads in WINDOWS[
        : -1 if "halo" in kernel else None
    ]:
        x = channels_last_input(region, channels, image, f"{name}:0.0625:99")
        window = {"strides": strides, "dilations": dilations, "pads": pads}
        y = region.integer_conv(x, filters, f"{name}:2:100", size=size, **window)
        region.output(region.transpose(y, 0, 2, 3, 1))
    # A region computes in uint8 only if some layer's input has a zero point of 0.
    x = channels_last_input(region, 64, (9, 9), f"{name}:0.0625:0")
    y = region.integer_conv(x, filters, f"{name}:2:100", size=(3, 3))
    region.output(region.transpose(y, 0, 2, 3, 1))
    # Without a halo, the deepest windows take more shared memory than the resident kernel has.
    too_deep = {"resident_64_by1": [1, 2], "resident_128_by1": [1, 2]}.get(kernel, [])
    launches = enumerate(region.plan()["launches"])
    assert [index for index, launch in launches if launch["kernel"] != kernel] == too_deep
    region.check(device, tolerance=0)


@pytest.mark.parametrize("to", ["i8:0.06:-3", "u8:0.09:131", "i8:0.0001:0", "i4:0.9:1"])
def test_programs_round_as_a_division_does(device, to):
    """The scales make many quotients ties, which a reciprocal would tip."""
    region, shape = Region(), (3, 40, 9, 32)
    a, b = region.input(*shape, dtype="i8:0.03:5"), region.input(*shape, dtype="u8:0.045:120")
    gate = region.input(3, 40, 1, 1, dtype="u8:0.004:0")
    for program in (f"copy {a}", f"add {a} {b} | relu %1", f"mul {b} {gate} | add %1 {a}"):
        y = region.map(program, shape, to)
        region.output(region.map(f"copy {y}", shape, "f32"))
    for got, want in zip(region.run(device), region.expected(), strict=True):
        np.testing.assert_array_equal(got, want)


# Each maps a rounded result y, through tensors in floats or on grids of their own.
CHAINS = {
    "silu": [("silu y 1", "i8:0.031:-110")],
    "rounded silu": [("sigmoid y 1", "u8:0.0037:0"), ("mul y 0th", "i8:0.031:-110")],
    "hard swish": [("hard_sigmoid y 0.167 0.5", "f16"), ("mul 0th y | neg %1", "i8:0.05:77")],
    "two grids": [("leaky_relu y 0.1", "i4:0.7:-6"), ("copy 0th", "u8:0.11:31")],
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    "kernel",
    ["", "tma_2x128x64", "halo_16x16x32", "window_64x64", "streamed_by1", "resident_halo_128_by1"],
)
@pytest.mark.parametrize("zero", [0, 99])
def test_maps_of_one_byte_are_a_table(device, monkeypatch, chain, kernel, zero):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    x = channels_last_input(region, 32, (17, 9), f"u8:0.0625:{zero}")
    results = [region.integer_conv(x, 48, "i8:0.5:9", size=(3, 3), pads=(1,) * 4)]
    for program, to in CHAINS[chain]:
        program = program.replace(" y", f" {results[0]}").replace("0th", str(results[-1]))
        results.append(region.map(program, results[0].shape, to))
    region.output(region.map(f"copy {results[-1]}", results[0].shape, "f32"))
    (got,), launches = region.run(device), len(region.kinds())
    monkeypatch.setenv("CONVPACK_WITHOUT", "byte_lookup")
    assert len(region.kinds()) == launches + len(CHAINS[chain])
    assert len(np.unique(got)) > 9
    np.testing.assert_array_equal(got, region.run("cpu")[0])
    np.testing.assert_array_equal(got, region.expected()[0])


@pytest.mark.parametrize(
    "kernel", ["", "tma_2x128x64", "halo_16x16x64", "window_64x64", "resident_halo_64_by1"]
)
@pytest.mark.parametrize("activation", ["relu {}", "leaky_relu {} 0.25"])
@pytest.mark.parametrize(("kind", "zero"), [("i8", -128), ("i8", 9), ("i16", 9)])
def test_a_sum_after_the_activation_needs_no_launch(
    device, monkeypatch, kernel, activation, kind, zero
):
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    region = Region()
    x = channels_last_input(region, 48, (17, 9), f"{kind}:0.125:5")
    y = region.integer_conv(x, 48, f"{kind}:0.5:-8", size=(3, 3), pads=(1,) * 4)
    z = region.map(f"{activation.format(y)} | add %1 {x}", y.shape, f"{kind}:0.25:{zero}")
    region.output(region.transpose(z, 0, 2, 3, 1))
    assert region.kinds() == ["convolution"]
    region.check(device, tolerance=0)


def test_a_result_with_another_reader_has_no_table(device):
    region = Region()
    y = region.integer_conv(region.input(2, 16, 5, 5, dtype="i8:0.0625:3"), 16, "i8:0.25:0")
    gate = region.map(f"clip {y} 0 1", y.shape, "i8:0.0078125:-64")
    product = region.map(f"mul {y} {gate}", y.shape, "i8:0.25:0")
    region.output(region.map(f"add {product} {gate}", y.shape, "f32"))
    region.check(device, tolerance=0)


@pytest.mark.parametrize(("grid", "channels"), [("u8:0.5:3", 64), ("i8:2:0", 40), ("i16:1:0", 48)])
def test_integers_are_resized_bit_for_bit(device, grid, channels):
    region = Region()
    x = channels_last_input(region, channels, (7, 19), grid)
    y = region.resize(x, (14, 38), mode="nearest", to=grid)
    region.output(region.transpose(y, 0, 2, 3, 1))
    region.check(device, tolerance=0)


@pytest.mark.parametrize(
    ("source", "to"), [("i8:0.03:5", "u8:0.06:131"), ("u8:0.045:120", "i4:0.9:1")]
)
def test_large_maps_of_one_byte(device, source, to):
    region = Region()
    x = region.input(67, 131, 104, dtype=source)
    part = region.step("slice", (67, 131, 64), x=x, axis=2, start=24, end=88, step=1)
    for y, program in [(x, "copy {0}"), (part, "mul {0} {0} | sub %1 {0} | neg %2")]:
        region.output(
            region.map(f"copy {region.map(program.format(y), y.shape, to)}", y.shape, "f32")
        )
    region.check(device, tolerance=0)
