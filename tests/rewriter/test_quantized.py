"""Quantized models from ONNX Runtime's own quantizer."""

import dataclasses
from collections import Counter

import numpy as np
import onnx
import pytest

import convpack
from convpack._rewriter.format.steps import Instruction, Result
from convpack._rewriter.layers import products
from support.graphs import (
    Graph,
    assert_close,
    assert_same,
    ints,
    is_one_region,
    op_counts,
    outline,
    random_feeds,
    steps,
)
from support.quantizer import exact_result, quantized, residual_network
from support.sessions import exposed_session, library_session, stock_session

SHAPE = (2, 3, 19, 22)
FORMS = {
    "qdq_int8": {},
    "qdq_uint8": {"activations": "QUInt8", "per_channel": False},
    "qdq_symmetric": {"ActivationSymmetric": True},
    "qdq_with_activations": {"QDQKeepRemovableActivations": True},
    "qdq_float_bias": {"QuantizeBias": False},
    "qoperator_uint8": {"form": "QOperator", "activations": "QUInt8"},
    "qoperator_int8": {"form": "QOperator", "per_channel": False},
}


def operators(report):
    return Counter(node.operator for node in report.fused)


def example(opset=17, classifies=True, **options):
    model = residual_network(["n", 3, "h", "w"], opset, classifies)
    return quantized(model, [random_feeds(model, seed, x=SHAPE) for seed in range(4)], **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_network_computes_the_same_in_integers(device, form):
    model = example(**FORMS[form])
    result, report = convpack.rewrite(model)
    onnx.checker.check_model(result)
    assert (operators(report)["QuantizedConv"], operators(report)["QuantizedMaxPool"]) == (7, 1)
    assert is_one_region(result)
    assert not report.warnings and convpack.rewrite(result)[0] == result
    for shape in (SHAPE, (1, 3, 40, 7)):
        feeds = random_feeds(model, 9, x=shape)
        for session in (stock_session(result), exposed_session(result, device, use_tf32=0)):
            assert_close(session.run(None, feeds), exact_result(model, feeds), 2.5 / 255)


def test_a_region_stays_in_integers():
    result, _ = convpack.rewrite(example(classifies=False))
    *inner, last = steps(result)
    assert all(step.type.is_grid for step in inner) and last.copied()
    assert {step["w"].type.dtype.name for step in steps(result, "conv")} == {"INT8"}
    kinds = Counter(node.op_type for node in result.functions[0].node)
    assert kinds["QuantizeLinear"] == len(inner) and kinds["DequantizeLinear"] == len(inner) + 6


WIDTHS = {
    "int16": ("QInt16", "QInt16"),
    "uint16_by_int8": ("QUInt16", "QInt8"),
    "uint16_by_uint8": ("QUInt16", "QUInt8"),
    "int16_by_int4": ("QInt16", "QInt4"),
    "int8_by_int4": ("QInt8", "QInt4"),
    "uint8_by_uint4": ("QUInt8", "QUInt4"),
    "int4": ("QInt4", "QInt4"),
    "uint4": ("QUInt4", "QUInt4"),
    "uint4_by_int8": ("QUInt4", "QInt8"),
}


def assert_steps_close(model, result, device, activations, **shapes):
    """A tipped tie moves a value by a step, and finer steps have ties enough to add up."""
    most = 1 if "4" in activations else 2 if "8" in activations else 8
    last = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    scale = next(
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == last.input[1]
    )
    feeds = random_feeds(model, 9, **shapes)
    (want,) = exact_result(model, feeds)
    for session in (stock_session(result), exposed_session(result, device, use_tf32=0)):
        assert np.rint(abs(session.run(None, feeds)[0] - want) / scale).max() <= most


@pytest.mark.parametrize("classifies", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
def test_four_and_sixteen_bits(device, width, classifies):
    activations, weights = WIDTHS[width]
    model = example(17 if classifies else 21, classifies, activations=activations, weights=weights)
    result, report = convpack.rewrite(model)
    onnx.checker.check_model(result)
    assert operators(report)["IntegerConv"] == 6 + classifies and not report.warnings
    assert is_one_region(result)
    assert convpack.rewrite(result)[0] == result
    if "4" in weights and "16" not in activations:
        assert weight_bytes(result) < 0.55 * weight_bytes(
            convpack.rewrite(example(21, classifies))[0]
        )
    for shape in (SHAPE, (1, 3, 40, 7)):
        assert_steps_close(model, result, device, activations, x=shape)


@pytest.mark.parametrize("op_type", ["QuantizeLinear", "DequantizeLinear", "MaxPool"])
def test_four_bits_beside_a_skipped_node(device, op_type):
    model = example(21, False, activations="QUInt4", weights="QInt4")
    computed = {name for node in model.graph.node for name in node.output}
    skipped = [
        node.name
        for node in model.graph.node
        if node.op_type == op_type and node.input[0] in computed
    ][:2]
    result, _ = convpack.rewrite(model, skip=skipped)
    assert set(skipped) <= {node.name for node in result.graph.node} and steps(result, "conv")
    assert_steps_close(model, result, device, "QUInt4", x=SHAPE)


def weight_bytes(model):
    return sum(len(t.raw_data) for t in model.graph.initializer if t.data_type == t.INT8)


@pytest.mark.parametrize(
    ("activations", "weights"), [("QInt8", "QInt8"), WIDTHS["int16"], WIDTHS["uint4"]]
)
def test_transposed_convolutions(device, activations, weights):
    g = Graph(x=[2, 16, 5, 6], opset=21)
    y = g.Relu(
        g.ConvTranspose(
            "x", g.normal(16, 24, 3, 3) / 6, g.normal(24), strides=[2, 2], pads=[1, 0, 1, 0]
        )
    )
    original = g.model(g.ConvTranspose(y, g.normal(24, 8, 1, 2) / 5, g.normal(8), strides=[2, 1]))
    model = quantized(original, [random_feeds(original)], activations=activations, weights=weights)
    result, _ = convpack.rewrite(model)
    assert outline(result) == ["map copy", "conv_transpose", "conv_transpose", "map copy"]
    assert_steps_close(model, result, device, activations)


@pytest.mark.parametrize("op_types", [None, ["Conv"]])
def test_a_shift_joins_its_convolution(device, op_types):
    g = Graph(x=[2, 8, 6, 7])
    y = g.conv("x", 8, 32)
    padded = g.Pad(g.Slice(y, ints(0), ints(16), ints(1)), ints(0, 0, 1, 0, 0, 0, 0, 2))
    moved = g.Slice(padded, ints(0, 2), ints(-1, 2**62), ints(2, 3))
    original = g.model(
        g.conv(
            g.Concat(moved, g.Slice(y, ints(16), ints(32), ints(1)), axis=1),
            32,
            16,
            1,
            strides=[2, 1],
        )
    )
    model = quantized(original, [random_feeds(original)], op_types=op_types)
    result, report = convpack.rewrite(model)
    # The quantizer gives the shifted tensor a scale of its own.
    assert outline(result) == ["map copy", "conv", "map copy", "shift", "conv", "map copy"]
    assert report.fused[-1].operator == "IntegerShiftConv"
    assert_steps_close(model, result, device, "QInt8")


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_result_in_floats(device, precision):
    g = Graph(x=[2, 8, 6, 7])
    original = g.model(g.HardSwish(g.conv("x", 8, 19)))
    model = quantized(
        original,
        [random_feeds(original)],
        op_types=["Conv"],
        OpTypesToExcludeOutputQuantization=["Conv"],
    )
    result, _ = convpack.rewrite(model, precision=precision)
    assert outline(result) == ["map copy", "conv hard_swish"]
    assert_same(model, result, device=device)


def test_tensorrt_gets_no_types_that_it_lacks():
    model = example(21, False, activations="QInt16")
    last = model.graph.node[-1].name
    result, report = convpack.rewrite(model, target="tensorrt", rewrite_all=True, skip=last)
    assert {step.type.dtype.name for step in steps(result, "input", "output")} == {"FLOAT"}
    assert "TensorRT passes no such integers to a plugin" in {left.reason for left in report.left}


def test_integer_inputs_and_outputs_keep_their_types():
    g = Graph(dtype=np.int8, x=[1, 8, 5, 5])
    scale, zero = np.float32(0.02), np.int8(-128)
    weights = g.random.integers(-127, 127, (8, 8, 3, 3)).astype(np.int8)
    model = g.model(
        g.QLinearConv(
            "x", scale, zero, weights, scale, np.int8(0), np.float32(1), zero, pads=[1] * 4
        )
    )
    result, _ = convpack.rewrite(model)
    assert outline(result) == ["conv"]
    feeds = {"x": g.random.integers(-128, 127, (1, 8, 5, 5)).astype(np.int8)}
    (want,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    assert_close(library_session(result, "cpu").run(None, feeds), [want], 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"activations": "QUInt8", "weights": "QUInt8", "per_channel": False},
            "not quantized symmetrically",
        ),
        (
            {
                "form": "QOperator",
                "activations": "QUInt8",
                "weights": "QUInt8",
                "per_channel": False,
            },
            "not symmetric",
        ),
        ({"opset": 21, "weights": "QInt16"}, "its weights have more than 8 bits"),
    ],
)
def test_other_forms_are_left_with_the_reason(options, reason):
    model = example(classifies=False, **options)
    result, report = convpack.rewrite(model)
    assert op_counts(result) == op_counts(model)
    assert sum(reason in left.reason for left in report.left) == 6


@pytest.mark.parametrize(
    ("mode", "opset", "left"),
    [("nearest", 17, []), ("linear", 17, ["Resize"]), ("nearest", 12, [])],
)
def test_a_detectors_neck_and_head_as_qoperators(device, mode, opset, left):
    if left and device == "cuda":
        pytest.skip("ONNX Runtime's own linear Resize of bytes cuts its weights to integers there")
    g = Graph(x=[2, 3, 6, 6], opset=opset)
    roi = np.zeros(0) if opset < 13 else ""
    y = g.Resize(g.conv("x", 3, 16), roi, np.array([1.0, 1, 2, 2]), mode=mode)
    original = g.model(g.conv(g.Softmax(g.conv(y, 16, 16), axis=1), 16, 8, 1))
    feeds = random_feeds(original)
    model = quantized(original, [feeds], "QOperator", "QUInt8", per_channel=False)
    result, _ = convpack.rewrite(model)
    assert [kind for kind in ("Resize", "QLinearSoftmax") if kind in op_counts(result)] == left
    assert_close(library_session(result, device).run(None, feeds), exact_result(model, feeds), 0.01)


def test_a_bias_that_fills_32_bits():
    g = Graph(x=[1, 8, 5, 5])
    weights = g.normal(8, 8, 3, 3) * np.array([1e-9, 1] * 4)[:, None, None, None]
    original = g.model(g.Conv("x", weights, np.full(8, 3.0)))
    feeds = random_feeds(original)
    model = quantized(original, [feeds])
    biases = [
        onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == t.INT32
    ]
    assert max(bias.max() for bias in biases) > 0.99 * 2**31
    result, _ = convpack.rewrite(model)
    assert "Conv" not in op_counts(result)
    assert_close(
        library_session(result, "cpu").run(None, feeds), exact_result(model, feeds), 2 / 255
    )


def test_skip_leaves_a_qlinear_conv_as_it_is():
    model = example(**FORMS["qoperator_uint8"])
    name = next(node.name for node in model.graph.node if node.op_type == "QLinearConv")
    result, report = convpack.rewrite(model, skip=name)
    assert op_counts(result)["QLinearConv"] == 1
    assert (name, "it matches --skip") in [(left.name, left.reason) for left in report.left]


def test_integers_that_are_read_on_another_grid(device):
    g = Graph(x=[1, 8, 5, 5])
    integers = g.QuantizeLinear(g.conv("x", 8, 8), np.float32(0.125), np.uint8(100))
    moved = g.Transpose(integers, perm=[0, 1, 3, 2])
    other = g.DequantizeLinear(moved, np.float32(0.3), np.uint8(7))
    model = g.model(g.Add(other, g.Cast(integers, to=onnx.TensorProto.FLOAT)))
    result, _ = convpack.rewrite(model)
    assert is_one_region(result)
    assert_same(model, result, 1 / 100, device)


def test_weights_that_the_model_quantizes_itself(device):
    g, scale, zero = Graph(x=[1, 8, 5, 5]), np.float32(0.03), np.int8(0)
    x, w = (
        g.DequantizeLinear(g.QuantizeLinear(value, scale, zero), scale, zero)
        for value in ("x", g.normal(8, 8, 3, 3))
    )
    model = g.model(g.Conv(x, w))
    result, report = convpack.rewrite(model)
    assert report.fused[-1].operator == "IntegerConvToFloat"
    assert_same(model, result, device=device)


@pytest.mark.parametrize("tensor", ["x", "y"])
def test_a_wrong_zero_point_fails_verification(monkeypatch, tensor):
    def off_by_one(layer, *arguments, product=products._product):
        product(layer, *arguments)
        (step,) = layer.outputs.values()
        if tensor == "x":
            step["x"].program.insert(
                0, Instruction("add", (*step["x"].operands(), step["x"].type.scale))
            )
            step["x"].program[1] = Instruction("copy", (Result(1),))
        else:
            step.type = dataclasses.replace(step.type, zero=step.type.zero + 1)

    monkeypatch.setattr(products, "_product", off_by_one)
    with pytest.raises(convpack.ConvpackError, match="verification failed at node"):
        convpack.rewrite(example())
