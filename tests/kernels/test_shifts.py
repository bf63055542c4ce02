import itertools

import numpy as np
import pytest

from support.cases import check, feeds_of, make_operands, model_of, shift, shift_conv
from support.instances import skip_without_wgmma
from support.sessions import library_session, stock_session

BORDERS = ["zero", "keep", "wrap", "ring"]


def by_runs(length):
    """All 27 neighbours in turn, so that some channels move on several axes at once."""
    return lambda c: tuple(c // length * 5 // 3**axis % 3 - 1 for axis in range(3))


def far(c):
    return c % 5 - 2, 3 * (c % 7) - 9, 127 * (c == 2) - c % 4


def by_definition(x, directions, border, frames, ring, strides, ceil_mode):
    h, w = x.shape[2:]
    sizes = [(size + (s - 1) * ceil_mode) // s for size, s in zip((h, w), strides, strict=True)]
    y = np.zeros((*x.shape[:2], *sizes), x.dtype)
    for i, c, p, q in np.ndindex(y.shape):
        dt, dy, dx = directions(c)
        row, column = p * strides[0], q * strides[1]
        if border == "ring" and not (
            ring[0] <= row < h - ring[0] and ring[1] <= column < w - ring[1]
        ):
            dy = dx = 0
        t, r, s = i % frames + dt, row + dy, column + dx
        if border == "wrap":
            t, r, s = t % frames, r % h, s % w
        if 0 <= t < frames and 0 <= r < h and 0 <= s < w:
            y[i, c, p, q] = x[i - i % frames + t, c, r, s]
        elif border == "keep":
            y[i, c, p, q] = x[i, c, row, column]
    return y


@pytest.mark.parametrize("opset", [9, 19])
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(("strides", "ceil_mode"), [((1, 1), 1), ((2, 3), 1), ((2, 1), 0)])
def test_the_function_and_the_kernel_follow_the_definition(opset, border, strides, ceil_mode):
    fields = {
        "border": border,
        "frames": 3,
        "ring": (1, 2),
        "strides": strides,
        "ceil_mode": ceil_mode,
    }
    for directions in (by_runs(1), far):
        case = shift((6, 12, 5, 7), directions, x_layout="NCHW", y_layout="NCHW", **fields)
        feeds = feeds_of([make_operands(case, np.random.default_rng(0))])
        model = model_of([case.operator], opset=opset)
        expected = by_definition(feeds["0.x"], directions, **fields)
        for session in (stock_session(model), library_session(model, "cpu")):
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


@pytest.mark.parametrize("border", BORDERS)
def test_awkward_sizes_in_every_layout(device, arithmetic, border):
    patterns = [(1, by_runs(1)), (3, by_runs(1)), (19, by_runs(2)), (111, by_runs(13))]
    patterns += [(72, by_runs(8)), (72, by_runs(12)), (16, lambda c: far(c // 8 + 3))]
    patterns += [
        (72, lambda c: (0, c // 8 % 3 - 1, c // 24 - 1)),
        (16, lambda c: (0, 0, 15 + c // 8)),
    ]
    variants = [
        {},
        {"x_layout": "NCHW", "strides": (2, 2)},
        {"y_layout": "NCHW", "strides": (3, 2), "ceil_mode": 0},
    ]
    common = {"border": border, "frames": 2, "ring": (1, 1)}
    cases = []
    for (channels, directions), variant in itertools.product(patterns, variants):
        x = (4, channels, 7, 5)
        cases.append(shift(x, directions, **common, **variant))
        cases.append(shift_conv(x, 19, directions, activation="relu", **common, **variant))
    for x in [(0, 16, 3, 3), (2, 16, 1, 1), (2, 4096, 2, 3)]:
        cases.append(shift(x, by_runs(x[1] // 2), **common))
        cases.append(shift_conv(x, 8, by_runs(x[1] // 2), residual="after", **common))
    # The longest reach of the fast loader, on axes that are longer still.
    reach = {"border": border, "frames": 17, "ring": (15, 15)}
    cases.append(
        shift_conv((17, 24, 33, 34), 8, lambda c: (0, 15 - c // 8 * 15, c // 8 * 15 - 15), **reach)
    )
    cases.append(
        shift_conv((17, 16, 33, 34), 8, lambda c: (0, 15 * (c < 8), -15 * (c > 7)), **reach)
    )
    cases.append(shift_conv((17, 16, 2, 2), 8, lambda c: (15 - c // 8 * 30, 0, 0), **reach))
    check(cases, device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("border", BORDERS)
def test_directions_that_fill_whole_slices(check_kernel, border):
    """Up to the copy engine's reach and past it, and at strides that it can and cannot take."""
    skip_without_wgmma()
    steps = [0, 1, -1, 7, -7, 8, -8]
    variants = [{}, {"strides": (2, 3)}, {"strides": (2, 2), "ceil_mode": 0}, {"strides": (9, 8)}]
    cases = [
        shift_conv(
            (images, 424, *size),
            8,
            lambda c, axis=axis: tuple(steps[c // 64] * (i == axis) for i in range(3)),
            frames=frames,
            border=border,
            ring=(8, 8),
            **variant,
        )
        for axis, (images, frames, size) in enumerate(
            [(18, 9, (3, 2)), (2, 1, (19, 3)), (3, 3, (2, 19))]
        )
        for variant in variants
        if axis > 0 or border != "ring"  # With a ring, only `anyshift` moves in time.
    ]
    check_kernel("tmashift_64x64", cases, "fp16")
