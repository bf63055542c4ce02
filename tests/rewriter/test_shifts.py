import numpy as np
import onnx
import pytest

import convpack
from support.graphs import Graph, ints, outline, rewritten, steps

END = 2**63 - 1
FIXED, OPEN = [4, 18, 6, 7], ["n", 18, "h", "w"]
SIZES = [{"x": shape} for shape in [(4, 18, 6, 7), (8, 18, 1, 2), (4, 18, 40, 3)]]


def cut(g, x, axis, start, end=END, step=1):
    bounds = [ints(n) if isinstance(n, int) else n for n in (start, end)]
    return g.Slice(x, *bounds, ints(axis), ints(step))


def pad(g, x, axis, before, after, rank=4, fill=0.0, **attributes):
    pads = np.zeros((2, rank), np.int64)
    pads[:, axis] = before, after
    return g.Pad(x, pads.ravel(), fill, **attributes)


def size(g, x, axis):
    return g.Shape(x, start=axis, end=axis + 1)


def halves(g, x, first, second, axis=1):
    return g.Concat(first(cut(g, x, axis, 0, 7)), second(cut(g, x, axis, 7)), axis=axis)


def by_padding(g, x):
    return halves(
        g,
        x,
        lambda a: cut(g, pad(g, a, 2, 0, 2), 2, 2),
        lambda b: cut(g, pad(g, b, 3, 1, 0), 3, 0, size(g, x, 3)),
    )


def by_cropping(g, x):
    return halves(g, x, lambda a: pad(g, a, 2, -1, 1), lambda b: b)


def by_rolling(g, x):
    return halves(
        g, x, lambda a: g.Concat(cut(g, a, 3, -1), cut(g, a, 3, 0, -1), axis=3), lambda b: b
    )


def by_gathering(g, x):
    height = g.Squeeze(size(g, x, 2))
    return g.Gather(
        x, g.Mod(g.Add(g.Range(np.array(0), height, np.array(1)), np.array(2)), height), axis=2
    )


def by_keeping(g, x):
    return g.Concat(cut(g, x, 2, 0, 1), cut(g, x, 2, 0, -1), axis=2)


def in_clips(shift):
    def spelling(g, x):
        clips = g.Reshape(x, g.Concat(ints(-1, 4), g.Shape(x, start=1), axis=0))
        return g.Reshape(halves(g, clips, lambda a: shift(g, a), lambda b: b, axis=2), g.Shape(x))

    return spelling


def by_scattering(g, a):
    zeros = g.ConstantOfShape(g.Shape(a))
    frames_first = [g.Transpose(x, perm=[1, 0, 2, 3, 4]) for x in (zeros, cut(g, a, 1, 0, -1))]
    moved = g.ScatterND(frames_first[0], ints(1, 2, 3).reshape(3, 1), frames_first[1])
    return g.Transpose(moved, perm=[1, 0, 2, 3, 4])


def zeros_by(make):
    return lambda g, a: g.Concat(cut(g, a, 1, 1), make(g, cut(g, a, 1, 0, 1)), axis=1)


LATER = [7, 1, 0, 0, 11, 0, 0, 0]
SPELLINGS = {
    "pad and slice": (by_padding, "zero", [7, 0, 2, 0, 11, 0, 0, -1]),
    "negative pad": (by_cropping, "zero", [7, 0, 1, 0, 11, 0, 0, 0]),
    "roll": (by_rolling, "wrap", [7, 0, 0, -1, 11, 0, 0, 0]),
    "gather": (by_gathering, "wrap", [18, 0, 2, 0]),
    "keep": (by_keeping, "keep", [18, 0, -1, 0]),
    "scatter": (in_clips(by_scattering), "zero", [7, -1, 0, 0, 11, 0, 0, 0]),
    "x - x": (in_clips(zeros_by(lambda g, z: g.Sub(z, z))), "zero", LATER),
    "x * 0": (in_clips(zeros_by(lambda g, z: g.Mul(z, 0.0))), "zero", LATER),
    "roll in time": (in_clips(zeros_by(lambda g, z: z)), "wrap", LATER),
}


@pytest.mark.parametrize("shape", [FIXED, OPEN], ids=["fixed", "open"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name, shape):
    spelling, border, shifts = SPELLINGS[name]
    g = Graph(x=shape)
    model = g.model(g.Relu(g.conv(spelling(g, "x"), 18, 5, 1, strides=[2, 1])))
    result = rewritten(model, *SIZES[: 1 if shape is FIXED else None], device=device)
    assert outline(result) == ["shift", "conv relu"]
    assert (steps(result)[0]["border"], list(steps(result)[0]["shifts"])) == (border, shifts)
    assert len(result.graph.initializer) == 1, "an index constant was left behind"


def differs_past_100(g, x):
    zero = g.Mul(cut(g, x, 3, 0, 1), 0.0)
    return g.Concat(cut(g, x, 3, 1, 100), zero, cut(g, x, 3, 100), axis=3)


def differs_by_arithmetic(g, x):
    offset = g.Add(g.Div(size(g, x, 3), ints(300)), ints(1))
    return cut(g, pad(g, x, 3, 0, 9), 3, offset, g.Add(size(g, x, 3), offset))


NEAR_MISSES = {
    "flip": lambda g, x: cut(g, x, 3, -1, -END, -1),
    "reflection": lambda g, x: cut(g, pad(g, x, 3, 0, 1, mode="reflect"), 3, 1),
    "fill of one": lambda g, x: cut(g, pad(g, x, 3, 0, 1, fill=1.0), 3, 1),
    "fixed end": lambda g, x: cut(g, pad(g, x, 3, 1, 0), 3, 0, 50),
    "seam at 100": differs_past_100,
    "offset that grows": differs_by_arithmetic,
    "short roll": lambda g, x: g.Concat(cut(g, x, 3, 3), cut(g, x, 3, 0, 3), axis=3),
    "channel shift": lambda g, x: cut(g, pad(g, x, 1, 0, 1), 1, 1),
    "mixed borders": lambda g, x: by_cropping(g, by_rolling(g, x)),
    "cache": lambda g, x: g.Concat(cut(g, g.Tanh(x), 3, 0, 1), cut(g, x, 3, 0, -1), axis=3),
    "another's size": lambda g, x: cut(g, pad(g, x, 3, 1, 0), 3, 0, size(g, "other", 0)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_not_taken_for_one_shift(name):
    g = Graph(x=["n", 18, 3, "w"], other=["k"])
    model = g.model(g.conv(NEAR_MISSES[name](g, "x"), 18, 5, 1))
    feeds = [{"x": (1, 18, 3, width), "other": (5,)} for width in (2, 7, 333)]
    assert outline(rewritten(model, *feeds, verify=False)) != ["shift", "conv"]


def test_an_offset_that_depends_on_two_sizes():
    g = Graph(x=[1, 8, "h", "w"])
    is_small = g.Less(g.Min(size(g, "x", 2), size(g, "x", 3)), ints(100))
    by = g.Where(is_small, ints(2), ints(4))
    model = g.model(g.conv(g.Concat(cut(g, "x", 2, by), cut(g, "x", 2, 0, by), axis=2), 8, 8, 1))
    result = rewritten(model, {"x": (1, 8, 120, 120)}, {"x": (1, 8, 9, 120)}, verify=False)
    assert "shift" not in outline(result)


def test_a_ring():
    g = Graph(x=FIXED)
    inner = cut(g, cut(g, "x", 2, 2), 3, 0, -2)
    rows = cut(g, "x", 2, 1, -1)
    rows = g.Concat(cut(g, rows, 3, 0, 1), inner, cut(g, rows, 3, -1), axis=3)
    y = g.Concat(cut(g, "x", 2, 0, 1), rows, cut(g, "x", 2, -1), axis=2)
    (step,) = steps(rewritten(g.model(y)))
    assert (step["border"], step["ring"]) == ("ring", (1, 1))


def test_bounds_from_the_models_input_several_layers_earlier():
    g = Graph(x=["n", 3, "h", "w"])
    y, width = "x", size(g, "x", 3)
    for channels in (3, 8):
        y = g.Relu(g.conv(y, channels, 8, strides=[2, 2]))
        width = g.Div(g.Add(width, ints(1)), ints(2))
        y = g.Add(y, g.conv(cut(g, pad(g, y, 3, 1, 0), 3, 0, width), 8, 8, 1))
    result = rewritten(g.model(y), *({"x": (2, 3, 9, w)} for w in (1, 10, 23)))
    assert outline(result) == ["conv relu", "shift", "conv add"] * 2


@pytest.mark.parametrize("transposed", [False, True])
def test_before_a_matmul(device, transposed):
    g = Graph(20, x=FIXED)
    y = g.Transpose(by_keeping(g, "x"), perm=[0, 2, 3, 1]) if transposed else by_keeping(g, "x")
    depth = 18 if transposed else 7
    y = g.Gelu(g.Add(g.MatMul(y, g.normal(depth, 5)), g.normal(5)))
    result = rewritten(g.model(y), device=device)
    assert outline(result) == ["shift", *["transpose"] * transposed, "matmul gelu"]


def test_channels_last_before_a_matmul(device):
    g = Graph(20, x=[2, 6, 7, 18])
    y = halves(g, "x", lambda a: pad(g, a, 1, -1, 1), lambda b: pad(g, b, 2, 1, -1), axis=3)
    y = g.Add(g.Gelu(g.Add(g.MatMul(y, g.normal(18, 18)), g.normal(18))), "x")
    result = rewritten(g.model(y), device=device)
    assert outline(result) == ["transpose", "shift", "transpose", "matmul gelu add"]


def test_without_a_1x1_after_it(device):
    g = Graph(x=FIXED)
    y = by_rolling(g, g.conv("x", 18, 18, 1))
    model = g.model(g.conv(y, 18, 8), g.conv(y, 18, 8, 1))
    assert outline(rewritten(model, device=device)) == ["conv", "shift", "conv", "conv"]
    assert convpack.rewrite(model)[1].fused[1].operator == "Shift"


def one_hot(channels, value=1.0):
    weights = np.zeros((channels, 9))
    weights[range(channels), np.arange(channels) % 9] = value
    return weights.reshape(channels, 1, 3, 3)


@pytest.mark.parametrize(
    "attributes",
    [{"pads": [1] * 4, "strides": [2, 1]}, {"pads": [0, 1, 4, 3], "dilations": [2, 2]}],
)
def test_one_hot_depthwise(attributes):
    g = Graph(x=FIXED)
    y = g.conv(g.Conv("x", one_hot(18), group=18, **attributes), 18, 8, 1, strides=[2, 2])
    assert outline(rewritten(g.model(y))) == ["shift", "conv"]


@pytest.mark.parametrize(("value", "bias", "pads"), [(2.0, 0.0, 1), (1.0, 1.0, 1), (1.0, 0.0, 0)])
def test_other_depthwise_filters_are_no_shift(value, bias, pads):
    g = Graph(x=FIXED)
    y = g.Conv("x", one_hot(18, value), np.full(18, bias), group=18, pads=[pads] * 4)
    assert outline(rewritten(g.model(y))) == ["conv"]


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_interleaved_directions(device, precision):
    g = Graph(x=FIXED)
    y = g.Mul(g.Sigmoid(g.conv("x", 18, 60, 1)), 3.0)
    model = g.model(g.conv(g.Conv(y, one_hot(60), group=60, pads=[1] * 4), 60, 8, 1))
    tolerance = 1e-5 if precision == "keep" else 4e-3
    result = rewritten(model, device=device, precision=precision, tolerance=tolerance)
    assert outline(result) == ["conv sigmoid mul", "shift", "conv"]


def test_the_report_names_the_shift_and_skip_leaves_it():
    g = Graph(x=FIXED)
    model = g.model(
        g.conv(g.Pad("x", ints(0, 0, -1, 0, 0, 0, 1, 0), name="move"), 18, 8, 1, name="mix")
    )
    (fused,) = convpack.rewrite(model)[1].fused
    assert (fused.name, fused.operator, fused.replaced) == ("mix", "ShiftConv", ("Pad", "Conv"))
    assert outline(rewritten(model, skip=["move"])) == ["Pad", "conv"]
    assert outline(rewritten(model, skip=["mix"])) == ["shift", "Conv"]


def test_rewriting_again_changes_nothing():
    g = Graph(x=OPEN)
    once, _ = convpack.rewrite(g.model(g.conv(by_padding(g, g.conv("x", 18, 18)), 18, 8, 1)))
    onnx.checker.check_model(once)
    assert convpack.rewrite(once)[0] == once


def test_a_node_that_is_turned_down_twice_is_reported_once():
    g = Graph(x=FIXED)
    y = "x"
    for name in ("first", "second"):
        y = g.Conv(y, one_hot(18), group=18, pads=[1] * 4, name=name)
    left = convpack.rewrite(g.model(y), skip=["Conv"])[1].left
    assert [node.name for node in left] == ["first", "second"]


@pytest.mark.parametrize(("ends", "is_fused"), [((-1, -2), True), ((-1, -1), False)])
def test_a_crop_that_rounds_the_size_down(ends, is_fused):
    g = Graph(x=[1, 8, "h", "w"])
    y = g.Slice(g.Pad("x", ints(0, 0, 1, 0, 0, 0, 0, 0)), ints(0), ints(-1), ints(2))
    y = g.conv(g.Slice(y, ints(0, 0), ints(*ends), ints(2, 3)), 8, 8, 1, strides=[2, 3])
    result = rewritten(g.model(y), {"x": (1, 8, 7, 8)}, {"x": (1, 8, 6, 9)})
    assert (outline(result) == ["shift", "conv"]) == is_fused
    assert (steps(result)[0]["strides"], steps(result)[0]["ceil_mode"]) == (
        ((2, 3), 0) if is_fused else ((1, 1), 1)
    )


def test_a_layer_scale_of_zeros_is_no_shift():
    g = Graph(x=[2, 8, 5, 5])
    y = g.Add("x", g.Mul(g.conv("x", 8, 8), np.zeros((1, 8, 1, 1))))
    assert outline(rewritten(g.model(y))) == ["conv add"]
