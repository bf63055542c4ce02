import itertools

from support.cases import FULL_EPILOGUE, check, conv

LAYOUTS = [
    {"x_layout": x, "y_layout": y} for x, y in itertools.product(("NCDHW", "NDHWC"), repeat=2)
]


def test_channels_in_every_layout(device, arithmetic):
    shapes = [(3, 19, 1), (16, 24, 1), (19, 8, 1), (16, 16, 2), (16, 16, 16), (5, 10, 5)]
    cases = [
        conv((2, channels, 4, 5, 6), filters, 3, group=group, **layout, **FULL_EPILOGUE)
        for (channels, filters, group), layout in itertools.product(shapes, LAYOUTS)
    ]
    check(cases, device, arithmetic)


def test_windows(device, arithmetic):
    x = (2, 16, 7, 6, 9)
    cases = [
        conv(x, 16, 1),
        conv(x, 16, 1, stride=2),
        conv(x, 16, (3, 1, 1), stride=(2, 1, 1)),
        conv(x, 16, (2, 3, 4), stride=(3, 1, 2), dilation=(2, 1, 2), pads=(0, 2, 1, 3, 0, 1)),
        conv(x, 16, (4, 3, 2), stride=2, auto_pad="SAME_LOWER"),
        conv(x, 16, (17, 1, 1)),
        conv((1, 16, 1, 1, 1), 16, 3),
        conv((1, 16, 5, 1, 3), 16, 3),
        conv((0, 16, 3, 3, 3), 16, 3),
    ]
    check(cases, device, arithmetic)


def test_a_residual_broadcasts_along_any_axis(device, arithmetic):
    x = (2, 8, 3, 4, 5)
    shapes = [(1, 8, 1, 1, 1), (2, 8, 1, 4, 5), (2, 8, 3, 1, 5), (2, 1, 3, 4, 1)]
    cases = [conv(x, 8, 3, stride=1, residual="after", residual_shape=shape) for shape in shapes]
    cases.append(conv((2, 8, 1, 4, 5), 8, 3, residual="before", residual_shape=x))
    check(cases, device, arithmetic)
