"""Norms, element by element against NumPy in fp64."""

import numpy as np
import pytest

from support.regions import TOLERANCES, Region

dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def normalized(x, axes, measure="deviation", groups=None, epsilon=1e-5):
    if groups:
        parts = np.split(x, groups, 1)
        return np.concatenate([normalized(part, [1, *axes], measure) for part in parts], 1)
    axes = tuple(axes)
    if measure == "l2":
        return x / np.maximum(np.sqrt((x * x).sum(axes, keepdims=True)), epsilon)
    x = x - x.mean(axes, keepdims=True) * (measure == "deviation")
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


def channels_last(region, *shape, **values):
    x, array = region.known(shape[0], *shape[2:], shape[1], **values)
    order = (0, len(shape) - 1, *range(1, len(shape) - 1))
    return region.transpose(x, *order), array.transpose(order)


@dtypes
@pytest.mark.parametrize("measure", ["deviation", "rms", "l2"])
def test_rows_of_any_length(device, dtype, measure):
    region, expected = Region(dtype), []
    for length in (1, 7, 32, 96, 111, 384, 768, 1000, 2048, 2049, 5120):
        x, array = region.known(3, 7, length, mean=0.5)
        scale, bias = region.constant(length), region.constant(length)
        region.output(region.norm(x, [2], f"affine %0 {scale} {bias}", measure))
        expected.append(
            normalized(array, [2], measure) * region.constants[-2] + region.constants[-1]
        )
    region.assert_close(region.run(device), expected=expected)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [24, 32, 96, 160, 256, 384])
def test_many_short_rows(length):
    region = Region("f16")
    x, array = region.known(50_001, length)
    region.output(region.norm(x, [1], f"add %0 {x}"))
    region.assert_close(region.run("cuda"), expected=[normalized(array, [1]) + array])


@dtypes
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 64, 9, 7), 32),
        ((3, 19, 5, 7), 19),
        ((1, 30, 47, 53), 3),
        ((2, 320, 11), 32),
        ((2, 8, 3, 4, 5), 1),
        ((5, 48), 4),
        ((3, 330, 13, 14), 1),
        ((2, 2040, 3, 1), 1),
        ((2, 61, 56, 55), 1),
        # Too large for one launch.
        ((2, 32, 130, 131), 8),
        ((1, 30, 97, 101), 10),
        ((2, 330, 3, 7), 2),
        ((1, 40, 130, 131), 1),
    ],
)
def test_groups_with_an_activation_and_a_residual(device, dtype, shape, groups):
    region, expected, axes = Region(dtype), [], range(2, len(shape))
    for x, array in (region.known(*shape), channels_last(region, *shape)):
        scale = region.constant(shape[1], *[1] * len(axes))
        region.output(region.norm(x, axes, f"mul %0 {scale} | relu %1 | add %2 {x}", groups=groups))
        y = normalized(array, axes, groups=groups) * region.constants[-1]
        expected.append(np.maximum(y, 0) + array)
    region.assert_close(region.run(device), expected=expected)


@dtypes
@pytest.mark.parametrize("measure", ["deviation", "rms", "l2"])
def test_any_axes_in_any_layout(device, dtype, measure):
    region, expected, shape = Region(dtype), [], (2, 12, 15, 13)
    for x, array in (region.known(*shape), channels_last(region, *shape)):
        for axes in ([0], [1], [2], [3], [2, 3], [1, 2, 3], [0, 2], [3, 1], [0, 1, 2, 3]):
            region.output(region.norm(x, axes, "tanh %0", measure))
            expected.append(np.tanh(normalized(array, axes, measure)))
        region.output(region.norm(x, [3], "", measure, groups=3))
        expected.append(normalized(array, [3], measure, 3))
    region.assert_close(region.run(device), expected=expected)


@pytest.mark.parametrize("axes", [[1], [2, 3], [1, 2, 3]])
@pytest.mark.parametrize("height", [9, 90])
def test_a_large_mean_costs_no_digits(device, axes, height):
    region = Region("f16")
    x, array = channels_last(region, 2, 64, height, 100, mean=3000, dtype="f32")
    region.output(region.norm(x, axes))
    region.assert_close(region.run(device), expected=[normalized(array, axes)])


def test_a_norm_between_layers_copies_nothing():
    region = Region()
    x = region.conv(region.input(2, 3, 12, 12), 32, 3)
    x = region.conv(region.norm(x, [2, 3], "silu %0 1", groups=8), 32, 3)
    x = region.matmul(region.norm(region.transpose(x, 0, 2, 3, 1), [3], measure="rms"), 16)
    assert region.output(x).kinds() == ["convolution", "standardize"] * 2 + ["convolution"]
