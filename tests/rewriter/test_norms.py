"""Norms and softmaxes, however they are spelled, and what only looks like them."""

import numpy as np
import pytest
from onnx import TensorProto

import convpack
from support.graphs import Graph, default_session, ints, outline, random_feeds, stock_session
from support.tokens import cores, linear, only, reduce, whole

IMAGE = [2, 6, 4, 5]


def centred(g, x, axes):
    return g.Sub(x, reduce(g, "Mean", x, *axes))


def variance(g, x, axes):
    return reduce(g, "Mean", g.Pow(centred(g, x, axes), 2.0), *axes)


def textbook(g, x, axes):
    d = centred(g, x, axes)
    return g.Div(d, g.Sqrt(g.Add(reduce(g, "Mean", g.Pow(d, 2.0), *axes), 0.1)))


def two_means(g, x, axes):
    root = g.Sqrt(g.Add(variance(g, x, axes), 0.1))
    return g.Mul(centred(g, x, axes), g.Reciprocal(root))


def tensorflow(g, x, axes):
    mean = reduce(g, "Mean", x, *axes)
    d = g.Sub(x, mean)
    k = g.Mul(g.Pow(g.Add(reduce(g, "Mean", g.Mul(d, d), *axes), 0.1), -0.5), g.normal(6, 1, 1))
    return g.Add(g.Mul(x, k), g.Sub(g.normal(6, 1, 1), g.Mul(mean, k)))


def moments(g, x, axes):
    mean = reduce(g, "Mean", x, *axes)
    spread = g.Relu(g.Sub(reduce(g, "Mean", g.Mul(x, x), *axes), g.Mul(mean, mean)))
    return g.Mul(g.Sub(x, mean), g.Div(1.0, g.Sqrt(g.Add(spread, 0.1))))


def unbiased(g, x, axes):
    d, count = centred(g, x, axes), np.prod([IMAGE[axis] for axis in axes])
    return g.Div(d, g.Sqrt(g.Add(g.Div(reduce(g, "Sum", g.Mul(d, d), *axes), count - 1.0), 0.1)))


def rms(g, x, axes):
    return g.Div(x, g.Sqrt(g.Add(reduce(g, "Mean", g.Pow(x, 2.0), *axes), 0.1)))


def normalize(g, x, axes):
    return g.Div(x, g.Expand(g.Clip(reduce(g, "L2", x, *axes), 2.0), g.Shape(x)))


def floored_squares(g, x, axes):
    return g.Div(x, g.Sqrt(g.Max(reduce(g, "SumSquare", x, *axes), 4.0)))


def magnitudes(g, x, axes):
    total = reduce(g, "Sum", g.Pow(g.Abs(x), 2.0), *axes, keepdims=0)
    kept = ints(*(1 if axis in axes else size for axis, size in enumerate(IMAGE)))
    return g.Div(x, g.Reshape(g.Pow(total, 0.5), kept))


SPELLINGS = {
    **dict.fromkeys((textbook, two_means, tensorflow, moments, unbiased), "deviation"),
    rms: "rms",
    **dict.fromkeys((normalize, floored_squares, magnitudes), "l2"),
}


@pytest.mark.parametrize(("opset", "axes"), [(11, (1,)), (13, (2, 3)), (18, (3,)), (23, (1, 2, 3))])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_written_norm_is_one_step(spelling, opset, axes):
    g = Graph(opset, x=IMAGE)
    result = whole(g.model(spelling(g, "x", axes)))
    assert [line.split()[0] for line in outline(result)] == ["norm"]
    step = only(result, "norm")
    assert (step["measure"], step["axes"]) == (SPELLINGS[spelling], axes)


def epsilon_after_root(g):
    return g.Div(centred(g, "x", [1]), g.Add(g.Sqrt(variance(g, "x", [1])), 0.1))


def other_axes(g):
    return g.Div(centred(g, "x", [1]), g.Sqrt(g.Add(variance(g, "x", [2]), 0.1)))


def not_centred(g):
    return g.Div("x", g.Sqrt(g.Add(variance(g, "x", [1]), 0.1)))


def centred_on_half(g):
    d = g.Sub("x", g.Mul(reduce(g, "Mean", "x", 1), 0.5))
    return g.Div(d, g.Sqrt(g.Add(variance(g, "x", [1]), 0.1)))


def fourth_power(g):
    return g.Div("x", g.Sqrt(g.Add(reduce(g, "Mean", g.Pow("x", 4.0), 1), 0.1)))


def dropped_axis(g):
    return g.Div("x", g.Sqrt(g.Add(reduce(g, "Mean", g.Mul("x", "x"), 3, keepdims=0), 0.1)))


def capped(g):
    return g.Div("x", g.Clip(reduce(g, "L2", "x", 1), 0.1, 1.5))


def epsilon_for_each(g):
    squares = reduce(g, "Mean", g.Mul("x", "x"), 1)
    return g.Div("x", g.Sqrt(g.Add(squares, abs(g.normal(4)))))


def mean_is_read(g):
    mean = reduce(g, "Mean", g.Mul("x", "x"), 1)
    return g.Add(g.Div("x", g.Sqrt(g.Add(mean, 0.1))), mean)


@pytest.mark.parametrize(
    "trap",
    [
        *(epsilon_after_root, other_axes, not_centred, centred_on_half, fourth_power),
        *(dropped_axis, capped, epsilon_for_each, mean_is_read),
    ],
)
def test_a_near_miss_is_no_norm(trap):
    g = Graph(x=[4, 4, 4, 4])
    kinds = {line.split()[0] for line in cores(whole(g.model(trap(g))))}
    assert kinds == {"reduce", "map"}


@pytest.mark.parametrize(
    ("opset", "op_type", "shapes", "attributes", "axes", "groups"),
    [
        (17, "LayerNormalization", [[5], [5]], {}, (3,), None),
        (17, "LayerNormalization", [[4, 5]], {"axis": 2, "epsilon": 0.1}, (2, 3), None),
        (23, "RMSNormalization", [[5]], {}, (3,), None),
        (11, "InstanceNormalization", [[6], [6]], {}, (2, 3), None),
        (21, "GroupNormalization", [[6], [6]], {"num_groups": 3}, (2, 3), 3),
        (21, "GroupNormalization", [[6], [6]], {"num_groups": 1}, (1, 2, 3), None),
        (11, "LpNormalization", [], {"axis": 1}, (1,), None),
    ],
)
def test_a_norm_node_takes_its_activation(opset, op_type, shapes, attributes, axes, groups):
    g = Graph(opset, x=["n", 6, 4, 5])
    y = getattr(g, op_type)("x", *(g.normal(*shape) for shape in shapes), **attributes)
    result = whole(g.model(g.info(g.Relu(y), ["n", 6, 4, 5])), {"x": (3, 6, 4, 5)})
    step = only(result, "norm")
    assert (step["axes"], step.get("groups"), step.program[-1].name) == (axes, groups, "relu")
    assert len(outline(result)) == 1


@pytest.mark.parametrize("is_written", [False, True])
def test_a_group_norm_loses_its_reshapes(is_written):
    g = Graph(13, x=["n", 6, "h", "w"])
    y = g.Reshape("x", ints(0, 3, -1))
    y = textbook(g, y, [2]) if is_written else g.InstanceNormalization(y, g.normal(3), g.normal(3))
    y = g.Add(g.Mul(g.Reshape(y, g.Shape("x")), g.normal(6, 1, 1)), g.normal(6, 1, 1))
    y = g.info(g.Mul(y, g.Sigmoid(y)), ["n", 6, "h", "w"])
    result = whole(g.model(y), {"x": (2, 6, 3, 5)}, {"x": (1, 6, 1, 7)})
    assert outline(result) == ["norm affine silu"]
    assert only(result, "norm")["groups"] == 3


@pytest.mark.parametrize(
    ("there", "back"), [((2, 4, -1), IMAGE), ((1, 3, -1), IMAGE), ((2, 3, -1), (2, 6, 5, 4))]
)
def test_other_reshapes_stay(there, back):
    g = Graph(x=IMAGE)
    y = g.InstanceNormalization(g.Reshape("x", ints(*there)), *g.normal(2, there[1]))
    assert only(whole(g.model(g.Reshape(y, ints(*back)))), "norm").get("groups") is None


def test_a_computed_scale_is_in_the_program():
    g = Graph(x=[2, 3, 8], scale=[8], bias=[8])
    assert outline(whole(g.model(g.LayerNormalization("x", "scale", "bias")))) == ["norm mul add"]


def test_casts_around_a_norm_vanish():
    g = Graph(dtype=np.float16, x=[2, 3, 8])
    wide = g.Cast(linear(g, "x", 8, 8), to=TensorProto.FLOAT)
    squares = reduce(g, "Mean", g.Pow(wide, np.float32(2)), 2)
    y = g.Div(wide, g.Sqrt(g.Add(squares, np.float32(1e-6))))
    y = g.Mul(g.Cast(y, to=TensorProto.FLOAT16), g.normal(8))
    result = whole(g.model(linear(g, y, 8, 8)), tolerance=5e-3)
    assert outline(result) == ["matmul", "norm mul", "matmul"]
    assert only(result, "norm").type == only(result, "norm")["x"].type


def test_a_function_in_fp16_does_not_overflow_on_squares():
    g = Graph(13, x=[1, 3, 8])
    model = g.model(linear(g, textbook(g, linear(g, "x", 8, 8), [2]), 8, 8))
    result, _ = convpack.rewrite(model, precision="fp16")
    assert only(result, "norm")["x"].type.dtype == TensorProto.FLOAT16
    feeds = {"x": random_feeds(model)["x"] * 1000}
    (want,), (got,) = (
        stock_session(model).run(None, feeds),
        default_session(result).run(None, feeds),
    )
    np.testing.assert_allclose(got, want, atol=1e-2)


@pytest.mark.parametrize(
    ("opset", "op_type"), [(17, "LayerNormalization"), (23, "RMSNormalization")]
)
def test_the_function_has_the_same_node(opset, op_type):
    g = Graph(opset, x=[2, 3, 8])
    (function,) = whole(g.model(getattr(g, op_type)("x", g.normal(8)))).functions
    assert [node.op_type for node in function.node] == [op_type]


def test_global_response_norm():
    g = Graph(x=IMAGE)
    lengths = reduce(g, "L2", "x", 2, 3)
    y = g.Mul("x", g.Div(lengths, g.Add(reduce(g, "Mean", lengths, 1), 1e-6)))
    result = whole(g.model(g.Add("x", g.Add(g.Mul(y, g.normal(6, 1, 1)), g.normal(6, 1, 1)))))
    assert outline(result) == ["reduce sqrt", "reduce add", "map div", "map mul affine add"]


@pytest.mark.parametrize("kind", ["L2", "SumSquare"])
def test_squares_without_their_axes(kind):
    g = Graph(x=["n", 6, 4])
    result = whole(g.model(reduce(g, kind, "x", 1, keepdims=0)), {"x": (3, 6, 4)})
    assert only(result, "reduce")["reduction"] == "sum_squares"


@pytest.mark.parametrize("form", ["quotient", "log", "log_sum_exp", "node"])
def test_a_written_softmax_is_one_step(form):
    g = Graph(x=IMAGE)
    z = g.Sub("x", reduce(g, "Max", "x", 1))
    if form == "log_sum_exp":
        y = g.Sub(z, reduce(g, "LogSumExp", z, 1))
    elif form == "node":
        y = g.Softmax(z, axis=1)
    else:
        powers = g.Exp(z)
        total = reduce(g, "Sum", powers, 1)
        y = g.Sub(z, g.Log(total)) if form == "log" else g.Div(powers, total)
    result = whole(g.model(y))
    assert outline(result) == ["softmax"]
    assert bool(only(result, "softmax").get("log")) == form.startswith("log")


def test_the_maximum_of_another_axis_stays():
    g = Graph(x=IMAGE)
    y = g.Softmax(g.Sub("x", reduce(g, "Max", "x", 2)), axis=1)
    assert cores(whole(g.model(y))) == ["reduce", "map sub", "softmax"]
