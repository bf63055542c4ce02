import pytest

from support.cases import check, magnify


@pytest.mark.parametrize("sampling", ["nearest", "half_pixel", "align_corners", "asymmetric"])
def test_awkward_sizes(device, arithmetic, sampling):
    cases = [
        magnify(x, factors, sampling, **layout)
        for x in [(2, 16, 5, 7), (1, 19, 1, 3), (0, 8, 2, 2)]
        for factors, layout in [
            ((2, 2), {}),
            ((1, 3), {"x_layout": "NCHW"}),
            ((8, 5), {"y_layout": "NCHW"}),
        ]
    ]
    check(cases, device, arithmetic)
