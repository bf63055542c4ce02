"""What a lower precision converts, and what it keeps in fp32."""

import numpy as np
import onnx
import onnx.inliner
import pytest

import convpack
from support.graphs import (
    Graph,
    assert_close,
    ints,
    op_counts,
    outline,
    random_feeds,
    rewritten,
    small_network,
    steps,
    truly_rounded,
)
from support.sessions import library_session, stock_session

X = [1, 8, 4, 4]
FEEDS = {"x": (2, 3, 17, 23)}
TYPES = {"fp16": "FLOAT16", "bf16": "BFLOAT16"}
HALF, FULL = "FLOAT16", "FLOAT"


def weight_types(model):
    return [step["w"].type.dtype.name for step in steps(model, "conv", "matmul") if step.get("w")]


def node_types(model, *op_types):
    """What the standard nodes of these kinds read."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info)}
    nodes = (node for node in graph.node if node.op_type in op_types)
    return [onnx.TensorProto.DataType.Name(types[node.input[0]]) for node in nodes]


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(("precision", "rounding"), [("fp16", 2**-11), ("bf16", 2**-8)])
def test_lowering(device, opset, precision, rounding):
    model = small_network(opset=opset)
    result = rewritten(model, FEEDS, device=device, precision=precision, tolerance=8 * rounding)
    assert weight_types(result) == [TYPES[precision]] * 6
    _, report = convpack.rewrite(model, precision=precision)
    assert report.largest_error < 1e-5 < report.precision_drift < 8 * rounding


def test_a_region_converts_at_its_own_edges():
    result, report = convpack.rewrite(small_network(), precision="fp16")
    assert op_counts(result).total() == 1 and report.added == {"Cast": 0, "Transpose": 0}


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_a_half_model(device, precision):
    model = small_network(dtype=np.float16)
    tolerance = 8 * (2**-8 if precision == "bf16" else 2**-11)
    result = rewritten(model, FEEDS, device=device, precision=precision, tolerance=tolerance)
    assert set(weight_types(result)) == {TYPES.get(precision, HALF)}


def test_a_rewritten_model_can_be_lowered_later():
    result, _ = convpack.rewrite(convpack.rewrite(small_network())[0], precision="fp16")
    assert set(weight_types(result)) == {HALF}


@pytest.mark.parametrize(
    ("branches", "squares", "last"), [(2, False, HALF), (2, True, FULL), (16, False, FULL)]
)
def test_a_sum_of_a_few_terms_is_lowered_as_adds_would_be(branches, squares, last):
    g = Graph(x=X)
    y = g.Reshape(g.conv("x", 8, 8 * branches), ints(1, branches, *X[1:]))
    y = g.ReduceSum(g.Mul(y, y) if squares else y, ints(1), keepdims=0)
    result, _ = convpack.rewrite(g.model(g.conv(y, 8, 8)), precision="fp16", verify=False)
    assert weight_types(result)[-1] == last


def transformer():
    g = Graph(x=["n", 3, 16, 16])
    y = g.Transpose(g.Reshape(g.conv("x", 3, 16, 4, strides=[4, 4], pads=[0] * 4), ints(0, 16, -1)))
    y = g.Transpose(y, perm=[2, 0, 1])
    for _ in range(2):
        normed = g.LayerNormalization(y, np.ones(16))
        q, k, v = (g.MatMul(normed, g.normal(16, 16) / 4) for _ in range(3))
        scores = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.25))
        y = g.Add(y, g.MatMul(g.MatMul(scores, v), g.normal(16, 16) / 4))
        hidden = g.Relu(g.MatMul(g.LayerNormalization(y, np.ones(16)), g.normal(16, 32) / 4))
        y = g.Add(y, g.MatMul(hidden, g.normal(32, 16) / 6))
    return g.model(g.MatMul(y, g.normal(16, 5)))


def test_a_transformer_is_lowered_whole(device):
    result = rewritten(
        transformer(), {"x": (2, 3, 16, 16)}, device=device, precision="fp16", tolerance=1e-2
    )
    assert set(weight_types(result) + node_types(result, "MatMul")) == {HALF}
    assert op_counts(result)["Cast"] == 0


def test_tensorrt_gets_a_transformer_in_fp16_between_two_casts():
    result, report = convpack.rewrite(transformer(), precision="fp16", target="tensorrt")
    assert node_types(result, "Conv", "MatMul") == [HALF] * 18
    assert op_counts(result)["Cast"] == report.added["Cast"] == 2


def test_tensorrt_gets_no_casts_around_a_norm():
    g = Graph(x=X)
    model = g.model(g.conv(g.Relu(g.norm(g.conv("x", 8, 8), 8)), 8, 8))
    result, _ = convpack.rewrite(model, precision="fp16", target="tensorrt")
    assert outline(result) == ["Cast", "Conv", "BatchNormalization", "Relu", "Conv", "Cast"]


def layer_norm(g, y):
    centred = g.Sub(y, g.ReduceMean(y, axes=[1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[1]), 1e-5)))


def unit_length(g, y):
    y = g.Mul(y, g.Abs("x"))
    return g.Div(y, g.Sqrt(g.Add(g.ReduceSum(g.Mul(y, y), ints(1)), 1e-8)))


def gram_matrix(g, y):
    rows = g.Reshape(y, ints(1, 8, -1))
    sums = g.MatMul(rows, g.Transpose(rows, perm=[0, 2, 1]))
    return g.Unsqueeze(g.Div(sums, 1e5), ints(3))


def masked_softmax(g, y):
    mask = np.array([-1e9, -1e9, -1e9, -1e9, -1e9, -1e9, -1e9, -2e9]).reshape(8, 1, 1)
    return g.Softmax(g.Add(y, mask), axis=1)


def coordinates(g, y):
    """At 3000, fp16 holds only even numbers."""
    moved = g.Add(g.Tanh(y), 3000.0 + np.arange(8.0).reshape(8, 1, 1))
    return g.Sub(g.Transpose(moved, perm=[0, 1, 3, 2]), 3000.0)


def box_areas(g, y):
    sides = g.Mul(g.Sigmoid(y), 640.0)
    areas = g.Mul(sides, g.Transpose(sides, perm=[0, 1, 3, 2]))
    return g.Div(g.Transpose(areas, perm=[0, 1, 3, 2]), 640.0**2)


def sum_over_the_image(g, y):
    total = g.ReduceSum(g.Abs(y), ints(2, 3))
    return g.Div(g.Mul(y, 1000.0), total)


# With the scale and the size of an input that overflows or underflows, and is never verified.
FRAGILE = {
    layer_norm: (300, 4),
    unit_length: (0, 4),
    gram_matrix: (8, 64),
    masked_softmax: (1, 4),
    coordinates: (1, 4),
    box_areas: (3, 4),
    sum_over_the_image: (100, 64),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"verify": False}, {"rewrite_all": True}, {"target": "tensorrt", "verify": False}],
    ids=["default", "unverified", "all", "tensorrt"],
)
@pytest.mark.parametrize("middle", FRAGILE)
def test_what_needs_fp32_keeps_it_at_any_size_and_scale(device, middle, options):
    g, (scale, size) = Graph(x=[1, 8, "h", "w"]), FRAGILE[middle]
    model = g.model(g.conv(middle(g, g.conv("x", 8, 8, 1)), 8, 8, 1))
    result, _ = convpack.rewrite(
        model, precision="fp16", input_shapes={"x": (1, 8, 4, 4)}, **options
    )
    assert HALF in [*weight_types(result), *node_types(result, "Conv")]
    feeds = {"x": scale * random_feeds(model, x=(1, 8, size, size))["x"]}
    expected = stock_session(model).run(None, feeds)
    assert_close(truly_rounded(result, feeds), expected, 4e-3)
    assert_close(library_session(result, device).run(None, feeds), expected, 4e-3)


def test_what_follows_the_last_product_stays_in_fp32():
    g = Graph(x=X)
    boxes = g.Mul(g.Add(g.Sigmoid(g.conv("x", 8, 8)), np.arange(4.0)), 32.0)
    result, _ = convpack.rewrite(g.model(g.Transpose(boxes)), precision="fp16")
    assert weight_types(result) == [HALF]
    assert {step.type.dtype.name for step in steps(result)} == {FULL}


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_the_authors_own_cast_is_respected(target):
    g = Graph(x=X)
    guarded = g.Cast(g.conv("x", 8, 8), to=onnx.TensorProto.FLOAT)
    model = g.model(g.conv(g.Softmax(guarded, axis=1), 8, 8))
    result, _ = convpack.rewrite(model, precision="fp16", target=target)
    assert [*weight_types(result), *node_types(result, "Conv")] == [HALF, HALF]
    # A region may store the result in fp16, but must compute it in fp32, in its function too.
    inlined = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(result))
    assert node_types(inlined, "Softmax") == [FULL]


@pytest.mark.parametrize("factor", [1e6, 1e-9])
def test_weights_that_do_not_fit_keep_their_type(factor):
    g = Graph(x=X)
    model = g.model(g.Conv(g.conv("x", 8, 8), factor * g.normal(8, 8, 1, 1), name="odd"))
    result, report = convpack.rewrite(model, precision="fp16", verify=False)
    assert weight_types(result) == [HALF, FULL]
    assert "'odd' keeps its type, because its weights do not fit" in report.warnings[0]
    assert convpack.rewrite(model, precision="bf16")[1].warnings == []


def test_a_tensor_that_is_seen_to_overflow_keeps_its_type(device):
    g = Graph(x=X)
    y = g.Relu(g.Conv(g.Relu(g.Conv("x", 200 * g.normal(8, 8, 1, 1))), 200 * g.normal(8, 8, 1, 1)))
    model = g.model(g.conv(y, 8, 8, name="last"))
    result = rewritten(model, device=device, precision="fp16", tolerance=4e-3)
    assert weight_types(result) == [HALF, FULL, FULL]
    assert "'last' keeps its type" in convpack.rewrite(model, precision="fp16")[1].warnings[-1]


def test_the_users_data_gives_the_ranges(tmp_path):
    g = Graph(x=X)
    model = g.model(g.conv(g.Relu(g.Conv("x", 100 * g.normal(8, 8, 1, 1))), 8, 8))
    feeds = {"x": 255 * abs(random_feeds(model)["x"])}
    np.savez(tmp_path / "pixels.npz", **feeds)
    blind, _ = convpack.rewrite(model, precision="fp16")
    assert not np.isfinite(truly_rounded(blind, feeds)[0]).all()
    result, _ = convpack.rewrite(model, precision="fp16", inputs=tmp_path / "pixels.npz")
    assert_close(truly_rounded(result, feeds), stock_session(model).run(None, feeds), 4e-3)


@pytest.mark.parametrize("pattern", ["middle", "mid*"])
def test_keep_fp32_keeps_a_node_in_its_region(pattern):
    g = Graph(x=X)
    model = g.model(g.conv(g.Relu(g.conv(g.conv("x", 8, 8), 8, 8, name="middle")), 8, 8))
    result, report = convpack.rewrite(model, precision="fp16", keep_fp32=pattern)
    assert weight_types(result) == [HALF, FULL, HALF] and not report.left
    assert steps(result, "conv")[1].type.dtype.name == FULL
    assert (
        weight_types(convpack.rewrite(model, precision="fp16", keep_fp32="Conv")[0]) == [FULL] * 3
    )
    (warning,) = convpack.rewrite(model, precision="fp16", keep_fp32="absent")[1].warnings
    assert "no node matches the pattern to keep in fp32, 'absent'" in warning


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_skip_leaves_a_nodes_type_alone(target):
    g = Graph(x=X)
    model = g.model(g.conv(g.conv(g.conv("x", 8, 8), 8, 8, name="middle"), 8, 8))
    result, _ = convpack.rewrite(model, precision="fp16", skip="middle", target=target)
    assert sorted(weight_types(result) + node_types(result, "Conv")) == [FULL, HALF, HALF]
    weights = next(node.input[1] for node in result.graph.node if node.name == "middle")
    assert next(t for t in result.graph.initializer if t.name == weights) in g.initializers


def test_strings_have_no_magnitude():
    g = Graph(19, x=X)
    g.inputs.append(g.info("label", [1], object))
    is_cat = g.Equal("label", np.array(["cat"], object))
    model = g.model(g.conv("x", 8, 8), g.info(is_cat, [1], bool))
    assert weight_types(convpack.rewrite(model, precision="fp16")[0]) == [HALF]


def test_an_unknown_precision_is_refused():
    with pytest.raises(convpack.ConvpackError, match="'int8', not one of keep, fp16, bf16"):
        convpack.rewrite(small_network(), precision="int8")
