"""The norms, activations and attentions of ONNX Runtime's own domain."""

import math

import numpy as np
import pytest

import convpack
from support.graphs import (
    Graph,
    assert_close,
    op_counts,
    random_feeds,
    rewritten,
    sessions_of,
    stock_session,
)
from support.tokens import cores, linear

MICROSOFT = "com.microsoft"
TOKENS = [2, 5, 16]


def model_of(g, *outputs, shape=TOKENS):
    return g.model(*(g.info(y, shape) for y in outputs), domains=[MICROSOFT])


def product(g, x="x"):
    return g.MatMul(x, g.normal(16, 16) / 4)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    ("op_type", "count", "norm"),
    [
        ("SkipLayerNormalization", 3, "norm affine"),
        ("SkipSimplifiedLayerNormalization", 2, "norm mul"),
    ],
)
def test_the_sum_of_a_skip_norm_goes_to_the_product(opset, op_type, count, norm):
    g, total = Graph(opset, x=TOKENS), "x"
    y = total
    for _ in range(2):
        constants, options = g.normal(count, 16), {"outputs": 4, "domain": MICROSOFT}
        y, _, _, total = getattr(g, op_type)(product(g, y), total, *constants, **options)
        g.nodes[-1].output[1:3] = ["", ""]
    assert cores(rewritten(model_of(g, y, total))) == ["matmul add", norm] * 2


@pytest.mark.parametrize(
    ("op_type", "biases", "activation"),
    [
        ("Gelu", 0, "gelu"),
        ("BiasGelu", 1, "gelu"),
        ("FastGelu", 1, "gelu_tanh"),
        ("QuickGelu", 0, "silu"),
    ],
)
def test_an_activation_goes_to_the_product(op_type, biases, activation):
    g = Graph(x=TOKENS)
    y = getattr(g, op_type)(product(g), *g.normal(biases, 16), domain=MICROSOFT)
    assert cores(rewritten(model_of(g, y))) == [f"matmul {activation}"]


def test_a_fused_matmul():
    g = Graph(x=TOKENS)
    s = g.FusedMatMul("x", "x", transB=1, alpha=0.25, domain=MICROSOFT)
    assert cores(rewritten(model_of(g, g.MatMul(g.Softmax(s), "x")))) == ["attention"]


@pytest.mark.parametrize("op_type", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("extra", [None, "mask", "bias", "causal"])
def test_attention(op_type, extra):
    g, feeds = Graph(x=["n", "tokens", 16]), {"x": (2, 5, 16)}
    mask, bias = "mask" * (extra == "mask"), g.normal(1, 2, 5, 5) if extra == "bias" else ""
    if mask:
        g.inputs.append(g.info(mask, ["n", "tokens"], np.int32))
        feeds[mask] = np.array([[1, 1, 0, 1, 0], [0] * 5], np.int32)
    options = {"num_heads": 2, "unidirectional": int(extra == "causal"), "domain": MICROSOFT}
    if op_type == "Attention":
        y = g.Attention("x", g.normal(16, 48) / 4, g.normal(48), mask, "", bias, **options)
    else:
        y = g.MultiHeadAttention(*(product(g) for _ in "qkv"), g.normal(48), mask, bias, **options)
    # A wholly masked row has its scores added to -10000, which leaves them three digits.
    result = rewritten(
        model_of(g, y, shape=["n", "tokens", 16]), feeds, tolerance=1e-3 if mask else 1e-5
    )
    assert [line for line in cores(result) if line.startswith(("matmul", "attention"))] == [
        "matmul",
        "attention",
    ]
    assert op_type not in op_counts(result)


def assert_computes(model, reference, expected):
    """ONNX Runtime has these for CUDA only."""
    result, _ = convpack.rewrite(model)
    assert cores(result) == expected
    feeds = random_feeds(model)
    want = reference(*(x.astype(np.float64) for x in feeds.values())).astype(np.float32)
    for session in sessions_of(result, "cpu"):
        assert_close(session.run(None, feeds), [want], 1e-5)


@pytest.mark.parametrize("skips", [False, True])
def test_group_norm(skips):
    g = Graph(x=[2, 3, 5, 16], **({"skip": [2, 16]} if skips else {}))
    weights, (gamma, beta, bias) = g.normal(16, 16), g.normal(3, 16)
    options = {"groups": 4, "activation": 1, "epsilon": 0.1, "domain": MICROSOFT}
    norm = g.SkipGroupNorm if skips else g.GroupNorm
    y = norm(g.MatMul("x", weights), gamma, beta, *["skip", bias] * skips, **options)

    def reference(x, skip=None):
        x = (x @ weights + (skip[:, None, None] + bias if skips else 0)).reshape(2, 15, 4, 4)
        x = (x - x.mean((1, 3), keepdims=True)) / np.sqrt(x.var((1, 3), keepdims=True) + 0.1)
        x = x.reshape(2, 3, 5, 16) * gamma + beta
        return x / (1 + np.exp(-x))

    expected = ["matmul add" if skips else "matmul", "norm affine silu"]
    assert_computes(model_of(g, y, shape=[2, 3, 5, 16]), reference, expected)


def test_a_split_gelu_and_a_bias_add():
    g = Graph(x=TOKENS)
    weights, first, second = g.normal(16, 32) / 4, g.normal(32), g.normal(16)
    y = g.BiasSplitGelu(g.MatMul("x", weights), first, domain=MICROSOFT)

    def reference(x):
        value, gate = np.split(x @ weights + first, 2, axis=-1)
        return value * gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2 + second + x

    model = model_of(g, g.BiasAdd(y, second, "x", domain=MICROSOFT))
    assert_computes(model, reference, ["matmul", "map gelu mul add add"])


@pytest.mark.parametrize("options", [{"skip": "gelu"}, {"keep_fp32": "gelu", "precision": "fp16"}])
def test_a_named_node_stays_as_it_is(options):
    g = Graph(x=TOKENS)
    model = model_of(g, linear(g, g.Gelu(product(g), name="gelu", domain=MICROSOFT), 16, 16))
    result, _ = convpack.rewrite(model, **options)
    assert op_counts(result)["Gelu"] == 1
    feeds = random_feeds(model)
    assert_close(*(stock_session(each).run(None, feeds) for each in (result, model)), 5e-3)
