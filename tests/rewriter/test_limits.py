import tracemalloc

import numpy as np
import pytest
from onnx import helper

import convpack
from support.graphs import Graph, ints, op_counts

X = [1, 8, 4, 4]


def model_of_functions(calls):
    """Function i calls those in `calls[i]`, one after another."""
    g = Graph(x=X)
    g.nodes.append(helper.make_node("f0", ["x"], ["y"], domain="mine"))
    model = g.model(g.info("y", X), domains=["mine"])
    for index, callees in enumerate(calls):
        nodes = [helper.make_node("Relu", ["in"], ["v0"])]
        nodes += [
            helper.make_node(f"f{callee}", [f"v{i}"], [f"v{i + 1}"], domain="mine")
            for i, callee in enumerate(callees)
        ]
        function = helper.make_function(
            "mine", f"f{index}", ["in"], nodes[-1].output, nodes, model.opset_import
        )
        model.functions.append(function)
    return model


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([[i + 1] * 10 for i in range(12)] + [[]], "limit of 500,000 nodes"),
        ([[i + 1] for i in range(30)] + [[]], "deeper than the limit of 24"),
        ([[1], [0]], "deeper than the limit of 24"),
    ],
)
def test_functions_that_expand_without_bound(calls, message):
    with pytest.raises(convpack.ConvpackError, match=message):
        convpack.rewrite(model_of_functions(calls))


@pytest.mark.parametrize(
    "huge",
    [
        lambda g: g.ConstantOfShape(ints(2**20, 2**20)),
        lambda g: g.Expand(1.0, ints(2**20, 2**20)),
        lambda g: g.Add(np.ones((2**17, 1)), np.ones(2**17)),
    ],
)
def test_a_huge_constant_is_not_folded(huge):
    g = Graph(x=X)
    result, _ = convpack.rewrite(g.model(g.conv("x", 8, 8), huge(g)), verify=False)
    assert result.ByteSize() < 2**21 and op_counts(result).total() == 2


def test_a_wide_dilation_is_verified_on_a_small_input():
    g = Graph(x=X)
    model = g.model(g.conv("x", 8, 8, dilations=[1000] * 2, pads=[1000] * 4))
    tracemalloc.start()
    report = convpack.rewrite(model)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.fused and not report.warnings and peak < 2**25
