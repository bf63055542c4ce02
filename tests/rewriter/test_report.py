"""The report accounts for every node, and for the work that is left."""

import numpy as np
import pytest
from onnx import helper

import convpack
from support.graphs import Graph, all_nodes, ints, op_counts

X = [1, 8, 4, 4]
CONV = 16 * 8 * 8 * 9


def test_each_node_is_in_a_region_or_left_with_a_reason():
    g = Graph(x=X)
    y = g.LRN(g.Relu(g.conv("x", 8, 8)), size=3, name="no kernel")
    y = g.conv(g.conv(y, 8, 8, name="skipped"), 8, 8)
    found = g.NonZero(y, name="data")
    model = g.model(
        g.info(g.Transpose(found, name="indices"), None, np.int64),
        g.Tanh(g.Hardmax(y, name="no kernel either"), name="alone"),
    )
    result, report = convpack.rewrite(model, skip="skipped")
    assert {left.name: left.reason for left in report.left} == {
        "no kernel": "there is no kernel for it",
        "no kernel either": "there is no kernel for it",
        "skipped": "it matches --skip",
        "data": "the size of its result depends on the data",
        "indices": "it computes sizes or indices",
        "alone": "nothing that gains is next to it (--all rewrites it)",
    }
    left = [node.name for node in all_nodes(result.graph) if node.domain == ""]
    assert [node.name for node in report.left] == left
    taken = [name for region in report.regions for name in region.nodes]
    assert sorted(left + taken) == sorted(node.name for node in model.graph.node)
    assert report.arithmetic_share == pytest.approx(2 / 3)


def foreign(g, tokens):
    weights = g.constant(g.normal(8, 50))
    g.nodes.append(
        helper.make_node("FusedMatMul", [tokens, weights], ["y"], "rest", domain="com.microsoft")
    )
    return "y"


@pytest.mark.parametrize(
    ("rest", "products"),
    [
        (lambda g, t: g.MatMul(t, g.Transpose(t, perm=[0, 2, 1]), name="rest"), 16 * 16 * 8),
        (lambda g, t: g.Einsum(t, t, equation="...ic, ...jc->...ij", name="rest"), 16 * 16 * 8),
        (
            lambda g, t: g.LSTM(
                t, g.normal(1, 128, 8), g.normal(1, 128, 32), hidden_size=32, name="rest"
            ),
            16 * 128 * 40,
        ),
        (
            lambda g, t: g.Attention(t, t, t, q_num_heads=2, kv_num_heads=2, name="rest"),
            2 * 16 * 16 * 8,
        ),
        (foreign, 16 * 8 * 50),
    ],
)
def test_the_share_counts_the_work_that_is_left(rest, products):
    g = Graph(23, x=X)
    tokens = g.Transpose(g.Reshape(g.conv("x", 8, 8), ints(1, 8, 16)), perm=[0, 2, 1])
    model = g.model(rest(g, tokens), domains=["com.microsoft"])
    share = convpack.rewrite(model, skip="rest", verify=False)[1].arithmetic_share
    assert share == pytest.approx(CONV / (CONV + products))


def test_the_share_is_at_the_given_shape():
    g = Graph(x=["n", 8, "h", "w"])
    y = g.conv(g.GlobalAveragePool(g.conv("x", 8, 8)), 8, 8, name="head")
    report = convpack.rewrite(g.model(y), skip="head", input_shapes={"x": (1, 8, 3, 3)})[1]
    assert report.arithmetic_share == pytest.approx(0.9)


def test_a_model_that_is_left_whole_has_no_share():
    g = Graph(x=X)
    report = convpack.rewrite(g.model(g.conv("x", 8, 8)), skip="Conv")[1]
    assert (report.arithmetic_share, len(report.left), report.largest_error) == (0, 1, None)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_added_nodes_are_counted(target):
    g = Graph(x=X, weights=[8, 8, 1, 1])
    model = g.model(g.Conv(g.Hardmax(g.conv("x", 8, 8)), "weights"))
    result, report = convpack.rewrite(model, precision="fp16", target=target)
    assert report.added == {"Cast": op_counts(result)["Cast"], "Transpose": 0}
    assert report.added["Cast"] >= 3


def test_a_shift_that_ends_in_a_concat_is_listed():
    g = Graph(x=X)
    parts = g.Slice("x", ints(1), ints(4), ints(2)), g.Slice("x", ints(0), ints(1), ints(2))
    report = convpack.rewrite(g.model(g.Concat(*parts, axis=2)))[1]
    assert [node.operator for node in report.fused] == ["Shift"]
