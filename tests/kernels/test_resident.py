"""The kernel that keeps its filters in shared memory, on halves and on bytes."""

import pytest

from support.cases import FULL_EPILOGUE, conv
from support.instances import skip_without_wgmma
from support.quantized_cases import BYTE_TYPES, EPILOGUE, check_integers, quantized_conv

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("arithmetic", ["fp16", "bf16", *BYTE_TYPES]),
]

AFTER = {"activation": "silu", "alpha": 1.0, "residual": "after"}


@pytest.fixture
def check_layers(check_kernel, arithmetic):
    """A layer has x's shape, with the bytes of a pixel for its channels, and then `conv`'s rest."""
    skip_without_wgmma()

    def run(name, layers):
        if arithmetic in BYTE_TYPES:
            epilogues = [{"x_zero_point": 99}, EPILOGUE, {"x_zero_point": 7, **EPILOGUE}]
            cases = [
                quantized_conv(x, filters, size, **window, **epilogues[i % 3])
                for i, (x, filters, size, window) in enumerate(layers)
            ]
            return check_kernel(name, cases, arithmetic, check_integers)
        cases = [
            conv((n, c // 2, h, w), filters, size, **window, **[{}, FULL_EPILOGUE, AFTER][i % 3])
            for i, ((n, c, h, w), filters, size, window) in enumerate(layers)
        ]
        return check_kernel(name, cases, arithmetic)

    return run


@pytest.mark.parametrize(
    ("tile", "filters"), [("64_by1", 16), ("64_by4", 240), ("128_by1", 80), ("128_by2", 144)]
)
def test_rows(check_layers, tile, filters):
    layers = [((2, pixel, 9, 11), filters, 1, {}) for pixel in (16, 48, 64, 80, 144, 224, 256)]
    layers += [
        ((3, 32, 13, 17), filters, (3, 2), {"stride": 2, "dilation": (1, 2)}),
        ((2, 64, 9, 11), filters, 1, {"stride": (2, 3)}),
        ((2, 32, 23, 19), filters, 3, {}),
        ((1, 16, 1, 1), filters, 1, {}),
    ]
    # Each stage and each patch is used again, without a residual and with one.
    many = [((4000 // filters, 16, 32, 33), filters, 1, {})] * 2
    check_layers(f"resident_{tile}", many + layers)


@pytest.mark.parametrize(("tile", "filters"), [("64_by2", 112), ("128_by1", 80)])
def test_halos(check_layers, tile, filters):
    layers = [((2, pixel, 19, 21), filters, 3, {}) for pixel in (16, 32, 48, 64, 96, 128)]
    layers += [
        ((2, 144, 13, 7), filters, (1, 2), {"dilation": (1, 3), "pads": (0, 1, 3, 0)}),
        ((2, 288, 5, 19), filters, (2, 1), {}),
        ((1, 16, 1, 1), filters, 5, {}),
        ((2, 32, 67, 52), filters, 3, {"stride": 2}),
        ((3, 48, 13, 40), filters, (4, 3), {"stride": (2, 1), "pads": (0, 1, 3, 0)}),
        ((1, 64, 9, 23), filters, (1, 3), {"stride": (1, 2), "dilation": (1, 3)}),
        ((2, 64, 18, 11), 2 * filters, 3, {"stride": 2, "group": 2}),
        ((2, 96, 17, 9), 3 * filters, 3, {"group": 3}),
        ((1, 240, 7, 7), 5 * filters, 3, {"group": 5}),
    ]
    many = [((130, 16, 31, 33), filters, (3, 2), {})] * 2
    check_layers(f"resident_halo_{tile}", many + layers)
