import itertools

import numpy as np
import onnx_ir as ir
import pytest

from convpack import _library
from support.cases import (
    check,
    conv,
    depthwise,
    feeds_of,
    make_operands,
    model_of,
    pool,
    shift_conv,
)
from support.sessions import library_session, stock_session

AWKWARD_CHANNELS = (1, 3, 19, 111)
LAYOUTS = [{"x_layout": x, "y_layout": y} for x, y in itertools.product(("NCHW", "NHWC"), repeat=2)]
FULL_EPILOGUE = {"activation": "relu", "residual": "before", "post_affine": 1}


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


def gemm_cases(loader):
    """Part tiles on every side, with depths that end inside a slice and on its edge."""
    if loader in ("shift", "anyshift"):
        run = 24 if loader == "shift" else 37

        def directions(c):
            return c // run % 3 - 1, c // run % 5 - 2, c // run % 2

        return [
            shift_conv((4, 584, 9, 7), 136, directions, frames=2, **FULL_EPILOGUE),
            shift_conv((3, 512, 5, 7), 19, directions, frames=3, border="keep", strides=(2, 1)),
        ]
    if loader == "pointwise":
        return [
            conv((3, 584, 9, 11), 136, **FULL_EPILOGUE),
            conv((1, 512, 13, 7), 19, stride=2, y_layout="NCHW"),
            conv((2, 1040, 5, 3), 48, group=2),
        ]
    channels = {"window": 72, "words": 58, "gather": 111}[loader]
    layout = {"x_layout": "NCHW" if loader == "gather" else "NHWC"}
    return [
        conv((3, channels, 9, 11), 136, 3, **layout, **FULL_EPILOGUE),
        conv((1, channels, 13, 7), 19, (4, 4), stride=2, y_layout="NCHW", **layout),
        conv((2, 2 * channels, 5, 3), 48, 3, group=2, dilation=2, **layout),
    ]


ALL_TILES = ("128x128", "128x64", "128x32", "64x64", "64x32", "32x32")
SMALL_TILES = ("64x64", "32x32")
GEMM_INSTANCES = [
    *itertools.product(("fp16", "bf16", "tf32"), ("pointwise", "window", "shift"), ALL_TILES),
    *itertools.product(("fp16", "bf16", "tf32"), ("words", "gather", "anyshift"), SMALL_TILES),
    *itertools.product(("fp32",), ("window", "gather", "anyshift"), SMALL_TILES),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("arithmetic", "loader", "tile"), GEMM_INSTANCES)
def test_every_gemm_instance(check_kernel, arithmetic, loader, tile):
    cases = gemm_cases(loader)
    if loader == "pointwise":
        cases += [conv((2, channels, 9, 11), 40) for channels in (8, 24, 64, 136)]
    check_kernel(f"{loader}_{tile}", cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arithmetic", "loader", "tile", "splits"),
    [(*instance, (2, 4, 8)[i % 3]) for i, instance in enumerate(GEMM_INSTANCES)],
)
def test_every_gemm_instance_split_along_its_depth(check_kernel, arithmetic, loader, tile, splits):
    if _library.describe()["gpus"][0]["capability"] < 90:
        pytest.skip("clusters need compute capability 9.0")
    check_kernel(f"{loader}_{tile}_split{splits}", gemm_cases(loader), arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "tf32"])
def test_stem(check_kernel, arithmetic):
    first = {"x_layout": "NCHW"}
    cases = [
        conv((2, 3, 37, 45), 64, 7, stride=2, **first, **FULL_EPILOGUE),
        conv((2, 3, 37, 45), 16, 3, stride=2, **first),
        conv((1, 1, 19, 35), 111, 5, dilation=2, **FULL_EPILOGUE),
        conv((1, 4, 40, 72), 96, 4, stride=4, pads=0, y_layout="NCHW"),
        conv((90, 3, 25, 17), 32, 3, **first),  # More tiles than blocks.
    ]
    check_kernel("stem", cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("kernel", ["strip", "pixel", "any"])
def test_depthwise_kernels(check_kernel, kernel, arithmetic):
    cases = [
        depthwise(x, size, stride=stride, **rest)
        for size, stride in itertools.product((3, 5, 7), (1, 2, (3, 1)))
        for x, rest in [((2, 24, 9, 13), FULL_EPILOGUE), ((1, 136, 7, 8), {"pads": (0, 2, 1, 0)})]
    ]
    check_kernel(f"depthwise_{kernel}", cases, arithmetic)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [3, 64])
def test_tf32_is_the_default_and_rounds_to_nearest(channels):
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
