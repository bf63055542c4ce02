"""Each depthwise kernel by name, and the operators that add 1x1 layers to it."""

import itertools

import pytest

from convpack import _library
from support.cases import FULL_EPILOGUE, check, depthwise
from support.merged_cases import HALF_TYPES, expanded_depthwise, inverted_residual, separable_conv

WINDOWS = [{"size": size, "stride": stride} for size in (3, 5) for stride in (1, 2)]
LOPSIDED = {"pads": (0, 2, 1, 0)}

# Rows, columns and warps.
TILES = [
    (7, 7, 4),
    (4, 14, 4),
    (7, 14, 4),
    (7, 14, 8),
    (14, 14, 4),
    (14, 14, 8),
    (8, 28, 8),
    (14, 28, 8),
]
TILES += [
    (4, 8, 4),
    (8, 8, 4),
    (8, 8, 8),
    (8, 16, 4),
    (8, 16, 8),
    (16, 16, 8),
    (4, 4, 4),
    (2, 4, 4),
]


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("kernel", ["strip", "pixel", "any"])
def test_direct_kernels(check_kernel, kernel, arithmetic):
    cases = [
        depthwise(x, size, stride=stride, **rest)
        for size, stride in itertools.product((3, 5, 7), (1, 2, (3, 1)))
        for x, rest in [((2, 24, 9, 13), FULL_EPILOGUE), ((1, 136, 7, 8), LOPSIDED)]
    ]
    check_kernel(f"depthwise_{kernel}", cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "arithmetic"), list(zip(TILES, itertools.cycle(HALF_TYPES))), ids=str
)
def test_every_tile(check_kernel, tile, arithmetic):
    rows, columns, warps = tile
    x = (2, 24, 19, 37)
    cases = [
        depthwise((2, 40, 19, 37), **window, **FULL_EPILOGUE) for window in [*WINDOWS, {"size": 7}]
    ]
    cases += [expanded_depthwise((1, 8, 19, 37), 72, **window, **LOPSIDED) for window in WINDOWS]
    if rows * columns <= 32 * warps:
        cases += [inverted_residual(x, 72, 24, **window, **FULL_EPILOGUE) for window in WINDOWS]
        cases += [separable_conv((1, 40, 19, 37), 32, **window, **LOPSIDED) for window in WINDOWS]
    check_kernel("depthwise_{}x{}_warps{}".format(*tile), cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 4, 8])
def test_chunks_to_a_block_and_blocks_to_a_tile(check_kernel, count):
    cases = [
        expanded_depthwise((2, 56, 9, 13), 296, **window, residual="after") for window in WINDOWS
    ]
    if _library.device()["largest_cluster"] >= count:
        cases += [
            inverted_residual((2, 24, 9, 13), 296, 24, **window, residual="after")
            for window in WINDOWS
        ]
        cases += [separable_conv((1, 256, 9, 13), 32, 3)]
    check_kernel(f"depthwise_7x7_warps4_by{count}", cases, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", HALF_TYPES)
@pytest.mark.parametrize("rows", [2, 4, 6, 8, 16])
@pytest.mark.parametrize(("hidden", "warps"), [(8, 1), (72, 3), (72, 5), (128, 8)])
def test_rolling(check_kernel, hidden, warps, rows, arithmetic):
    """The widths give strips of both 7 and 8 pixels."""
    cases = []
    for window, width in itertools.product(WINDOWS, (27, 31)):
        narrow, wide = (3, 24, 25, width), (3, hidden, 25, width)
        # The others would not fit in shared memory.
        if rows * hidden <= 4 * 72:
            cases += [depthwise(wide, **window, **FULL_EPILOGUE)]
            cases += [separable_conv(wide, 32, **window, **LOPSIDED)]
        if rows <= 8:
            cases += [inverted_residual(narrow, hidden, 24, **window, **FULL_EPILOGUE)]
        cases += [expanded_depthwise(narrow, hidden, **window, **LOPSIDED)]
    check_kernel(f"depthwise_rolling_{rows}_by{warps}", cases, arithmetic)


@pytest.mark.parametrize("arithmetic", HALF_TYPES)
def test_blocks_at_their_limits(device, arithmetic):
    cases = [
        inverted_residual((1, 192, 23, 21), 40, 32, 5, stride=2),
        inverted_residual((3, 8, 1, 1), 8, 8, 5, **FULL_EPILOGUE),
        inverted_residual((0, 8, 4, 4), 8, 8, 3),
        expanded_depthwise((1, 16, 3, 2), 16, 3, pads=9),
        expanded_depthwise((2, 16, 8, 10), 48, 3, stride=2, auto_pad="SAME_UPPER"),
        separable_conv((2, 200, 6, 5), 8, 3, residual="before", residual_shape=(1, 8, 1, 5)),
    ]
    check(cases, device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", HALF_TYPES)
def test_large_filters(check_kernel, arithmetic):
    cases = [
        depthwise(x, size, **rest)
        for size in (5, 9, 13, 25, 31, (3, 41), (29, 1))
        for x, rest in [((2, 16, 37, 45), FULL_EPILOGUE), ((1, 8, 7, 14), {})]
    ]
    check_kernel(
        "depthwise_banded", [*cases, depthwise((1, 8, 20, 21), 10, **LOPSIDED)], arithmetic
    )
