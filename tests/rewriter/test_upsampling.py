import pytest

from support.graphs import Graph, ints, is_one_region, outline, rewritten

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
    assert outline(result) == ["conv_transpose relu"]


def test_conv_transpose_with_an_output_shape_is_left():
    g = Graph(x=X)
    y = g.ConvTranspose("x", g.normal(8, 8, 3, 3), strides=[2, 2], output_shape=[10, 14])
    assert outline(rewritten(g.model(y))) == ["ConvTranspose"]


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
        (10, lambda g, y: g.Resize(y, [1.0, 1, 0.6, 0.75])),
        (11, lambda g, y: g.Resize(y, [], [], ints(2, 8, 9, 4))),
        (17, lambda g, y: g.Resize(y, "", [1.0, 1, 1.5, 2], mode="linear")),
        (17, lambda g, y: g.Resize(y, "", TWICE, mode="cubic", cubic_coeff_a=-0.5)),
        (17, lambda g, y: g.Resize(y, "", TWICE, nearest_mode="ceil")),
        (18, lambda g, y: g.Resize(y, "", "", ints(8, 12), axes=[2, 3])),
        (19, lambda g, y: g.Resize(y, "", [1.0, 1, 0.7, 1.3], **linear("half_pixel_symmetric"))),
    ],
)
def test_resizes(device, opset, resize):
    g = Graph(opset, x=X)
    result = rewritten(g.model(g.conv(resize(g, g.conv("x", 8, 8)), 8, 8)), device=device)
    assert outline(result) == ["conv", "resize", "conv"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1},
        {"keep_aspect_ratio_policy": "not_larger"},
    ],
)
def test_other_resizes_stay(attributes):
    g = Graph(18, x=X)
    y = g.Resize(g.conv("x", 8, 8), "", "", ints(3, 12), axes=[2, 3], **attributes)
    assert outline(rewritten(g.model(g.conv(y, 8, 8)))) == ["conv", "Resize", "conv"]


def test_conv_transpose_in_three_dimensions(device):
    g = Graph(x=[1, 4, 3, 4, 5])
    y = g.ConvTranspose("x", g.normal(4, 3, 2, 3, 2), strides=[2, 1, 2], group=2)
    assert outline(rewritten(g.model(g.norm(y, 6)), device=device)) == ["conv_transpose"]


def test_a_u_net_is_one_region(device):
    g = Graph(x=["n", 3, "h", "w"])
    top = g.Relu(g.conv("x", 3, 16))
    middle = g.Relu(g.conv(g.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 16))
    y = g.conv(middle, 16, 32, strides=[2, 2])
    y = g.Add(g.ConvTranspose(y, g.normal(32, 16, 2, 2) / 6, strides=[2, 2]), middle)
    y = g.Concat(g.Resize(y, "", TWICE, mode="linear"), top, axis=1)
    result = rewritten(g.model(g.conv(y, 32, 2)), {"x": (2, 3, 8, 12)}, device=device)
    assert is_one_region(result)
