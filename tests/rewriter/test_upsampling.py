import pytest

from support.graphs import Graph, ints, op_counts, rewritten

X = [2, 8, 5, 7]


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"strides": [3, 1], "dilations": [2, 2], "group": 2},
        {"strides": [2, 2], "group": 8},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER", "output_padding": [1, 0]},
        {"strides": [2, 2], "auto_pad": "VALID"},
    ],
)
def test_conv_transpose(device, attributes):
    g = Graph(x=["n", 8, "h", "w"])
    weights = g.normal(8, 16 // attributes.get("group", 1), 3, 4)
    y = g.Relu(g.norm(g.ConvTranspose("x", weights, g.normal(16), **attributes), 16))
    result = rewritten(g.model(y), {"x": tuple(X)}, {"x": (1, 8, 1, 2)}, device=device)
    assert op_counts(result) == {"ConvTransposeBiasAct": 1}


def test_conv_transpose_with_an_output_shape_is_left():
    g = Graph(x=X)
    y = g.ConvTranspose("x", g.normal(8, 8, 3, 3), strides=[2, 2], output_shape=[10, 14])
    assert op_counts(rewritten(g.model(y))) == {"ConvTranspose": 1}


def linear(coordinates):
    return {"mode": "linear", "coordinate_transformation_mode": coordinates}


TWICE = [1.0, 1, 2, 2]


@pytest.mark.parametrize(
    ("opset", "resize"),
    [
        (7, lambda g, y: g.Upsample(y, scales=TWICE)),
        (9, lambda g, y: g.Upsample(y, TWICE, mode="linear")),
        (10, lambda g, y: g.Resize(y, [1.0, 1, 3, 2])),
        (11, lambda g, y: g.Resize(y, [], TWICE, **linear("align_corners"))),
        (13, lambda g, y: g.Resize(y, "", [1.0, 1, 3, 4])),
        (13, lambda g, y: g.Resize(y, "", "", ints(2, 8, 10, 7), **linear("pytorch_half_pixel"))),
        (18, lambda g, y: g.Resize(y, "", [2.0, 3], axes=[-1, 2], mode="linear")),
    ],
)
def test_whole_factors(device, opset, resize):
    g = Graph(opset, x=X)
    result = rewritten(g.model(g.conv(resize(g, g.conv("x", 8, 8)), 8, 8)), device=device)
    assert op_counts(result) == {"ConvBiasAct": 2, "Magnify": 1}


@pytest.mark.parametrize(
    "resize",
    [
        lambda g, y: g.Resize(y, "", [1.0, 1, 1.5, 2], mode="linear"),
        lambda g, y: g.Resize(y, "", TWICE, mode="cubic"),
        lambda g, y: g.Resize(y, "", TWICE, nearest_mode="ceil"),
        lambda g, y: g.Resize(y, "", [1.0, 1, 3, 3], coordinate_transformation_mode="asymmetric"),
    ],
)
def test_other_resizes_stay(resize):
    g = Graph(x=X)
    assert op_counts(rewritten(g.model(g.conv(resize(g, g.conv("x", 8, 8)), 8, 8))))["Resize"] == 1


def test_a_u_net_never_changes_layout(device):
    g = Graph(x=["n", 3, "h", "w"])
    top = g.Relu(g.conv("x", 3, 16))
    middle = g.Relu(g.conv(g.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 16))
    y = g.conv(middle, 16, 32, strides=[2, 2])
    y = g.Add(g.ConvTranspose(y, g.normal(32, 16, 2, 2) / 6, strides=[2, 2]), middle)
    y = g.Concat(g.Resize(y, "", TWICE, mode="linear"), top, axis=1)
    result = rewritten(
        g.model(g.conv(y, 32, 2)), {"x": (2, 3, 8, 12)}, device=device, rewrite_all=False
    )
    assert {node.op_type for node in result.graph.node if not node.domain} == {"Concat"}
