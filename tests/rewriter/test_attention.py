"""Attention, however it is spelled, and what only looks like it."""

import numpy as np
import pytest
from onnx import TensorProto

import convpack
from support.graphs import (
    Graph,
    assert_close,
    ints,
    is_one_region,
    outline,
    random_feeds,
    reasons,
    rewritten,
    sessions_of,
    steps,
    stock_session,
    truly_rounded,
)
from support.tokens import cores, encoder_block, flags, only, size

SHAPES = {"q": [2, 3, 5, 8], "k": [2, 3, 7, 8], "v": [2, 3, 7, 4]}
SQUARE = dict.fromkeys("qkv", (2, 3, 5, 8))


def swapped(g, x):
    return g.Transpose(x, perm=[0, 1, 3, 2])


def scores(g):
    return g.MatMul("q", swapped(g, "k"))


def attend(g, s):
    return g.MatMul(g.Softmax(s, axis=3), "v")


def some_flags(*shape):
    keeps = np.random.default_rng(0).random(shape) > 0.4
    keeps[..., 0] = True
    return keeps


def settings(step):
    return set(step.settings) - {"x", "k", "v", "scale"}


def both_scaled(g):
    return attend(g, g.MatMul(g.Mul("q", 0.5), g.Mul(swapped(g, "k"), 0.5)))


def keys_through_three_axes(g):
    flat = g.Transpose(g.Reshape(g.Mul("k", 0.25), ints(6, 7, 8)), perm=[0, 2, 1])
    return attend(g, g.MatMul("q", g.Reshape(flat, ints(2, 3, 8, 7))))


def einsums(g):
    s = g.Div(g.Einsum("k", "q", equation="b h j d, b h i d -> b h i j"), 4.0)
    return g.Einsum(g.Softmax(s, axis=-1), "v", equation="bhij,bhjd->bhid")


def written_softmax(g):
    powers = g.Exp(g.Mul(scores(g), 0.25))
    return g.MatMul(g.Div(powers, g.ReduceSum(powers, axes=[3])), "v")


@pytest.mark.parametrize("form", [both_scaled, keys_through_three_axes, einsums, written_softmax])
def test_attention_is_one_step_on_its_inputs(form):
    g = Graph(12, **SHAPES)
    result = rewritten(g.model(g.info(form(g), [2, 3, 5, 4])))
    assert outline(result) == ["attention"]
    assert only(result, "attention")["scale"] == 0.25


def test_values_times_transposed_weights():
    g = Graph(q=[2, 3, 8, 5], k=[2, 3, 8, 7], v=[2, 3, 4, 7])
    weights = g.Softmax(g.MatMul(swapped(g, "q"), "k"))
    assert cores(rewritten(g.model(g.MatMul("v", swapped(g, weights))))) == ["attention"]


def test_constant_addends_become_one_bias():
    g = Graph(**SHAPES)
    s = g.Sub(g.Mul(g.Add(g.normal(3, 5, 7), scores(g)), 0.5), g.normal(2, 1, 1, 7))
    result = rewritten(g.model(attend(g, g.Where(some_flags(5, 7), s, -np.inf))))
    assert outline(result) == ["attention"]
    assert only(result, "attention")["bias"]["shape"] == (2, 3, 5, 7)


@pytest.mark.parametrize("batch", [8, "n"])
def test_a_mask_for_each_window(batch):
    g = Graph(x=[batch, 4, 3, 5, 8])
    x = g.Reshape("x", ints(-1, 3, 5, 8))
    s = g.Add(g.MatMul(x, swapped(g, x)), g.normal(1, 3, 5, 5))
    s = g.Add(g.Reshape(s, ints(-1, 4, 3, 5, 5)), g.normal(1, 4, 1, 5, 5))
    y = g.MatMul(g.Softmax(g.Reshape(s, ints(-1, 3, 5, 5))), x)
    result = rewritten(g.model(y), {"x": (8, 4, 3, 5, 8)})
    assert cores(result) == ["attention"]
    assert only(result, "attention")["bias"]["shape"] == (1, 4, 3, 5, 5)


def test_a_factor_for_each_head_goes_to_the_queries():
    g = Graph(**SHAPES)
    result = rewritten(g.model(attend(g, g.Mul(scores(g), g.normal(3, 1, 1)))))
    assert outline(result) == ["map mul", "attention"]


def test_a_computed_bias_and_a_constant_one():
    g = Graph(**SHAPES, bias=[2, 1, 1, 7])
    result = rewritten(g.model(attend(g, g.Add(g.Add(scores(g), "bias"), g.normal(5, 7)))))
    assert outline(result) == ["map add", "attention"]


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -2.0])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_a_boolean_mask(fill, is_inverted):
    g = Graph(**SHAPES)
    mask, keeps = flags(g, "mask", [2, 1, 5, 7]), some_flags(2, 1, 5, 7)
    s = g.Where(g.Not(mask), fill, scores(g)) if is_inverted else g.Where(mask, scores(g), fill)
    keeps[0, 0, 1] = fill == -np.inf
    result = rewritten(g.model(attend(g, s)), {"mask": keeps})
    assert outline(result) == ["attention"]
    assert only(result, "attention")["fill"] == np.float32(fill)


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_row_that_is_wholly_masked(zeroes):
    g = Graph(**SHAPES)
    weights = g.Softmax(g.Add(scores(g), g.Where(flags(g, "mask", [5, 7]), 0.0, -np.inf)))
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if zeroes else weights
    model, keeps = g.model(g.MatMul(weights, "v")), some_flags(5, 7)
    result, _ = convpack.rewrite(model)
    assert outline(result) == ["attention"]
    keeps[2] = False
    feeds = random_feeds(model, mask=keeps)
    (want,) = stock_session(model).run(None, feeds)
    assert (want[:, :, 2] == 0).all() if zeroes else np.isnan(want[:, :, 2]).all()
    for session in sessions_of(result, "cpu"):
        np.testing.assert_allclose(session.run(None, feeds)[0], want, atol=1e-5)


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("diagonal", "lowest", "expected"),
    [(0, -np.inf, {"causal"}), (0, -3e38, {"causal"}), (1, -np.inf, {"bias"}), (0, -9.0, {"bias"})],
)
def test_a_constant_causal_mask(opset, diagonal, lowest, expected):
    g = Graph(opset, **SHAPES)
    s = g.Add(scores(g), np.where(np.tri(5, 7, diagonal), 0.0, lowest))
    assert settings(only(rewritten(g.model(attend(g, s))), "attention")) == expected


@pytest.mark.parametrize("diagonal", [0, 1])
def test_a_causal_mask_of_open_sizes(diagonal):
    g = Graph(x=[2, 3, "tokens", 8])
    ones = g.Expand(ints(1).astype(float), g.Concat(size(g, "x", 2), size(g, "x", 2), axis=0))
    bias = g.Where(g.Equal(g.Trilu(ones, np.int64(diagonal), upper=0), 0.0), -np.inf, 0.0)
    y = g.MatMul(g.Softmax(g.Add(g.MatMul("x", swapped(g, "x")), bias)), "x")
    result = rewritten(g.model(y), {"x": (2, 3, 6, 8)}, {"x": (2, 3, 1, 8)})
    assert ("causal" in settings(only(result, "attention"))) == is_one_region(result) != diagonal


def test_repeated_keys_and_values_are_read_once():
    g = Graph(q=["n", 6, 5, 8], x=["n", 2, 7, 8])
    q = g.Reshape("q", g.Concat(size(g, "x", 0), ints(6, 5, 8), axis=0))
    wide = g.Expand(g.Unsqueeze("x", ints(2)), ints(1, 1, 3, 1, 1))
    x = g.Reshape(wide, ints(0, 6, 7, 8))
    y = g.info(g.MatMul(g.Softmax(g.MatMul(q, swapped(g, x))), x), ["n", 6, 5, 8])
    result = rewritten(g.model(y), {"q": (3, 6, 5, 8), "x": (3, 2, 7, 8)})
    assert cores(result) == ["attention"]
    assert not steps(result, "expand")


def test_learnt_queries_and_shared_keys():
    g = Graph(k=[2, 1, 7, 8], v=[7, 4])
    y = attend(g, g.MatMul(g.normal(3, 5, 8), swapped(g, "k")))
    assert cores(rewritten(g.model(y))) == ["attention"]


def weights_are_an_output(g):
    weights = g.Softmax(scores(g))
    return g.MatMul(weights, "v"), weights


def scores_are_an_output(g):
    s = scores(g)
    return attend(g, s), s


def bias_after_a_finite_fill(g):
    return [attend(g, g.Add(g.Where(some_flags(5, 5), scores(g), -2.0), g.normal(5, 5)))]


def reshape_that_mixes_rows(g):
    return [
        attend(g, g.Reshape(g.Softmax(g.Reshape(scores(g), ints(2, 5, 3, 5))), ints(2, 3, 5, 5)))
    ]


@pytest.mark.parametrize(
    "trap",
    [
        weights_are_an_output,
        scores_are_an_output,
        bias_after_a_finite_fill,
        reshape_that_mixes_rows,
        lambda g: [g.MatMul(g.Softmax(scores(g), axis=2), "v")],
        lambda g: [g.MatMul(g.LogSoftmax(scores(g)), "v")],
        lambda g: [g.MatMul(swapped(g, g.Softmax(scores(g))), "v")],
        lambda g: [g.MatMul(g.Mul(g.Softmax(scores(g)), g.normal(5, 5)), "v")],
        lambda g: [attend(g, g.Mul(scores(g), g.normal(5)))],
        lambda g: [attend(g, g.Sub(g.normal(5), scores(g)))],
        lambda g: [attend(g, g.Tanh(scores(g)))],
        lambda g: [attend(g, g.Where(some_flags(5, 5), scores(g), g.normal(5, 5)))],
    ],
)
def test_a_near_miss_is_products_and_a_softmax(trap):
    g = Graph(**SQUARE)
    result = rewritten(g.model(*trap(g)))
    assert is_one_region(result)
    assert (len(steps(result, "attention")), len(steps(result, "product"))) == (0, 2)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("shared", "mask", "is_causal"),
    [(4, None, 0), (4, "bool", 1), (2, "float", 0), (2, "constant", 1), (1, "bool", 0)],
)
def test_the_attention_node(is_flat, shared, mask, is_causal):
    sizes = {"q": (4, 5, 8), "k": (shared, 7, 8), "v": (shared, 7, 6)}
    shapes = {name: [2, n, h * d] if is_flat else [2, h, n, d] for name, (h, n, d) in sizes.items()}
    g, keeps = Graph(23, **shapes, **({"mask": [4, 5, 7]} if mask == "float" else {})), {}
    if mask == "bool":
        keeps = {flags(g, "mask", [2, 1, 5, 7]): some_flags(2, 1, 5, 7)}
        keeps["mask"][1, 0, 3] = False
    masks = {None: [], "constant": [g.normal(5, 7)]}.get(mask, ["mask"])
    counts = {"q_num_heads": 4, "kv_num_heads": shared} if is_flat else {}
    y = g.Attention("q", "k", "v", *masks, is_causal=is_causal, **counts)
    assert cores(rewritten(g.model(y), keeps)) == ["attention"]


def test_an_attention_node_with_a_cap_is_left():
    g = Graph(23, **SHAPES)
    assert "cap" in reasons(g.model(g.Attention("q", "k", "v", softcap=2.0)))[0]


BLOCK = ["norm affine", "matmul", "attention", "matmul add"]
BLOCK += ["norm affine", "matmul gelu", "matmul add"]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("keep", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)]
)
def test_an_encoder_block_is_seven_steps(precision, tolerance):
    g = Graph(x=["n", "tokens", 16])
    y = g.MatMul(encoder_block(g, g.MatMul("x", g.normal(16, 16) / 4)), g.normal(16, 3))
    feeds = {"x": (2, 5, 16)}, {"x": (1, 1, 16)}
    result = rewritten(g.model(y), *feeds, precision=precision, tolerance=tolerance)
    assert cores(result) == ["matmul", *BLOCK, "matmul"]
    wanted = {"keep": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
    assert {step.type.dtype for step in steps(result)[:-1]} == {wanted[precision]}


def test_an_encoder_block_in_fp16_keeps_its_types():
    g = Graph(dtype=np.float16, x=[2, 5, 16])
    result = rewritten(g.model(encoder_block(g, "x")), tolerance=5e-3)
    assert cores(result) == BLOCK
    assert {step.type.dtype for step in steps(result)} == {TensorProto.FLOAT16}


def test_scores_past_the_range_of_fp16():
    g = Graph(**SHAPES)
    model = g.model(attend(g, g.Mul(scores(g), 1e-5)))
    result, _ = convpack.rewrite(model, precision="fp16")
    assert only(result, "attention")["x"].type.dtype == TensorProto.FLOAT16
    feeds = {name: 300 * x for name, x in random_feeds(model).items()}
    assert_close(truly_rounded(result, feeds), stock_session(model).run(None, feeds), 5e-3)


def test_keeping_a_node_of_an_attention_in_fp32():
    g = Graph(x=[2, 5, 16])
    result, _ = convpack.rewrite(g.model(encoder_block(g, "x")), precision="fp16", keep_fp32="k")
    assert [step["w"].type.dtype for step in steps(result, "matmul")][:2] == [1, 10]


def test_the_report_names_the_new_steps():
    g = Graph(x=[2, 5, 16])
    _, report = convpack.rewrite(g.model(encoder_block(g, "x")))
    assert [node.operator for node in report.fused][:3] == ["Norm", "FullyConnected", "Attention"]
    assert report.arithmetic_share == 1


@pytest.mark.parametrize("keeps_all", [False, True])
def test_a_constant_mask_that_is_repeated_for_each_image(keeps_all):
    g = Graph(x=["n", 3, 5, 8])
    shape = g.Concat(size(g, "x", 0), ints(1, 5, 5), axis=0)
    bias = g.Where(g.Expand(some_flags(5) | keeps_all, shape), 0.0, -3e38)
    y = g.MatMul(g.Softmax(g.Add(g.MatMul("x", swapped(g, "x")), bias)), "x")
    result = rewritten(g.model(g.info(y, ["n", 3, 5, 8])), {"x": (2, 3, 5, 8)})
    assert outline(result) == ["attention"]
    assert settings(only(result, "attention")) == (set() if keeps_all else {"bias"})


def test_masks_of_windows_that_are_repeated_for_each_image():
    g = Graph(x=["n", 4, 3, 5, 8])
    x, shape = (
        g.Reshape("x", ints(-1, 3, 5, 8)),
        g.Concat(size(g, "x", 0), ints(1, 1, 1, 1), axis=0),
    )
    masks = g.Reshape(g.Expand(g.normal(4, 1, 5, 5), shape), ints(-1, 1, 5, 5))
    s = g.Add(g.MatMul(x, swapped(g, x)), g.Add(g.normal(1, 3, 5, 5), masks))
    y = g.info(g.MatMul(g.Softmax(s), x), ["windows", 3, 5, 8])
    assert cores(rewritten(g.model(y), {"x": (2, 4, 3, 5, 8)})) == ["attention"]
