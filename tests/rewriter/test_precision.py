import numpy as np
import onnx
import pytest

import convpack
from support.graphs import Graph, op_counts, rewritten, small_network

FEEDS = {"x": (2, 3, 17, 23)}
TYPES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}


def weight_types(model):
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    return [types[node.input[1]] for node in model.graph.node if node.op_type == "ConvBiasAct"]


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(("precision", "rounding"), [("fp16", 2**-11), ("bf16", 2**-8)])
def test_lowering(device, opset, precision, rounding):
    model = small_network(opset=opset)
    result = rewritten(model, FEEDS, device=device, precision=precision, tolerance=8 * rounding)
    assert set(weight_types(result)) == {TYPES[precision]}
    _, report = convpack.rewrite(model, precision=precision)
    assert report.largest_error < 1e-5 < report.precision_drift < 8 * rounding


def test_fp16_casts_only_at_the_models_edges():
    assert op_counts(convpack.rewrite(small_network(), precision="fp16")[0])["Cast"] == 2


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
def test_a_half_model(device, precision):
    model = small_network(dtype=np.float16)
    tolerance = 8 * (2**-8 if precision == "bf16" else 2**-11)
    result = rewritten(model, FEEDS, device=device, precision=precision, tolerance=tolerance)
    assert set(weight_types(result)) == {TYPES.get(precision, TYPES["fp16"])}


def test_a_rewritten_model_can_be_lowered_later():
    result, _ = convpack.rewrite(convpack.rewrite(small_network())[0], precision="fp16")
    assert set(weight_types(result)) == {TYPES["fp16"]}


def test_weights_that_overflow_keep_their_type():
    g = Graph(x=[1, 8, 4, 4])
    model = g.model(g.Conv(g.conv("x", 8, 8), 1e6 * g.normal(8, 8, 1, 1), name="huge"))
    result, report = convpack.rewrite(model, precision="fp16")
    assert weight_types(result) == [TYPES["fp16"], onnx.TensorProto.FLOAT]
    assert "'huge' keeps its type" in report.warnings[0]


def test_an_overflow_is_reported():
    g = Graph(x=[1, 8, 4, 4])
    model = g.model(g.conv(g.Mul(g.conv("x", 8, 8), 1e6), 8, 8))
    assert "overflows at this precision" in convpack.rewrite(model, precision="fp16")[1].warnings[0]
    assert convpack.rewrite(model, precision="bf16")[1].warnings == []


def test_an_unknown_precision_is_refused():
    with pytest.raises(convpack.ConvpackError, match="'int8', not one of keep, fp16, bf16"):
        convpack.rewrite(small_network(), precision="int8")
