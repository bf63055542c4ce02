"""The instruction float8, in each kind of kernel that has it compiled in."""

import numpy as np
import pytest

from support.regions import Region

SCALE = 0.013


def block(region, x, end):
    y = region.depthwise(region.conv(x, 48, 1, "relu %0"), 3, "relu %0")
    return region.conv(y, 16, 1, f"add %0 {x} | {end('%1')}")


def before_concat(region, x, end):
    y = region.concat(region.conv(x, 8), region.conv(x, 16, 3))
    return region.map(f"relu {y} | {end('%1')}", y.shape)


def before_product(region, x, end):
    y = region.map(f"relu {x} | float8 %1 {SCALE}", x.shape)
    return region.conv(y, 8, 1, end("%0"))


CASES = {
    "alone": lambda region, x, end: region.conv(x, 64, 3, end("%0")),
    "relu": lambda region, x, end: region.conv(x, 24, 1, f"relu %0 | {end('%1')}"),
    "silu": lambda region, x, end: region.conv(x, 24, 3, f"silu %0 1 | {end('%1')}"),
    "mish": lambda region, x, end: region.depthwise(x, 3, f"mish %0 | {end('%1')}"),
    "residual_after": lambda region, x, end: region.conv(
        x, 16, 1, f"relu %0 | add %1 {x} | {end('%2')}"
    ),
    "bias_after": lambda region, x, end: region.conv(x, 16, 1, f"{end('%0')} | add %1 0.001"),
    "norm": lambda region, x, end: region.norm(x, [1], end("%0")),
    "chain": lambda region, x, end: region.map(f"mul {x} {x} | relu %1 | {end('%2')}", x.shape),
    "block": block,
    "before_concat": before_concat,
    "before_product": before_product,
}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("name", CASES)
def test_few_results_are_a_step_off(device, name, dtype):
    region = Region(dtype)
    x = region.conv(region.input(2, 16, 9, 11), 16)
    region.output(CASES[name](region, x, lambda value: f"float8 {value} {SCALE}"))
    (got,), (want,) = region.run(device), region.expected()
    off = np.abs(got.astype("f4") - want)
    assert (off <= np.abs(want) / 7 + 0.01).all()
    assert (off > 2e-3 * np.abs(want)).mean() < (0.002 if dtype == "f32" else 0.1)


@pytest.mark.parametrize("name", ["alone", "relu", "silu", "mish"])
def test_it_takes_no_launch(name):
    def launches(end):
        region = Region()
        x = region.conv(region.input(2, 16, 9, 11), 16)
        return region.output(CASES[name](region, x, end)).kinds()

    assert launches(lambda value: f"float8 {value} {SCALE}") == launches(
        lambda value: f"copy {value}"
    )
