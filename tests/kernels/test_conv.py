import itertools

import numpy as np
import onnx_ir as ir
import pytest

from support.cases import (
    FULL_EPILOGUE,
    LAYOUTS,
    check,
    conv,
    depthwise,
    feeds_of,
    make_operands,
    model_of,
    pool,
)
from support.instances import skip_without_tf32
from support.sessions import library_session, stock_session

AWKWARD_CHANNELS = (1, 3, 19, 111)


def test_awkward_channels_in_every_layout(device, arithmetic):
    cases = [
        conv((2, channels, 7, 9), filters, size, **layout)
        for channels, filters in itertools.product(AWKWARD_CHANNELS, repeat=2)
        for size, layout in zip((1, 3, 3, 1), LAYOUTS, strict=True)
    ]
    check(cases, device, arithmetic)


def test_windows(device, arithmetic):
    windows = [
        {"size": (1, 7)},
        {"size": (4, 2), "stride": (2, 3), "pads": (0, 1, 3, 0)},
        {"size": 3, "dilation": (2, 3)},
        {"size": 3, "stride": 2, "dilation": 2, "pads": 0},
        {"size": 1, "stride": 2},
        {"size": 1, "pads": (1, 0, 0, 2)},
        {"size": 2, "pads": 5},
        {"size": (11, 13), "pads": 0},
        {"size": (3, 4), "stride": 2, "auto_pad": "SAME_UPPER"},
        {"size": (2, 4), "stride": (3, 2), "auto_pad": "SAME_LOWER"},
    ]
    cases = [conv((2, c, 11, 13), 24, **window) for window in windows for c in (3, 6, 16, 19)]
    cases += [depthwise((2, c, 11, 13), **window) for window in windows for c in (16, 19)]
    check(cases, device, arithmetic)


def test_groups(device, arithmetic):
    shapes = [(32, 32, 2), (32, 24, 4), (12, 18, 3), (57, 6, 3), (128, 128, 32), (16, 144, 2)]
    cases = [
        conv((2, channels, 5, 7), filters, size, group=group, **layout, **FULL_EPILOGUE)
        for channels, filters, group in shapes
        for size, layout in zip((1, 3, 1, 3), LAYOUTS, strict=True)
    ]
    cases += [
        depthwise((2, channels, 9, 5), 3, multiplier, **layout, **FULL_EPILOGUE)
        for channels, multiplier in [(3, 1), (19, 1), (111, 1), (16, 1), (8, 2), (5, 3)]
        for layout in LAYOUTS
    ]
    check(cases, device, arithmetic)


def test_empty_batch_and_single_pixels(device, arithmetic):
    shapes = [
        (0, 16, 5, 5),
        (0, 3, 5, 5),
        (1, 16, 1, 1),
        (3, 19, 1, 1),
        (2, 16, 1, 9),
        (2, 3, 9, 1),
    ]
    cases = [conv(x, 8, size, **layout) for x in shapes for size in (1, 3) for layout in LAYOUTS]
    check(cases + [depthwise(x, 5) for x in shapes], device, arithmetic)


def test_one_dimension(device, arithmetic):
    first = {"x_layout": "NCW", "y_layout": "NCW"}
    cases = [
        conv((2, 16, 41), 24, 5, stride=2, **FULL_EPILOGUE),
        conv((2, 1, 301), 40, 10, stride=5, **first),
        conv((1, 19, 41), 8, 3, dilation=4, pads=(8, 0), **first),
        depthwise((2, 16, 41), 7),
    ]
    check(cases, device, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize("kernel", ["stem", "stem_small"])
def test_stem(check_kernel, kernel, arithmetic):
    first = {"x_layout": "NCHW"}
    cases = [
        conv((2, 3, 37, 45), 64, 7, stride=2, **first, **FULL_EPILOGUE),
        conv((2, 3, 37, 45), 16, 3, stride=2, **first),
        conv((1, 3, 37, 45), 72, 3, activation="relu", post_affine=1),
        conv((1, 2, 1500), 8, 9, stride=3),
        conv((1, 1, 19, 35), 111, 5, dilation=2, **FULL_EPILOGUE),
        conv((1, 4, 40, 72), 96, 4, stride=4, pads=0, y_layout="NCHW"),
        conv((450, 3, 17, 17), 32, 3, **first),  # More tiles than blocks.
    ]
    check_kernel(kernel, cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize(
    ("tile", "most"), [("8x8", 200), ("8x16", 104), ("16x16", 64), ("16x32", 24)]
)
def test_few_channels(check_kernel, tile, most, arithmetic):
    cases = [
        conv((2, channels, 21, 37), filters, **window)
        for channels, filters in [(8, 8), (16 if arithmetic == "tf32" else 24, most), (16, 16)]
        for window in (
            {"size": 3, **FULL_EPILOGUE},
            {"size": 3, "stride": 2, "pads": (0, 1, 2, 0)},
            {"size": (2, 3), "stride": (1, 3), "dilation": (3, 2)},
        )
    ]
    many_tiles = conv((5, 8, 250, 270), 8, 3, activation="relu")
    check_kernel(f"narrow_{tile}", [*cases, many_tiles, conv((2, 16, 301), 8, 5)], arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16"])
def test_narrow_groups(check_kernel, arithmetic):
    cases = [
        conv((2, group * channels, 11, 19), group * filters, group=group, **window)
        for channels, filters, group in [
            (8, 8, 13),
            (16, 8, 3),
            (24, 24, 5),
            (8, 56, 2),
            (64, 32, 2),
        ]
        for window in (
            {"size": 3, **FULL_EPILOGUE},
            {"size": (2, 3), "stride": 2, "dilation": (1, 2), "y_layout": "NCHW"},
        )
    ]
    check_kernel("grouped", [*cases, conv((2, 32, 301), 32, 5, group=2)], arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "kernel"), [(3, "stem"), (64, "window_64x64"), (64, "tma_64x64")]
)
def test_tf32_is_the_default_and_rounds_to_nearest(channels, kernel, monkeypatch):
    skip_without_tf32()
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", kernel)
    case = conv((1, channels, 16, 16), 32, 3)
    operands = make_operands(case, np.random.default_rng(0))
    operands["table"][:] = [[1], [0]]
    feeds = {name: abs(array) for name, array in feeds_of([operands]).items()}
    model = model_of([case.operator])
    (exact,) = stock_session(model).run(None, feeds)
    error = library_session(model, "cuda").run(None, feeds)[0] / exact - 1
    # Cutting the operands off would make every sum of positive terms 7e-4 too small.
    assert 1e-5 < abs(error).max() < 2**-10
    assert abs(error.mean()) < 5e-5


@pytest.mark.gpu
def test_a_batch_beyond_32_bit_offsets():
    """9 x 2^28 elements pass from a convolution to a pool that picks each image's corners."""
    case = conv((9, 8, 2, 2), 1024, activation="relu")
    operands = make_operands(case, np.random.default_rng(0), ir.DataType.FLOAT16)
    (want,) = stock_session(model_of([case.operator])).run(None, feeds_of([operands]))

    corners = operands["x"]
    operands["x"] = np.zeros((9, 512, 512, 8), np.float32)
    operands["x"][:, ::511, ::511] = corners
    picker = pool(case.x, "max", 1, stride=511).operator
    model = model_of([case.operator, picker], ir.DataType.FLOAT16)
    next(node for node in model.graph.node if node.op_type == "WindowPool").input[0] = "0.y"
    del model.graph.output[0], model.graph.input[-1]
    for node in [n for n in model.graph.node if n.output[0] in ("0.y.cast", "1.x.cast")]:
        model.graph.node.remove(node)
    (got,) = library_session(model, "cuda").run(None, feeds_of([operands]))
    np.testing.assert_allclose(got, want, rtol=2**-11, atol=1e-5)
