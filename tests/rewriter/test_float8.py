"""Models with fp8 (e4m3) Q and DQ. Scales are powers of two, so that no tie can tip."""

import ml_dtypes
import numpy as np
import pytest

import convpack
from support.graphs import (
    Graph,
    assert_same,
    is_one_region,
    op_counts,
    outline,
    rewritten,
    spoil_biases,
    steps,
)

E4M3 = ml_dtypes.float8_e4m3fn
X, SCALE = [2, 8, 6, 6], 2.0**-4


def grid(scale=SCALE):
    return np.array(scale), np.zeros(np.shape(scale), E4M3)


def rounded(g, x, scale=SCALE, **axis):
    return g.DequantizeLinear(g.QuantizeLinear(x, *grid(scale), **axis), *grid(scale), **axis)


def stored(g, *shape, scale=SCALE, **axis):
    return g.DequantizeLinear((4 * g.normal(*shape)).astype(E4M3), *grid(scale), **axis)


def scales(g, count):
    return 2.0 ** g.random.integers(-6, -3, count)


LAYERS = {
    "stored": lambda g, x: g.Conv(x, stored(g, 16, 8, 3, 3)),
    "per_filter": lambda g, x: g.Conv(x, stored(g, 16, 8, 3, 3, scale=scales(g, 16), axis=0)),
    "depthwise": lambda g, x: g.Conv(x, stored(g, 8, 1, 3, 3), group=8),
    "from_floats": lambda g, x: g.Conv(x, rounded(g, g.normal(8, 8, 1, 1), scales(g, 8), axis=0)),
    "linear": lambda g, x: g.MatMul(x, g.Transpose(rounded(g, g.normal(5, 6)))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_rounds_its_own_result(device, name):
    g = Graph(19, x=X)
    y = rounded(g, g.Relu(LAYERS[name](g, rounded(g, "x"))))
    result = rewritten(g.model(y), device=device, tolerance=0)
    core = "matmul" if name == "linear" else "conv"
    assert outline(result) == ["map float8", f"{core} relu float8"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_half_rounds_as_a_q_does(device, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].astype(dtype)
    g = Graph(19, dtype, x=[len(x)])
    result = rewritten(
        g.model(rounded(g, "x", 4.0)), {"x": x}, device=device, tolerance=0, rewrite_all=True
    )
    assert is_one_region(result)


def test_readers_with_a_dq_each_share_the_rounding(device):
    g = Graph(19, x=X)
    narrow = g.QuantizeLinear("x", *grid())
    inner, shortcut = (g.DequantizeLinear(narrow, *grid()) for _ in range(2))
    y = rounded(g, g.Add(g.Conv(inner, stored(g, 8, 8, 1, 1)), shortcut))
    result = rewritten(g.model(y), device=device, tolerance=0)
    assert outline(result) == ["map float8", "conv add float8"]


def test_the_layers_between_roundings_go_to_fp16():
    g = Graph(19, x=X)
    y = rounded(g, g.Relu(g.Conv(rounded(g, "x"), stored(g, 16, 8, 3, 3))))
    model = g.model(rounded(g, g.Conv(y, stored(g, 8, 16, 1, 1))))
    result, report = convpack.rewrite(model, precision="fp16")
    assert [step["w"].type.dtype.name for step in steps(result, "conv")] == ["FLOAT16"] * 2
    assert report.precision_drift < 0.13


LEFT = {
    "no saturation": lambda g: g.DequantizeLinear(
        g.QuantizeLinear("x", *grid(), saturate=0), *grid()
    ),
    "two scales": lambda g: g.DequantizeLinear(g.QuantizeLinear("x", *grid()), *grid(0.5)),
    "a scale for each channel": lambda g: rounded(g, "x", scales(g, 8), axis=1),
}


@pytest.mark.parametrize("name", LEFT)
def test_other_roundings_are_left_with_the_reason(name):
    g = Graph(19, x=X)
    model = g.model(g.Conv(LEFT[name](g), stored(g, 8, 8, 3, 3)))
    result, report = convpack.rewrite(model)
    assert [left.operator for left in report.left] == ["QuantizeLinear", "DequantizeLinear"]
    assert all("one and the same scale" in left.reason for left in report.left)
    assert_same(model, result)


def test_tensorrt_keeps_its_own_fp8_layers():
    g = Graph(19, x=X)
    model = g.model(g.Conv(rounded(g, "x"), stored(g, 8, 8, 3, 3)))
    assert op_counts(convpack.rewrite(model, target="tensorrt")[0]) == op_counts(model)


def test_verification_sees_through_the_rounding(monkeypatch):
    g = Graph(19, x=X)
    model = g.model(rounded(g, g.Conv(rounded(g, "x"), stored(g, 8, 8, 1, 1), g.normal(8))))
    spoil_biases(monkeypatch, 1.05)
    with pytest.raises(convpack.ConvpackError, match="of its results are off"):
        convpack.rewrite(model)
