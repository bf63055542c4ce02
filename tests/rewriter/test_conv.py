import numpy as np
import pytest
from onnx.numpy_helper import from_array

import convpack
from support.graphs import (
    Graph,
    assert_close,
    attributes_of,
    ints,
    op_counts,
    random_feeds,
    rewritten,
)

X = [2, 8, 9, 11]


def reasons(model, **options):
    return [left.reason for left in convpack.rewrite(model, **options)[1].left]


def test_norm_and_constant_scales_fold():
    g = Graph(x=X)
    y = g.norm(g.conv(g.Div(g.Mul(3.0, "x"), 255.0), 8, 16), 16)
    y = g.Sub(g.normal(16, 1, 1), g.Div(g.Mul(y, g.normal(1, 16, 1, 1)), [-0.7]))
    assert op_counts(rewritten(g.model(g.Neg(g.Add(0.25, y))))) == {"ConvBiasAct": 1}


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_zero_padding_folds(opset):
    g = Graph(opset, x=X)
    pads = [0, 0, 1, 2, 0, 0, 3, 0]
    padded = {
        9: lambda: g.Pad("x", pads=pads),
        11: lambda: g.Pad("x", ints(*pads), 0.0),
        18: lambda: g.Pad("x", ints(2, 1, 0, 3), "", ints(-1, 2)),
    }[opset]()
    (node,) = rewritten(g.model(g.conv(padded, 8, 8))).graph.node
    assert attributes_of(node)["pads"] == [2, 3, 4, 1]


@pytest.mark.parametrize(
    "pad",
    [
        lambda g: g.Pad("x", ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"),
        lambda g: g.Pad("x", ints(0, 0, 1, 1, 0, 0, 1, 1), 1.0),
        lambda g: g.Pad("x", ints(0, 0, -2, 1, 0, 0, 1, 1)),
        lambda g: g.Pad("x", ints(1, 0, 1, 1, 0, 0, 1, 1)),
    ],
)
def test_other_padding_stays(pad):
    g = Graph(x=X)
    assert op_counts(rewritten(g.model(g.conv(pad(g), 8, 8)))) == {"Pad": 1, "ConvBiasAct": 1}


@pytest.mark.parametrize("shape", [(11,), (9, 1), (1, 8, 9, 11), (2, 8, 1, 1), (1, 1, 8, 1, 1)])
def test_a_constant_that_is_not_per_channel_stays(shape):
    g = Graph(x=X)
    assert op_counts(rewritten(g.model(g.Add(g.conv("x", 8, 8), g.normal(*shape)))))["Add"] == 1


def test_a_norm_before_padding_stays_apart():
    g = Graph(x=X)
    counts = op_counts(rewritten(g.model(g.conv(g.Relu(g.norm("x", 8)), 8, 8))))
    assert counts == {"BatchNormAct": 1, "ConvBiasAct": 1}


@pytest.mark.parametrize("place", ["before", "after"])
def test_residual(place):
    g = Graph(x=X)
    y, shortcut = g.conv("x", 8, 16), g.conv("x", 8, 16, 1)
    y = g.Relu(g.Add(shortcut, y)) if place == "before" else g.Add(g.Relu(y), shortcut)
    nodes = rewritten(g.model(y)).graph.node
    assert [attributes_of(node)["residual"] for node in nodes] == ["none", place]


def test_a_residual_of_open_size_may_broadcast_either_way():
    g = Graph(x=["a", 8, "b", "c"], other=["d", 8, "e", "f"])
    model = g.model(g.Relu(g.Add(g.conv("x", 8, 8), "other")))
    small, large = (1, 8, 1, 4), (2, 8, 3, 4)
    feeds = [{"x": a, "other": b} for a in (small, large) for b in (small, large)]
    assert op_counts(rewritten(model, *feeds)) == {"ConvBiasAct": 1}


def test_a_result_that_is_known_to_broadcast_keeps_its_add():
    g = Graph(x=X)
    model = g.model(g.Add(g.conv(g.GlobalAveragePool("x"), 8, 8, 1), "x"))
    assert op_counts(rewritten(model))["Add"] == 1


def test_a_value_added_to_itself_is_no_residual():
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    assert op_counts(rewritten(g.model(g.Add(y, y))))["Add"] == 1


def test_an_intermediate_that_others_read_survives():
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    assert op_counts(rewritten(g.model(g.Relu(y), y))) == {"ConvBiasAct": 1, "Relu": 1}


def test_shared_weights_are_stored_once():
    g = Graph(x=X)
    weights = g.constant(g.normal(8, 8, 1, 1))
    result = rewritten(g.model(g.norm(g.Conv(g.norm(g.Conv("x", weights), 8), weights), 8)))
    assert len({node.input[1] for node in result.graph.node}) == 1
    assert len(result.graph.initializer) == 3


def test_weights_from_constant_nodes():
    g = Graph(x=X)
    flat = g.Constant(value=from_array(g.normal(4 * 8 * 9).astype(np.float32)))
    y = g.Conv("x", g.Reshape(flat, g.Constant(value_ints=[4, 8, 3, 3])))
    assert op_counts(rewritten(g.model(g.Mul(y, g.Constant(value_float=2.0))))) == {
        "ConvBiasAct": 1
    }


def test_overridable_weights_are_left():
    g = Graph(x=X)
    weights = g.constant(g.normal(8, 8, 1, 1))
    g.inputs.append(g.info(weights, [8, 8, 1, 1]))
    model = g.model(g.conv(g.Conv("x", g.Neg(g.Neg(weights))), 8, 8), g.Conv("x", weights))
    assert op_counts(rewritten(model, {}, {weights: (8, 8, 1, 1)}))["Conv"] == 2
    assert reasons(model) == [
        "the model computes its weights at run time",
        "callers can set its weights, through an input of the graph",
    ]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad_follows_the_size(auto_pad):
    g = Graph(x=["n", 8, "h", "w"])
    y = g.conv("x", 8, 8, 4, strides=[2, 5], auto_pad=auto_pad)
    y = g.AveragePool(y, kernel_shape=[2, 1], strides=[2, 1], auto_pad=auto_pad)
    feeds = [{"x": (1, 8, size, size + 1)} for size in range(8, 14)]
    assert op_counts(rewritten(g.model(y), *feeds)) == {"ConvBiasAct": 1, "WindowPool": 1}


def test_one_dimension():
    g = Graph(x=[2, 8, 41])
    y = g.Relu(g.norm(g.Conv("x", g.normal(16, 8, 5), pads=[4, 0], strides=[2]), 16))
    y = g.Conv(g.MaxPool(y, kernel_shape=[3]), g.normal(16, 1, 3), group=16)
    counts = op_counts(rewritten(g.model(g.GlobalMaxPool(y))))
    assert counts == {"ConvBiasAct": 2, "WindowPool": 1, "GlobalPool": 1}


def test_unsupported_kinds_say_why():
    g = Graph(dtype=np.float64, x=X)
    assert reasons(g.model(g.conv("x", 8, 8))) == ["there is no kernel for double"]
    g = Graph(x=[1, 2, 4, 4, 4])
    assert "5 axes" in reasons(g.model(g.ConvTranspose("x", g.normal(2, 2, 1, 1, 1))))[0]
    g = Graph(x=X)
    y, indices = g.MaxPool("x", kernel_shape=[2, 2], outputs=2)
    assert reasons(g.model(y, g.info(indices, dtype=np.int64))) == ["the model reads its indices"]


def test_what_gains_nothing_needs_all():
    g = Graph(dtype=np.float16, x=X)
    model = g.model(
        g.conv(g.conv("x", 8, 6), 6, 6, group=3), g.norm("x", 8), g.GlobalAveragePool("x")
    )
    assert [reason.endswith("(--all rewrites it)") for reason in reasons(model)] == [True] * 3
    assert reasons(model, rewrite_all=True) == []


@pytest.mark.parametrize(
    ("pattern", "standard"),
    [("a[1]", {"Conv": 1, "Relu": 1}), ("b*", {"Conv": 1}), ("Relu", {"Relu": 1})],
)
def test_skip_takes_a_name_a_glob_or_a_type(pattern, standard):
    g = Graph(x=X)
    model = g.model(g.conv(g.Relu(g.conv("x", 8, 8, name="a[1]")), 8, 8, name="b/conv"))
    counts = op_counts(rewritten(model, skip=[pattern]))
    del counts["ConvBiasAct"]
    assert counts == standard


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
    result = rewritten(g.model(g.Relu(g.Add(inner, y))), *shapes, device=device, rewrite_all=False)
    assert op_counts(result) == {"VolumeConv": 3, "Concat": 1}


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
    result = rewritten(g.model(g.Relu(g.Add(y[0], "x"))), device=device, rewrite_all=False)
    assert op_counts(result) == {"ConvBiasAct": 1, "TrainingBatchNorm": 1}
    if device == "cuda":
        feeds, session = random_feeds(result), convpack.session(result, cuda_graph=True)
        for _ in range(4):
            assert_close(session.run(None, feeds), convpack.session(result).run(None, feeds), 0)


def test_running_statistics_are_kept():
    g = Graph(x=X)
    model = g.model(*g.BatchNormalization("x", *[np.ones(8)] * 4, training_mode=1, outputs=3))
    assert "reads its running statistics" in convpack.rewrite(model)[1].left[0].reason
    assert op_counts(rewritten(model)) == {"BatchNormalization": 1, "TrainingBatchNorm": 1}
