"""The operators for 4, 8 and 16 bits, whose results must equal the oracle's."""

import itertools

import pytest

from support.cases import LAYOUTS
from support.opset1.integers import RANGES
from support.quantized_cases import (
    EPILOGUE,
    INTEGER_TYPES,
    check_integers,
    dequantize,
    elementwise,
    integer_pool,
    integer_transpose,
    quantize,
    quantized_conv,
)

pytestmark = pytest.mark.parametrize("arithmetic", INTEGER_TYPES)


def weight_widths(arithmetic):
    return [16] if "16" in arithmetic else [4, 8]


def layouts_of(arithmetic):
    return [each for each in LAYOUTS if each["y_layout"] == "NHWC" or "4" not in arithmetic]


def convolutions(arithmetic):
    odd = 0 if "4" in arithmetic else 1  # Of the filters.
    shapes = [
        (3, 18 + odd, 1),
        (32, 72, 1),
        (19, 2 + odd, 1),
        (32, 16, 2),
        (6, 6, 2),
        (18 + odd, 18 + odd, 18 + odd),
        (3, 6, 3),
    ]
    cases = [
        quantized_conv(
            (2, channels, 7, 9),
            filters,
            size,
            group=group,
            weight_bits=bits,
            x_zero_point=6,
            **layout,
            **epilogue,
        )
        for (channels, filters, group), bits in itertools.product(shapes, weight_widths(arithmetic))
        for layout, size, epilogue in zip(
            layouts_of(arithmetic), (3, 1, 3, 1), (EPILOGUE, {}, {}, EPILOGUE), strict=False
        )
    ]
    bits = weight_widths(arithmetic)[0]
    cases.append(
        quantized_conv((2, 16, 41), 8, 5, stride=2, dilation=3, weight_bits=bits, x_zero_point=7)
    )
    cases += [
        quantized_conv(
            (2, channels, 5, 6),
            19,
            3,
            to_float=True,
            group=group,
            weight_bits=bits,
            x_zero_point=2,
            activation="relu",
            **layout,
        )
        for (channels, group), layout in itertools.product([(16, 1), (19, 19)], LAYOUTS[::3])
    ]
    windows = [
        {"size": 4, "stride": 2, "pads": 1},
        {"size": 1, "stride": (2, 3), "output_padding": (1, 2)},
        {"size": (3, 5), "stride": (2, 3), "dilation": 2, "pads": (3, 0, 1, 4)},
    ]
    cases += [
        integer_transpose(
            (2, channels, 5, 7),
            filters,
            group=group,
            weight_bits=max(bits, 8),
            x_zero_point=zero,
            **window,
            **epilogue,
        )
        for (channels, filters, group), window in itertools.product(
            [(16, 32, 1), (3, 6, 1), (16, 16, 16), (12, 4, 2)], windows
        )
        for zero, epilogue in [(0, {}), (5, EPILOGUE)]
    ]
    return cases


def others(arithmetic):
    cases = [dequantize((2, 3, 5, 7), **layout) for layout in LAYOUTS] + [
        quantize((3, 6)),
        dequantize((3, 5)),
    ]
    for channels, layout in itertools.product(
        (6, 24) if "4" in arithmetic else (3, 24), layouts_of(arithmetic)
    ):
        x = (2, channels, 8, 16)
        cases += [
            quantize(x, **layout),
            quantize((2, 3, 5, 7), extra_channels=1, **layout),
            elementwise(x, "none", activation="relu", **layout),
            elementwise(x, "add", **layout),
            elementwise(x, "multiply", residual_shape=(2, channels, 1, 1), **layout),
            integer_pool(x, "max", 3, stride=2, ceil_mode=1, **layout),
            integer_pool(x, "average", 2, pads=1, **layout),
            integer_pool(x, "average", 2, pads=1, count_include_pad=1, **layout),
            integer_pool(x, "average", **layout),
            integer_pool((2, channels, 37, 41), "max", **layout),
        ]
    return cases


def test_convolutions(device, arithmetic):
    check_integers(convolutions(arithmetic), device, arithmetic)


def test_what_lies_between_them(device, arithmetic):
    check_integers(others(arithmetic), device, arithmetic)


def test_the_functions(arithmetic):
    """They sum in fp32, which 16-bit products outgrow. The rewriter's tests hold those."""
    exact = [] if "16" in arithmetic else convolutions(arithmetic)
    check_integers(exact + others(arithmetic), "function", arithmetic)


def test_the_extremes(device, arithmetic):
    ends = RANGES[INTEGER_TYPES[arithmetic]]
    cases = [
        quantized_conv(
            x,
            16,
            size,
            fill=(value, weight),
            group=group,
            weight_bits=bits,
            x_zero_point=zero,
            y_zero_point=zero,
            pads=size // 3,
        )
        for x, size, group in [
            ((1, 2**14, 2, 2), 2, 1),
            ((1, 19, 5, 5), 3, 1),
            ((1, 16, 9, 9), 7, 16),
        ]
        for bits in weight_widths(arithmetic)
        for value, zero, weight in itertools.product(
            ends, ends, (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        )
    ]
    check_integers(cases, device, arithmetic)


def test_what_a_type_cannot_do_is_refused(arithmetic):
    wrong = quantized_conv(
        (1, 8, 3, 3),
        8,
        weight_bits=weight_widths(arithmetic)[0],
        y_layout="NCHW",
        y_zero_point=2**16,
    )
    with pytest.raises(
        Exception, match="must be channels-last" if "4" in arithmetic else "'y_zero_point' holds"
    ):
        check_integers([wrong], "cpu", arithmetic)
