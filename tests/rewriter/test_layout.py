import pytest

from support.graphs import Graph, attributes_of, ints, op_counts, rewritten, small_network

X = [2, 8, 6, 10]


def layouts(model):
    fused = [attributes_of(node) for node in model.graph.node if node.domain == "convpack"]
    return [(node["x_layout"], node["y_layout"]) for node in fused]


def test_a_regions_edges_read_and_write_nchw_themselves(device):
    result = rewritten(small_network(), {"x": (2, 3, 17, 23)}, device=device)
    assert "Transpose" not in op_counts(result)
    assert layouts(result) == [
        ("NCHW", "NHWC"),
        *[("NHWC", "NHWC")] * 6,
        ("NHWC", "NCHW"),
        ("NC", "NC"),
    ]


def resize_to(g, y, sizes):
    return g.Resize(y, "", "", g.Concat(g.Shape(y, end=2), sizes, axis=0))


CARRIERS = {
    "unary": (17, lambda g, y: g.Softplus(g.Tanh(y))),
    "product": (17, lambda g, y: g.Mul(y, g.conv("x", 8, 8))),
    "constants": (17, lambda g, y: g.Max(g.Add(y, g.normal(10)), g.normal(8, 6, 1), 0.5)),
    "slopes": (17, lambda g, y: g.PRelu(y, g.normal(8, 1, 1))),
    "concat": (17, lambda g, y: g.Concat(y, g.Tanh(y), g.normal(2, 8, 6, 3), axis=-1)),
    "split": (13, lambda g, y: g.Concat(*g.Split(y, ints(3, 5), axis=1, outputs=2)[::-1], axis=1)),
    "slice": (13, lambda g, y: g.Slice(y, ints(1, 8), ints(5, -9), ints(2, -3), ints(2, -1))),
    "old slice": (9, lambda g, y: g.Slice(y, starts=[1], ends=[4], axes=[2])),
    "scales": (13, lambda g, y: g.Resize(y, "", [1.0, 1, 2, 1.5])),
    "old scales": (10, lambda g, y: g.Resize(y, [1.0, 1, 2, 1.5])),
    "empty scales": (11, lambda g, y: g.Resize(y, [], [], ints(2, 8, 9, 4))),
    "sizes": (17, lambda g, y: resize_to(g, y, ints(9, 4))),
    "axes": (18, lambda g, y: g.Resize(y, "", [1.5, 3], axes=[3, 2])),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_a_region_carries_on(device, name):
    opset, carrier = CARRIERS[name]
    g = Graph(opset, x=["n", 8, 6, 10])
    model = g.model(g.conv(carrier(g, g.Relu(g.conv("x", 8, 8))), 8, 8))
    result = rewritten(model, {"x": tuple(X)}, device=device)
    assert "Transpose" not in op_counts(result)
    assert layouts(result)[-1] == ("NHWC", "NCHW")


def test_a_tensor_needed_in_both_layouts_is_transposed_once():
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    result = rewritten(g.model(g.conv(y, 8, 8), g.Softmax(y, axis=1), y))
    assert op_counts(result)["Transpose"] == 1


def test_a_carrier_transposes_what_it_takes_from_outside():
    g = Graph(x=X, row=[10])
    y = g.Mul(g.Tanh(g.conv("x", 8, 8)), "x")
    assert op_counts(rewritten(g.model(g.conv(y, 8, 8))))["Transpose"] == 1
    result = rewritten(g.model(g.conv(g.Mul(y, "row"), 8, 8)))
    assert layouts(result) == [("NCHW", "NCHW")] * 2


def test_a_heavy_convolution_has_its_input_transposed():
    g = Graph(x=[2, 32, 6, 10])
    result = rewritten(g.model(g.conv("x", 32, 32), g.conv("x", 32, 32, 1)))
    assert op_counts(result)["Transpose"] == 1
    assert layouts(result) == [("NHWC", "NCHW"), ("NCHW", "NCHW")]


def test_the_models_own_transpositions_cancel():
    g = Graph(x=[2, 6, 10, 8])
    y = g.Transpose(g.conv(g.Transpose("x", perm=[0, 3, 1, 2]), 8, 8), perm=[0, 2, 3, 1])
    result = rewritten(g.model(y, g.Softmax(y)))
    assert "Transpose" not in op_counts(result)
    assert layouts(result) == [("NHWC", "NHWC")]


@pytest.mark.parametrize("keep", [0, 1])
def test_a_mean_over_the_image_is_a_pool(keep):
    g = Graph(18, x=X)
    y = g.conv("x", 8, 8)
    result = rewritten(g.model(g.ReduceMean(y, ints(-1, -2), keepdims=keep)))
    assert op_counts(result) == {"ConvBiasAct": 1, "GlobalPool": 1}
    assert op_counts(rewritten(g.model(g.ReduceMean(y, ints(1, 2)))))["ReduceMean"] == 1
