import numpy as np
import pytest
from onnx.numpy_helper import from_array, to_array

import convpack
from support.graphs import (
    Graph,
    assert_close,
    ints,
    op_counts,
    outline,
    random_feeds,
    reasons,
    rewritten,
    steps,
)

X = [2, 8, 9, 11]


def test_norm_and_constant_scales_fold():
    g = Graph(x=X)
    y = g.norm(g.conv(g.Div(g.Mul(3.0, "x"), 255.0), 8, 16), 16)
    y = g.Sub(g.normal(16, 1, 1), g.Div(g.Mul(y, g.normal(1, 16, 1, 1)), [-0.7]))
    result = rewritten(g.model(g.Neg(g.Add(0.25, y))))
    assert outline(result) == ["conv"]
    weights = next(to_array(t) for t in g.initializers if list(t.dims) == [16, 8, 3, 3])
    assert steps(result)[0]["w"].data.tobytes() == weights.tobytes()


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_zero_padding_folds(opset):
    g = Graph(opset, x=X)
    pads = [0, 0, 1, 2, 0, 0, 3, 0]
    padded = {
        9: lambda: g.Pad("x", pads=pads),
        11: lambda: g.Pad("x", ints(*pads), 0.0),
        18: lambda: g.Pad("x", ints(2, 1, 0, 3), "", ints(-1, 2)),
    }[opset]()
    (step,) = steps(rewritten(g.model(g.conv(padded, 8, 8))))
    assert step["pads"] == (2, 3, 4, 1) and "scale" not in step.settings


@pytest.mark.parametrize(
    "pad",
    [
        lambda g: g.Pad("x", ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"),
        lambda g: g.Pad("x", ints(0, 0, 1, 1, 0, 0, 1, 1), 1.0),
        lambda g: g.Pad("x", ints(0, 0, -2, 1, 0, 0, 1, 1)),
        lambda g: g.Pad("x", ints(1, 0, 1, 1, 0, 0, 1, 1)),
    ],
)
def test_other_padding_is_a_step(device, pad):
    g = Graph(x=X)
    assert outline(rewritten(g.model(g.conv(pad(g), 8, 8)), device=device)) == ["pad", "conv"]


@pytest.mark.parametrize("shape", [(11,), (9, 1), (1, 8, 9, 11), (2, 8, 1, 1), (1, 1, 8, 1, 1)])
def test_a_constant_that_is_not_per_channel_is_no_bias(device, shape):
    g = Graph(x=X)
    result = rewritten(g.model(g.Add(g.conv("x", 8, 8), g.normal(*shape))), device=device)
    assert outline(result) == (["conv add"] if len(shape) < 5 else ["conv", "map add"])


def test_a_norm_before_padding_stays_apart():
    g = Graph(x=X)
    result = rewritten(g.model(g.conv(g.Relu(g.norm("x", 8)), 8, 8)))
    assert outline(result) == ["map affine relu", "conv"]


@pytest.mark.parametrize("place", ["before", "after"])
def test_residual(place):
    g = Graph(x=X)
    y, shortcut = g.conv("x", 8, 16), g.conv("x", 8, 16, 1)
    y = g.Relu(g.Add(shortcut, y)) if place == "before" else g.Add(g.Relu(y), shortcut)
    second = "conv add relu" if place == "before" else "conv relu add"
    assert outline(rewritten(g.model(y))) == ["conv", second]


def test_a_residual_of_open_size_may_broadcast_either_way(device):
    g = Graph(x=["a", 8, "b", "c"], other=["d", 8, "e", "f"])
    model = g.model(g.Relu(g.Add(g.conv("x", 8, 8), "other")))
    small, large = (1, 8, 1, 4), (2, 8, 3, 4)
    feeds = [{"x": a, "other": b} for a in (small, large) for b in (small, large)]
    assert outline(rewritten(model, *feeds, device=device)) == ["conv add relu"]


def test_a_result_that_is_known_to_broadcast_keeps_its_add():
    g = Graph(x=X)
    model = g.model(g.Add(g.conv(g.GlobalAveragePool("x"), 8, 8, 1), "x"))
    assert outline(rewritten(model)) == ["reduce", "conv", "map add"]


def test_a_value_added_to_itself_is_no_residual():
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    assert outline(rewritten(g.model(g.Add(y, y)))) == ["conv", "map add"]


def test_an_intermediate_that_others_read_survives():
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    assert outline(rewritten(g.model(g.Relu(y), y))) == ["conv", "map relu"]


def test_shared_weights_are_stored_once():
    g = Graph(x=X)
    weights = g.constant(g.normal(8, 8, 1, 1))
    result = rewritten(g.model(g.norm(g.Conv(g.norm(g.Conv("x", weights), 8), weights), 8)))
    first, second = steps(result)
    assert first["w"] is second["w"]


def test_weights_from_constant_nodes():
    g = Graph(x=X)
    flat = g.Constant(value=from_array(g.normal(4 * 8 * 9).astype(np.float32)))
    y = g.Conv("x", g.Reshape(flat, g.Constant(value_ints=[4, 8, 3, 3])))
    assert outline(rewritten(g.model(g.Mul(y, g.Constant(value_float=2.0))))) == ["conv"]


def test_overridable_weights_are_left():
    g = Graph(x=X)
    weights = g.constant(g.normal(8, 8, 1, 1))
    g.inputs.append(g.info(weights, [8, 8, 1, 1]))
    model = g.model(g.conv(g.Conv("x", g.Neg(g.Neg(weights))), 8, 8), g.Conv("x", weights))
    assert op_counts(rewritten(model, {}, {weights: (8, 8, 1, 1)}))["Conv"] == 2
    assert reasons(model)[2:] == [
        "the model computes its weights at run time",
        "callers can set its weights, through an input of the graph",
    ]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad_follows_the_size(device, auto_pad):
    g = Graph(x=["n", 8, "h", "w"])
    y = g.conv("x", 8, 8, 4, strides=[2, 5], auto_pad=auto_pad)
    y = g.AveragePool(y, kernel_shape=[2, 1], strides=[2, 1], auto_pad=auto_pad)
    feeds = [{"x": (1, 8, size, size + 1)} for size in range(8, 14)]
    assert outline(rewritten(g.model(y), *feeds, device=device)) == ["conv", "pool"]


def test_one_dimension(device):
    g = Graph(x=[2, 8, 41])
    y = g.Relu(g.norm(g.Conv("x", g.normal(16, 8, 5), pads=[4, 0], strides=[2]), 16))
    y = g.Conv(g.MaxPool(y, kernel_shape=[3]), g.normal(16, 1, 3), group=16)
    result = rewritten(g.model(g.GlobalMaxPool(y)), device=device)
    assert outline(result) == ["conv relu", "pool", "conv", "reduce"]


def test_unsupported_kinds_say_why():
    g = Graph(dtype=np.float64, x=X)
    assert reasons(g.model(g.conv("x", 8, 8))) == ["there is no kernel for double"]
    g = Graph(x=[1, 2, 4, 4, 4, 4])
    assert "6 axes" in reasons(g.model(g.Conv("x", g.normal(2, 2, 1, 1, 1, 1))))[0]
    g = Graph(x=X)
    y, indices = g.MaxPool("x", kernel_shape=[2, 2], outputs=2)
    assert reasons(g.model(y, g.info(indices, dtype=np.int64))) == ["the model reads its indices"]


def test_what_gains_nothing_needs_all():
    g = Graph(dtype=np.float16, x=X)
    model = g.model(
        g.conv(g.conv("x", 8, 6), 6, 6, group=3), g.norm("x", 8), g.GlobalAveragePool("x")
    )
    assert [reason.endswith("(--all rewrites it)") for reason in reasons(model)] == [True] * 2
    assert reasons(model, rewrite_all=True) == []


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a[1]", ["Conv", "map relu", "conv"]),
        ("b*", ["conv relu", "Conv"]),
        ("Relu", ["conv", "Relu", "conv"]),
    ],
)
def test_skip_takes_a_name_a_glob_or_a_type(pattern, expected):
    g = Graph(x=X)
    model = g.model(g.conv(g.Relu(g.conv("x", 8, 8, name="a[1]")), 8, 8, name="b/conv"))
    assert outline(rewritten(model, skip=[pattern])) == expected


def test_a_skip_that_matches_nothing_warns():
    g = Graph(x=X)
    (warning,) = convpack.rewrite(g.model(g.conv("x", 8, 8)), skip=["typo"])[1].warnings
    assert "'typo'" in warning


def test_three_dimensions(device):
    g = Graph(x=["n", 3, "d", 9, "w"])
    y = g.Pad("x", ints(0, 0, 1, 0, 2, 0, 0, 0, 1, 0))
    y = g.Relu(g.norm(g.Conv(y, g.normal(16, 3, 2, 3, 3), strides=[1, 2, 1]), 16))
    inner = g.Conv(y, g.normal(16, 1, 3, 3, 3) / 5, g.normal(16), pads=[1] * 6, group=16)
    inner = g.Conv(
        g.Concat(g.HardSwish(inner), y, axis=1),
        g.normal(16, 32, 3, 1, 1) / 9,
        auto_pad="SAME_UPPER",
    )
    shapes = {"x": (2, 3, 4, 9, 5)}, {"x": (1, 3, 1, 9, 1)}
    result = rewritten(g.model(g.Relu(g.Add(inner, y))), *shapes, device=device)
    assert outline(result) == ["conv relu", "conv hard_swish", "concat", "conv add relu"]


@pytest.mark.parametrize("opset", [14, 18])
def test_a_norm_in_training(device, opset):
    g = Graph(x=X, opset=opset)
    statistics = g.normal(8), np.ones(8)
    y = g.BatchNormalization(
        g.conv("x", 8, 8),
        g.normal(8),
        g.normal(8),
        *statistics,
        training_mode=1,
        epsilon=0.01,
        outputs=3,
    )
    result = rewritten(g.model(g.Relu(g.Add(y[0], "x"))), device=device)
    assert outline(result) == ["conv", "batch_norm affine add relu"]
    if device == "cuda":
        feeds, session = random_feeds(result), convpack.session(result)
        for _ in range(4):
            assert_close(session.run(None, feeds), convpack.session(result).run(None, feeds), 0)


def test_running_statistics_are_kept():
    g = Graph(x=X)
    model = g.model(*g.BatchNormalization("x", *[np.ones(8)] * 4, training_mode=1, outputs=3))
    assert "reads its running statistics" in convpack.rewrite(model)[1].left[0].reason
    assert outline(rewritten(model, rewrite_all=True)) == ["BatchNormalization"]


@pytest.mark.parametrize("attributes", [{}, {"transB": 1, "alpha": 0.5, "beta": -2.0}])
@pytest.mark.parametrize("bias", [None, (), (1, 13), (2, 13)])
def test_gemm(device, attributes, bias):
    g = Graph(x=[2, 13])
    operands = [g.normal(13, 13)] + ([] if bias is None else [g.normal(*bias)])
    result = rewritten(g.model(g.Relu(g.Gemm("x", *operands, **attributes))), device=device)
    assert outline(result) == (["Gemm", "Relu"] if bias == (2, 13) else ["matmul relu"])


def test_a_matmul_takes_constants_along_its_last_axis(device):
    g = Graph(x=["n", 6, 7])
    y = g.Mul(g.Add(g.MatMul("x", g.normal(7, 6)), g.normal(6)), g.normal(6, 1))
    assert outline(rewritten(g.model(y), {"x": (3, 6, 7)}, device=device)) == ["matmul", "map mul"]


@pytest.mark.parametrize(("channels", "filters", "group"), [(33, 7, 1), (12, 12, 3), (18, 18, 18)])
def test_odd_channels_and_narrow_groups_are_taken(device, channels, filters, group):
    g = Graph(dtype=np.float16, x=[2, channels, 5, 7])
    model = g.model(g.conv("x", channels, filters, group=group))
    assert outline(rewritten(model, device=device, tolerance=2e-3)) == ["conv"]


def test_a_gate_starts_a_step_of_its_own(device):
    g = Graph(x=X)
    y = g.Tanh(g.Abs(g.conv("x", 8, 8)))
    gate = g.Sigmoid(g.conv(g.GlobalAveragePool("x"), 8, 8, 1))
    result = rewritten(g.model(g.conv(g.Relu(g.Mul(gate, y)), 8, 8, 1)), device=device)
    assert outline(result) == [
        *("conv", "map abs tanh", "reduce", "conv sigmoid"),
        *("map mul relu", "conv"),
    ]
