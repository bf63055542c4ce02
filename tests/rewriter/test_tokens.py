"""Products of tokens, and the views, rolls and embeddings around them."""

import numpy as np
import onnx
import pytest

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
    steps,
    truly_rounded,
)
from support.tokens import cores, cut, linear, only, size, whole


@pytest.mark.parametrize(
    ("x", "y"),
    [([2, 3, 4, 5], [2, 3, 5, 6]), ([2, 1, 4, 5], [3, 5, 6]), ([4, 5], [5]), ([5], [2, 5, 3])],
)
def test_a_product_of_two_tensors(x, y):
    g = Graph(x=x, y=y)
    assert cores(rewritten(g.model(g.MatMul("x", "y")))) == ["product"]


@pytest.mark.parametrize(
    ("equation", "x", "y"),
    [
        ("bqc,bchw->bqhw", (2, 3, 4), (2, 4, 5, 6)),
        ("bhwc,hkc->bhwk", (2, 3, 4, 5), (3, 6, 5)),
        ("bchw,bdhw->bdc", (2, 3, 4, 5), (2, 6, 4, 5)),
        ("...ij,...kj", (2, 3, 4, 5), (1, 3, 6, 5)),
        ("bc,bc->b", (2, 3), (2, 3)),
        ("bchw,dc->bdhw", (2, 3, 4, 5), (6, 3)),
        ("bnhd,hdc->bnc", (2, 3, 4, 5), (4, 5, 6)),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_einsum_is_views_and_a_product(equation, x, y, is_constant):
    g = Graph(x=x if is_constant else ["n", *x[1:]], **({} if is_constant else {"y": y}))
    z = g.Einsum("x", g.normal(*y) if is_constant else "y", equation=equation)
    result = rewritten(g.model(z), {"x": x})
    is_linear = is_constant and equation.endswith(("bdhw", "bnc"))
    assert cores(result) == ["matmul" if is_linear else "product"]


@pytest.mark.parametrize("equation", ["ii,ij->j", "ij,jk->k", "ij,kl->ijkl"])
def test_other_einsums_are_left(equation):
    g = Graph(x=[3, 3], y=[3, 3])
    assert reasons(g.model(g.Einsum("x", "y", equation=equation))) == [
        "it is not a product of two tensors"
    ]


def test_weights_on_the_left():
    g = Graph(x=[2, 5, 3])
    assert cores(rewritten(g.model(g.MatMul(g.normal(4, 5), "x")))) == ["matmul"]


def test_a_gemm_of_two_tensors():
    g = Graph(x=[5, 3], y=[4, 5])
    y = g.Gemm("x", "y", transA=1, transB=1, alpha=0.5)
    assert cores(rewritten(g.model(y))) == ["product mul"]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs a newer onnx")
@pytest.mark.parametrize("shape", [(5,), (3, 5, 5), (2, 3, 5, 5)])
@pytest.mark.parametrize("transposes", [0, 1])
def test_a_gemm_with_any_axes_on_its_left(shape, transposes):
    g = Graph(29, x=shape, w=[4, 5])
    model = g.model(g.Gemm("x", "w", transA=transposes, transB=1))
    result, feeds = convpack.rewrite(model)[0], random_feeds(model)
    x = feeds["x"].swapaxes(-1, -2) if transposes and len(shape) > 1 else feeds["x"]
    assert cores(result) == ["product"]
    assert_close(truly_rounded(result, feeds), [x @ feeds["w"].T], 1e-5)


def test_a_bias_with_a_beta_of_zero_counts_for_nothing():
    g = Graph(x=[3, 5])
    y = g.Gemm("x", g.normal(5, 4), np.full(4, np.inf), beta=0.0)
    assert cores(rewritten(g.model(y))) == ["matmul"]


def test_layers_of_one_input_are_one_product():
    g = Graph(x=["n", 8])
    x = g.Tanh("x")
    a = g.Mul(linear(g, x, 8, 16), 0.5)
    early = g.Reshape(a, ints(0, 2, 8))
    b, c = g.Gemm(x, g.normal(8, 8), transB=1), linear(g, x, 8, 5)
    result = rewritten(g.model(early, g.Concat(b, c, axis=1)), {"x": (3, 8)})
    assert [step["w"]["shape"] for step in steps(result, "matmul")] == [(8, 24), (8, 5)]
    assert len(steps(result, "output")) == 2


def test_a_gated_layer():
    g = Graph(x=[2, 3, 8])
    gate = linear(g, "x", 8, 16)
    y = linear(g, g.Mul(g.Mul(gate, g.Sigmoid(gate)), linear(g, "x", 8, 16)), 16, 8)
    assert cores(rewritten(g.model(y))) == ["matmul", "map silu mul", "matmul"]


def test_a_scale_and_a_residual_move_before_views():
    g = Graph(x=["n", 8, "h", "w"])
    y = linear(g, g.Transpose(g.conv("x", 8, 8), perm=[0, 2, 3, 1]), 8, 8)
    y = g.Add(g.Mul(g.Transpose(y, perm=[0, 3, 1, 2]), g.normal(8, 1, 1)), "x")
    result = rewritten(g.model(y), {"x": (2, 8, 8, 8)}, {"x": (1, 8, 3, 5)})
    assert cores(result) == ["conv", "matmul add"]


def test_an_activation_moves_before_views_that_read_sizes():
    g = Graph(x=["n", 8, "h", "w"])
    y = g.conv("x", 8, 8, strides=[2, 2])
    y = g.Reshape(y, g.Concat(size(g, y, 0), ints(8, -1), axis=0))
    y = g.info(g.Relu(g.Transpose(y, perm=[0, 2, 1])), ["n", "tokens", 8])
    assert cores(rewritten(g.model(y), {"x": (2, 8, 5, 7)})) == ["conv relu"]


def test_a_size_that_only_the_core_has_keeps_its_tensor():
    g = Graph(x=["n", 8, "h", "w"])
    image = g.conv("x", 8, 8, strides=[2, 2])
    y = g.Reshape(g.Relu(g.Reshape(image, ints(0, 8, -1))), g.Shape(image))
    result = rewritten(g.model(g.info(y, ["n", 8, "a", "b"])), {"x": (2, 8, 5, 7)})
    assert cores(result) == ["conv", "map relu"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda g, y: g.Mul(y, g.normal(8)), "map mul"),
        (lambda g, y: g.Add(y, "r"), "map add"),
        (lambda g, y: g.PRelu(y, g.normal(8)), "map leaky_relu"),
    ],
)
def test_what_is_not_along_the_channels_stays_after_the_views(after, expected):
    g = Graph(x=[8, 8, 8], r=[8, 8, 8])
    y = after(g, g.Transpose(linear(g, "x", 8, 8), perm=[2, 1, 0]))
    assert cores(rewritten(g.model(y))) == ["matmul", expected]


def roll(g, x, axis, start):
    return g.Concat(cut(g, x, axis, start), cut(g, x, axis, 0, start), axis=axis)


def test_rolls_are_one_step():
    g = Graph(x=["n", 6, 7, 8], r=[6, 7, 8])
    result = whole(g.model(g.Add(roll(g, roll(g, "x", 1, 2), 2, -3), "r")), {"x": (2, 6, 7, 8)})
    assert outline(result) == ["roll add"]
    assert only(result, "roll")["shifts"] == (0, -2, 3, 0)


@pytest.mark.parametrize(
    "trap",
    [
        lambda g: g.Concat(cut(g, "x", 1, 3), cut(g, "x", 1, 0, 2), axis=1),
        lambda g: g.Concat(cut(g, "x", 1, 2), cut(g, "y", 1, 0, 2), axis=1),
        lambda g: g.Concat(cut(g, "x", 1, 3), cut(g, "x", 1, 0, 3), axis=2),
        lambda g: roll(g, "x", 0, 3),
    ],
)
def test_other_slices_are_no_roll(trap):
    g = Graph(x=["n", 6, 4], y=["n", 6, 4])
    assert not steps(whole(g.model(trap(g)), dict.fromkeys("xy", (2, 6, 4))), "roll")


@pytest.mark.parametrize("repeats", [False, True])
def test_a_class_token_and_positions(repeats):
    g = Graph(x=["n", 3, 8, 8])
    patches = g.Reshape(g.conv("x", 3, 8, 4, strides=[4, 4], pads=[0] * 4), ints(0, 8, -1))
    shape = g.Concat(size(g, "x", 0), ints(1, 1), axis=0)
    token = (g.Tile if repeats else g.Expand)(g.normal(1, 1, 8), shape)
    y = g.Add(g.Concat(token, g.Transpose(patches, perm=[0, 2, 1]), axis=1), g.normal(1, 5, 8))
    model = g.model(g.info(linear(g, y, 8, 8), ["n", 5, 8]))
    result = rewritten(model, {"x": (3, 3, 8, 8)}, precision="fp16", tolerance=5e-3)
    assert cores(result) == ["conv", "concat", "map add", "matmul"]


@pytest.mark.parametrize(("stride", "is_view"), [(6, True), (5, False)])
def test_strides_as_indices(stride, is_view):
    g = Graph(x=["n", 6])
    rows = g.Range(np.int64(0), g.Squeeze(size(g, "x", 0)), np.int64(1))
    indices = g.Add(g.Unsqueeze(g.Mul(rows, np.int64(stride)), ints(0)), np.arange(6).reshape(6, 1))
    y = g.Gather(g.Reshape(linear(g, "x", 6, 6), ints(-1)), indices)
    assert is_one_region(rewritten(g.model(g.info(y, [6, "n"])), {"x": (4, 6)})) == is_view


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "turned"), [([2, 3, 5, 8], 8), ([2, 5, 24], 4)])
def test_the_rotary_node(shape, turned, interleaved):
    g = Graph(23, x=shape)
    tables, positions = g.normal(2, 9, turned // 2), g.random.integers(0, 9, (2, 5))
    options = {"interleaved": interleaved, "num_heads": 3, "rotary_embedding_dim": turned}
    result = whole(g.model(g.RotaryEmbedding("x", *tables, positions, **options)))
    assert is_one_region(result)
    assert len(steps(result, "map")) == 1


@pytest.mark.parametrize(
    ("negated", "other", "is_rotary"),
    [((4, 8, 1), (0, 4, 1), True), ((1, 8, 2), (0, 8, 2), True), ((0, 4, 1), (4, 8, 1), False)],
)
def test_a_written_rotary_embedding(negated, other, is_rotary):
    g = Graph(x=["n", 3, 5, 8])
    parts = [g.Neg(cut(g, "x", 3, *negated)), cut(g, "x", 3, *other)]
    if other[2] == 2:
        stack = g.Concat(*(g.Unsqueeze(part, ints(-1)) for part in parts), axis=-1)
        swapped = g.Reshape(stack, g.Shape("x"))
    else:
        swapped = g.Concat(*parts, axis=-1)
    y = g.Add(g.Mul("x", g.normal(5, 8)), g.Mul(swapped, g.normal(5, 8)))
    result = whole(g.model(g.info(y, ["n", 3, 5, 8])), {"x": (2, 3, 5, 8)})
    assert (len(cores(result)) == 1) == is_rotary


@pytest.mark.parametrize(("read", "rows"), [((0, 1), 1), ((-2, 9), 2), ((1, 6), 6)])
def test_only_the_tokens_that_are_read_are_computed(read, rows):
    g = Graph(x=["n", 6, 8], gate=["n", 1, 8])
    x = g.Add("x", linear(g, g.Add("x", g.normal(6, 8)), 8, 8))
    y = g.Mul(g.Add(x, linear(g, g.LayerNormalization(x, g.normal(8)), 8, 8)), "gate")
    result = rewritten(g.model(cut(g, y, 1, *read)), {"x": (2, 6, 8), "gate": (2, 1, 8)})
    first = steps(result, "matmul")[0]["x"]
    assert (first["end"] - first["start"] if first.kind == "slice" else 6) == rows


@pytest.mark.parametrize("axis", [1, 2])
def test_tokens_that_others_need_are_computed(axis):
    g = Graph(x=[2, 6, 8])
    x = linear(g, "x", 8, 8)
    y = g.LayerNormalization(x, g.normal(8), axis=axis)
    result = rewritten(g.model(cut(g, y, 1, 0, 1), *[cut(g, x, 1, 1, 2)] * (axis == 2)))
    assert only(result, "matmul")["x"].kind == "input"


def test_products_read_swapped_rows_as_they_lie():
    g = Graph(x=["n", 5, 8])
    y = g.Softmax(linear(g, g.Transpose("x", perm=[1, 0, 2]), 8, 16), axis=0)
    y = g.Reshape(g.Gemm(g.Reshape(y, ints(-1, 16)), g.normal(16, 8)), ints(5, -1, 8))
    y = g.info(g.Add(g.Transpose(y, perm=[1, 0, 2]), "x"), ["n", 5, 8])
    result = rewritten(g.model(y), {"x": (3, 5, 8)}, {"x": (5, 5, 8)})
    x, first, last = steps(result, "input", "matmul")
    assert [first["x"]] == last.operands() == [x]


@pytest.mark.parametrize("seed", range(40))
def test_random_views_between_layers(seed):
    """Sizes repeat, so that a wrong axis still fits."""
    g, shape, y = Graph(seed=seed, x=["n", 4, 4, 4]), [4, 4, 4, 4], "x"
    random, earlier = g.random, {}
    for _ in range(10):
        earlier.setdefault(tuple(shape), y)
        axis = int(random.integers(len(shape)))
        match random.integers(8):
            case 0:
                y = linear(g, y, shape[-1], shape[-1])
            case 1:
                y = g.LayerNormalization(y, g.normal(shape[-1]), axis=max(axis, len(shape) - 2))
            case 2 | 3:
                order = random.permutation(len(shape)).tolist()
                y, shape = g.Transpose(y, perm=order), [shape[each] for each in order]
            case 4:
                shape = [[4, 4, 4, 4], [16, 4, 4], [4, 16, 4], [64, 4], [8, 8, 4]][
                    random.integers(5)
                ]
                y = g.Reshape(y, ints(-1, *shape[1:]))
            case 5:
                y = g.Mul(y, g.normal(shape[axis], *[1] * (len(shape) - 1 - axis)))
            case 6:
                y = g.Add(y, earlier[tuple(shape)])
            case 7:
                y = g.Mul(y, g.Sigmoid(y))
    y = g.info(cut(g, linear(g, y, shape[-1], 3), len(shape) - 2, 1, 2), [None] * len(shape))
    options = {"input_shapes": {"x": (4, 4, 4, 4)}, "tolerance": 1e-4}
    assert is_one_region(rewritten(g.model(y), {"x": (4, 4, 4, 4)}, **options))
