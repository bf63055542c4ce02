"""Models as quantization-aware training exports them: float weights behind a Q and a DQ."""

import numpy as np
import onnx
import pytest

import convpack
from support.graphs import Graph, ints, is_one_region, op_counts, outline, rewritten, steps

X, SCALE = [2, 8, 6, 6], 2.0**-4


def activation(g, x, highest=None):
    """Scales are powers of two, so that sums are exact and no tie can tip."""
    grid = np.float32(SCALE), np.uint8(40)
    integers = g.QuantizeLinear(x, *grid)
    if highest is not None:
        integers = g.Clip(integers, np.uint8(3), np.uint8(highest))
    return g.DequantizeLinear(integers, *grid)


def weights(g, *shape, axis=0, narrow=False):
    count = () if axis is None else shape[axis]
    grid = np.float32(2.0) ** g.random.integers(-8, -5, count).astype("f"), np.zeros(count, np.int8)
    per_axis = {} if axis is None else {"axis": axis}
    integers = g.QuantizeLinear(g.Mul(g.normal(*shape), 0.25), *grid, **per_axis)
    if narrow:
        integers = g.Clip(integers, np.int8(-63), np.int8(63))
    return g.DequantizeLinear(integers, *grid, **per_axis)


def weight_types(model):
    return [s["w"].type.dtype.name for s in steps(model, "conv", "conv_transpose", "matmul")]


LAYERS = {
    "per_filter": lambda g, x: g.Conv(x, weights(g, 16, 8, 3, 3)),
    "per_tensor": lambda g, x: g.Conv(x, weights(g, 16, 8, 3, 3, axis=None)),
    "narrow": lambda g, x: g.Conv(x, weights(g, 8, 1, 3, 3, narrow=True), group=8),
    "transposed": lambda g, x: g.ConvTranspose(x, weights(g, 8, 4, 2, 2, axis=1), strides=[2, 2]),
    "linear": lambda g, x: g.MatMul(x, g.Transpose(weights(g, 5, 6))),
    "gemm": lambda g, x: g.Gemm(g.Flatten(x), weights(g, 5, 288), transB=1),
    "keras": lambda g, x: g.Conv(x, g.Transpose(weights(g, 3, 3, 8, 4, axis=3), perm=[3, 2, 0, 1])),
    "keras_depthwise": lambda g, x: g.Conv(
        x,
        g.Transpose(g.Reshape(weights(g, 3, 3, 8, 1, axis=2), ints(3, 3, 1, 8)), perm=[3, 2, 0, 1]),
        group=8,
    ),
    "after_a_pool": lambda g, x: g.Conv(g.MaxPool(x, kernel_shape=[2, 2]), weights(g, 8, 8, 1, 1)),
    "after_a_resize": lambda g, x: g.Conv(
        g.Concat(g.Resize(g.Relu(x), "", np.array([1, 1, 1.0, 2])), x, axis=3),
        weights(g, 8, 8, 1, 1),
    ),
}


@pytest.mark.parametrize("highest", [None, 60])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_multiplies_integers(device, name, highest):
    g = Graph(x=X)
    y = g.Relu(LAYERS[name](g, activation(g, "x", highest)))
    result = rewritten(g.model(activation(g, y, highest)), device=device, tolerance=0)
    assert is_one_region(result) and weight_types(result) == ["INT8"]
    assert all(step.type.is_grid for step in steps(result)[:-1])


def test_a_norm_that_was_not_folded_joins_the_layer(device):
    g = Graph(x=X)
    y = g.Div(g.Conv(activation(g, "x"), weights(g, 8, 8, 3, 3)), 1 + g.normal(8, 1, 1) ** 2)
    result = rewritten(g.model(g.Relu(g.norm(y, 8))), device=device)
    assert len(outline(result)) == 2 and weight_types(result) == ["INT8"]


@pytest.mark.parametrize("pool", ["AveragePool", "LpPool"])
def test_a_layer_whose_input_is_not_quantized_keeps_its_rounded_floats(device, pool):
    g = Graph(x=X)
    y = getattr(g, pool)(activation(g, "x"), kernel_shape=[3, 3])
    result = rewritten(g.model(g.Conv(y, weights(g, 8, 8, 1, 1))), device=device)
    assert weight_types(result) == ["FLOAT"]


def test_scales_that_a_reshape_would_mix_stay_where_they_are(device):
    g = Graph(x=X)
    mixed = g.Reshape(weights(g, 4, 16, 1, 1), ints(8, 8, 1, 1))
    model = g.model(g.conv(g.Conv(activation(g, "x"), mixed), 8, 8))
    assert op_counts(rewritten(model, device=device))["Conv"] == 1


def test_integers_that_others_read_are_not_clipped(device):
    g, grid = Graph(x=X), (np.float32(SCALE), np.uint8(40))
    integers = g.QuantizeLinear("x", *grid)
    y = g.DequantizeLinear(g.Clip(integers, np.uint8(30), np.uint8(50)), *grid)
    model = g.model(g.Conv(y, weights(g, 8, 8, 1, 1)), g.Cast(integers, to=onnx.TensorProto.FLOAT))
    assert weight_types(rewritten(model, device=device, tolerance=0)) == ["INT8"]


def test_rewriting_again_changes_nothing():
    g = Graph(x=X)
    once, _ = convpack.rewrite(g.model(LAYERS["after_a_pool"](g, activation(g, "x", 60))))
    assert convpack.rewrite(once)[0] == once
