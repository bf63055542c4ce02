import pytest

from support.cases import check, global_pool, pool

WINDOWS = [
    {"size": 3, "stride": 2},
    {"size": 2, "stride": 2, "pads": 0},
    {"size": 2, "stride": 2, "pads": 0, "ceil_mode": 1},
    {"size": 3, "stride": 2, "ceil_mode": 1},
    {"size": 2, "stride": 3, "pads": 1, "ceil_mode": 1},
    {"size": (3, 5), "stride": (3, 1), "pads": (2, 0, 1, 3)},
    {"size": 3, "dilation": 2, "pads": 1},
    {"size": (9, 10), "pads": 0},
    {"size": 3, "pads": (0, 2, 1, 0)},
    {"size": 5, "pads": (4, 0, 2, 3)},
    {"size": (2, 3), "stride": 2, "auto_pad": "SAME_UPPER"},
    {"size": (2, 3), "stride": 2, "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize(("reduction", "count_pad"), [("max", 0), ("average", 0), ("average", 1)])
def test_windows(device, arithmetic, reduction, count_pad):
    cases = [
        pool((2, channels, 9, 10), reduction, **window, count_include_pad=count_pad, **layout)
        for window in WINDOWS
        for channels, layout in [(16, {}), (19, {"y_layout": "NCHW"}), (3, {"x_layout": "NCHW"})]
    ]
    cases += [
        pool((2, 8, 2, 8), reduction, (3, 2), stride=(3, 2), pads=0, count_include_pad=count_pad),
        pool((0, 8, 5, 5), reduction, 3),
        pool((2, 111, 21), reduction, 4, stride=3),
    ]
    check(cases, device, arithmetic)


@pytest.mark.parametrize("reduction", ["max", "average"])
def test_whole_images(device, arithmetic, reduction):
    shapes = [(2, c, 7, 5) for c in (1, 3, 19, 111, 136)]
    shapes += [(0, 8, 3, 3), (3, 16, 1, 1), (1, 24, 67, 59), (150, 136, 3, 3)]
    layouts = [{}, {"x_layout": "NCHW", "y_layout": "NCHW"}, {"y_layout": "NC"}]
    cases = [global_pool(x, reduction, **layout) for x in shapes for layout in layouts]
    check([*cases, global_pool((2, 16, 41), reduction)], device, arithmetic)
