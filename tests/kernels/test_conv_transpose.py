import itertools

import pytest

from support.cases import check, conv_transpose

WINDOWS = [
    {"size": 2, "stride": 2},
    {"size": 4, "stride": 2, "pads": 1},
    {"size": 3, "stride": 2, "pads": 1, "output_padding": 1},
    {"size": 3, "pads": (0, 2, 1, 0)},
    {"size": 1, "stride": (2, 3), "output_padding": (1, 2)},
    {"size": (3, 5), "stride": (2, 3), "dilation": 2, "pads": (3, 0, 1, 4)},
    {"size": 6, "stride": 2, "pads": (4, 4, 5, 5)},
]


@pytest.mark.parametrize("window", WINDOWS, ids=range(len(WINDOWS)))
def test_windows(device, arithmetic, window):
    epilogue = {"activation": "relu", "residual": "before", "post_affine": 1}
    cases = [
        conv_transpose((2, 16, 5, 7), 24, **window, **epilogue),
        conv_transpose((2, 3, 5, 7), 19, **window, x_layout="NCHW"),
        conv_transpose((1, 19, 5, 7), 1, **window, y_layout="NCHW", **epilogue),
        conv_transpose((2, 12, 5, 7), 18, **window, group=2),
        conv_transpose((2, 16, 5, 7), 16, **window, group=16, **epilogue),
        conv_transpose((2, 3, 5, 7), 6, **window, group=3),
    ]
    check(cases, device, arithmetic)


def test_awkward_sizes(device, arithmetic):
    cases = [
        conv_transpose((1, channels, 3, 5), filters, 3, stride=2)
        for channels, filters in itertools.product((1, 19, 111), repeat=2)
    ]
    cases += [conv_transpose(x, 8, 3, stride=2, pads=1) for x in [(0, 8, 3, 3), (2, 8, 1, 1)]]
    cases.append(conv_transpose((2, 32, 13), 16, 16, stride=8, pads=4, y_layout="NCW"))
    check(cases, device, arithmetic)
