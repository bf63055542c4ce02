"""The operators that stand for several layers, with whichever kernel the cost model picks."""

import pytest

from support.cases import FULL_EPILOGUE, check, fully_connected
from support.instances import skip_without_wgmma
from support.merged_cases import (
    HALF_TYPES,
    concat_conv,
    conv_max_pool,
    gated_conv,
    norm_conv,
    one_of_each,
    squeeze_excite,
)

half_types = pytest.mark.parametrize("arithmetic", HALF_TYPES)


@half_types
def test_one_of_each(device, arithmetic):
    check(one_of_each(2, 5, 7, **FULL_EPILOGUE) + one_of_each(1, 1, 1), device, arithmetic)


@half_types
def test_prepared_inputs(device, arithmetic):
    cases = [
        norm_conv((2, 3, 5), (8,) * 64, 19, y_layout="NCHW", residual="after"),
        norm_conv((2, 3, 5), (8,), 8),
        norm_conv((0, 3, 5), (8, 16), 8),
        concat_conv((2, 1, 5), (8, 8, 40), 111, last_strides=(3, 2)),
        concat_conv((2, 4, 5), (64, 64), 16, residual="before", residual_shape=(2, 16, 1, 1)),
        gated_conv((5, 8, 3, 3), 3, y_layout="NCHW"),
    ]
    check(cases, device, arithmetic)


@half_types
def test_squeeze_excite(device, arithmetic):
    hard = {"squeeze_activation": "relu", "activation": "hard_sigmoid", "alpha": 0.2, "beta": 0.5}
    cases = [
        squeeze_excite((1, 8, 67, 71), 1),
        squeeze_excite((3, 72, 9, 11), 19, y_layout="NCHW", **hard),
        squeeze_excite((2, 4096, 1, 3), 40),
        squeeze_excite((1, 16, 2, 2), 4096),
        # The batch decides how many blocks share an image.
        *(squeeze_excite((n, 40, 5, 3), 10) for n in (20, 50, 300)),
    ]
    check(cases, device, arithmetic)


def stem_cases():
    first = {"x_layout": "NCHW"}
    return [
        conv_max_pool((2, 3, 61, 75), 64, 7, stride=2, activation="relu", **first),
        conv_max_pool((1, 1, 19, 35), 104, 3, pool=2, pool_pads=0, post_affine=1),
        conv_max_pool((1, 4, 90, 72), 8, 8, 4, 4, (3, 0, 1, 2), stride=4, **first),
        conv_max_pool((1, 2, 9, 12), 24, 3, (1, 3), (3, 1), 0, stride=2, auto_pad="SAME_LOWER"),
        conv_max_pool((300, 3, 9, 17), 16, 3, **first),  # More tiles than blocks.
    ]


@half_types
def test_conv_max_pool(device, arithmetic):
    check(stem_cases(), device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["stem", "stem_small"])
def test_conv_max_pool_with_each_tile(check_kernel, kernel):
    check_kernel(kernel, stem_cases(), "fp16")


@pytest.mark.gpu
def test_conv_max_pool_on_warpgroups(check_kernel):
    skip_without_wgmma()
    cases = [
        conv_max_pool((2, 3, 61, 275), 72, 7, stride=2, activation="relu", x_layout="NCHW"),
        conv_max_pool((1, 4, 33, 35), 16, 7, pool_pads=(0, 2, 1, 2), stride=2, pads=0),
        conv_max_pool((300, 3, 9, 17), 16, 3, pool_pads=(2, 0, 2, 0), stride=2),
    ]
    check_kernel("pooled_stem", cases, "fp16")


def test_fully_connected(device, arithmetic):
    cases = [
        fully_connected((n, channels), filters, **FULL_EPILOGUE)
        for n, channels, filters in [
            (1, 1280, 1000),
            (67, 72, 19),
            (3, 19, 8),
            (0, 8, 8),
            (2, 1, 1),
        ]
    ]
    check(cases, device, arithmetic)
