"""The 8-bit operators, whose results must equal the oracle's."""

import itertools

import pytest

from support.cases import LAYOUTS
from support.opset1.integers import RANGES
from support.opset1.quantized import MOST_DEPTH
from support.quantized_cases import (
    BYTE_TYPES,
    EPILOGUE,
    check_integers,
    integer_shift_conv,
    quantized_conv,
    quantized_pool,
)

pytestmark = pytest.mark.parametrize("arithmetic", BYTE_TYPES)


def awkward_cases():
    shapes = [
        (1, 19, 1),
        (3, 16, 1),
        (19, 3, 1),
        (24, 40, 1),
        (32, 48, 2),
        (19, 19, 19),
        (24, 24, 24),
        (8, 16, 8),
    ]
    cases = [
        quantized_conv(
            (2, channels, 7, 9), filters, size, group=group, x_zero_point=9, **layout, **epilogue
        )
        for channels, filters, group in shapes
        for size, layout, epilogue in zip(
            (1, 3, 3, 3), LAYOUTS, ({}, EPILOGUE, {}, EPILOGUE), strict=True
        )
    ]
    return [
        *cases,
        quantized_conv(
            (1, 16, 11, 13),
            24,
            (4, 2),
            stride=(2, 3),
            dilation=(2, 1),
            pads=(0, 1, 3, 0),
            x_zero_point=5,
        ),
        quantized_conv((2, 16, 41), 8, 5, stride=2, x_zero_point=100),
        quantized_conv((0, 16, 3, 3), 16, 3),
        *(
            quantized_pool((2, c, 9, 11), 3, stride=2, **layout)
            for c in (3, 24, 32)
            for layout in LAYOUTS
        ),
        quantized_pool((2, 16, 5, 4), (5, 4), pads=0),
        *(
            integer_shift_conv(
                (4, channels, 5, 7),
                24,
                directions,
                frames=2,
                border=border,
                strides=(1, 2),
                x_zero_point=9,
                **EPILOGUE,
            )
            for channels, directions in [
                (48, lambda c: (c // 16 - 1, 1, 0)),
                (19, lambda c: (0, c % 3 - 1, c % 2)),
            ]
            for border in ("zero", "keep", "wrap")
        ),
    ]


def test_awkward_sizes_in_every_layout(device, arithmetic):
    check_integers(awkward_cases(), device, arithmetic)


def test_the_functions(arithmetic):
    check_integers(awkward_cases(), "function", arithmetic)


def test_the_extremes(device, arithmetic):
    ends = RANGES[BYTE_TYPES[arithmetic]]
    shapes = [
        ((1, MOST_DEPTH // 4, 2, 2), 2, 1),
        ((1, 128, 5, 5), 3, 1),
        ((1, 3, 9, 9), 7, 1),
        ((1, 16, 9, 9), 7, 16),
    ]
    cases = [
        quantized_conv(
            x,
            16,
            size,
            fill=(value, weight),
            group=group,
            x_zero_point=zero,
            y_zero_point=zero,
            pads=size // 3,
        )
        for x, size, group in shapes
        for value, zero, weight in itertools.product(ends, ends, (-128, 127))
    ]
    check_integers(cases, device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["stem", "stem_small"])
def test_stem(check_kernel, kernel, arithmetic):
    first = {"x_layout": "NCHW", "x_zero_point": 114}
    cases = [
        quantized_conv((2, 3, 37, 45), 64, 7, stride=2, **first),
        quantized_conv((1, 1, 19, 35), 19, 5, dilation=2, **first, **EPILOGUE),
        quantized_conv((2, 4, 20, 18), 32, 3),
    ]
    check_kernel(kernel, cases, arithmetic, check_integers)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["7x14_warps4", "8x16_warps8", "any"])
def test_depthwise(check_kernel, kernel, arithmetic):
    cases = [
        quantized_conv(
            (2, 40, 19, 23), 40, size, stride=stride, group=40, x_zero_point=zero, **epilogue
        )
        for size, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for zero, epilogue in [(0, {}), (127, EPILOGUE)]
    ]
    check_kernel(f"depthwise_{kernel}", cases, arithmetic, check_integers)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", ["8x8", "16x16"])
def test_few_channels(check_kernel, tile, arithmetic):
    cases = [
        quantized_conv((2, channels, 21, 19), 48, 3, stride=stride, x_zero_point=zero, **epilogue)
        for channels, stride in [(16, 1), (32, 2), (32, 1)]
        for zero, epilogue in [(0, {}), (127, EPILOGUE)]
    ]
    check_kernel(f"narrow_{tile}", cases, arithmetic, check_integers)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [7, 4])
def test_depthwise_bytes(check_kernel, rows, arithmetic):
    variants = [
        {},
        {"x_zero_point": 127, "activation": "relu", "y_scale": 0.5, "y_zero_point": 3},
        {"pads": (0, 2, 3, 0)},
    ]
    cases = [
        quantized_conv(x, x[1], 3, stride=stride, group=x[1], **variant)
        for x, stride, variant in itertools.product(
            [(2, 40, 19, 23), (3, 8, 1, 2)], (1, 2), variants
        )
    ]
    check_kernel(f"depthwise_bytes_{rows}", cases, arithmetic, check_integers)


@pytest.mark.gpu
@pytest.mark.parametrize(("groups", "filters"), [(1, 8), (1, 72), (2, 104), (5, 144), (8, 256)])
def test_streamed(check_kernel, groups, filters, arithmetic):
    cases = [
        quantized_conv((2, channels, 9, 11), filters, **epilogue)
        for channels in (8, 24, 64, 72, 128, 136, 256)
        for epilogue in ({}, EPILOGUE)
    ]
    cases += [
        quantized_conv((2, 32, 9, 11), filters, stride=(2, 3), x_zero_point=9),
        quantized_conv((1, 4, 3, 2), filters),
        quantized_conv((2, 4, 37, 45), filters, 7, stride=2, x_zero_point=114),
        quantized_conv((2, 4, 20, 18), filters, 3, pads=(0, 2, 20, 1), x_zero_point=3, **EPILOGUE),
        quantized_conv((2, 4, 20, 18), filters, (15, 2)),
        quantized_conv((110, 8, 32, 33), filters, **EPILOGUE),  # More tiles than blocks.
    ]
    check_kernel(f"streamed_by{groups}", cases, arithmetic, check_integers)


@pytest.mark.gpu
def test_streamed_windows(check_kernel, arithmetic):
    cases = [
        quantized_conv((2, 64, 9, 11), 64, 3, x_zero_point=9, activation="relu"),
        quantized_conv((3, 64, 13, 7), 152, (2, 5), stride=(2, 3), pads=(0, 4, 3, 0)),
        quantized_conv((1, 64, 1, 1), 8, 5, x_zero_point=100),
        quantized_conv((60, 64, 32, 33), 24, (1, 2)),  # More tiles than blocks.
    ]
    check_kernel("streamed_by2", cases, arithmetic, check_integers)
