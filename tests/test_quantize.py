"""`convpack quantize`."""

import re

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import convpack
from convpack._cli.convpack import app
from support.graphs import Graph, default_session, ints, outline, random_feeds, steps
from support.sessions import library_session, stock_session


def old_network():
    """As older exporters write it: opset 11, norms apart, and weights in Constant nodes."""
    g = Graph(x=["n", 3, 12, 12], opset=11)
    top = g.Relu(g.norm(g.conv("x", 3, 16, name="stem"), 16))
    y = g.Relu(g.Add(g.norm(g.conv(top, 16, 16, name="inner"), 16), top))
    model = g.model(g.conv(g.MaxPool(y, kernel_shape=[2, 2]), 16, 8, 1, name="head"))
    for tensor in model.graph.initializer:
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    model.graph.ClearField("initializer")
    onnx.helper.set_model_props(model, {"labels": "猫"})
    return model


SAMPLES = [random_feeds(old_network(), seed, x=(2, 3, 12, 12)) for seed in range(3)]
FILES = [f"{index}.npz" for index in range(3)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, sample in zip(FILES, SAMPLES, strict=True):
        np.savez(name, **sample)


def run(model, *arguments):
    onnx.save(model, "net.onnx")
    words = ["quantize", "net.onnx", "--inputs", *FILES, *arguments]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def drift(original, session):
    pairs = [(stock_session(original).run(None, x)[0], session.run(None, x)[0]) for x in SAMPLES]
    return max(abs(want - got).max() / abs(want).max() for want, got in pairs)


def test_the_result_runs_on_integer_kernels_and_its_drift_is_true(device):
    original = old_network()
    result = run(original)
    assert "Quantized 3 of 3 convolutions, calibrated on 3 input(s)" in result.stdout
    assert result.stderr == "" and "Warning" not in result.stdout
    model = onnx.load("net.int8.onnx")
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 13)]
    assert original.metadata_props[0] in model.metadata_props
    printed = float(re.search(r"drifts by (\S+)", result.stdout)[1])
    assert printed == pytest.approx(drift(original, stock_session(model)), rel=0.06)

    rewritten, report = convpack.rewrite(model)
    assert len(rewritten.graph.node) == 1
    assert [node.operator for node in report.fused if "Conv" in node.operator] == [
        "QuantizedConv"
    ] * 3
    assert outline(rewritten)[1:-1] == ["conv", "conv add", "pool", "conv"]
    assert drift(original, library_session(rewritten, device)) < 0.03


def test_skip_leaves_a_layer_in_floats():
    assert "Quantized 2 of 3" in run(old_network(), "--skip", "in*").stdout
    model = onnx.load("net.int8.onnx")
    (inner,) = (node for node in model.graph.node if node.name == "inner")
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert types[inner.input[1]] == onnx.TensorProto.FLOAT


def quantized_network():
    run(old_network(), "-o", "first.onnx")
    return onnx.load("first.onnx")


def no_convolution():
    g = Graph(x=["n", 3, 12, 12])
    return g.model(g.Relu("x"))


def other_input():
    g = Graph(x=["n", 4, 12, 12])
    return g.model(g.conv("x", 4, 4))


REFUSALS = {
    "is rewritten already": lambda: convpack.rewrite(old_network())[0],
    "is quantized already": quantized_network,
    "no convolution that can be quantized": no_convolution,
    "input 'x' needs float32": other_input,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_writes_nothing(tmp_path, message):
    result = run(REFUSALS[message]())
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "net.int8.onnx").exists()


def test_an_input_is_never_overwritten():
    assert "would overwrite" in run(old_network(), "-o", FILES[1]).stderr


def split_stage():
    """As in a detector. Its parts have other ranges, and one has a Clip that saturates."""
    g = Graph(x=["n", 3, 12, 12])

    def unit(x, channels, filters, factor=1.0):
        y = g.Mul(g.conv(x, channels, filters), g.constant(np.float32(factor)))
        return g.Mul(y, g.Sigmoid(y))

    entry = unit("x", 3, 32)
    first, second = (g.Slice(entry, ints(at), ints(at + 16), ints(1)) for at in (0, 16))
    bounds = (g.constant(np.float32(bound)) for bound in (0, 2))
    parts = {
        "pooled": g.MaxPool(unit(second, 16, 16, 1.5), kernel_shape=[3, 3], pads=[1] * 4),
        "rectified": g.Relu(g.conv(second, 16, 16)),
        "clipped": g.Clip(g.conv(second, 16, 16), *bounds),
        "faint": unit(second, 16, 16, 0.02),
    }
    joined = g.Concat(first, second, *parts.values(), axis=1)
    return g.model(g.conv(joined, 96, 8, 1)), parts


def test_a_concatenation_shares_its_grid_with_the_parts_that_can_take_it(device):
    original, parts = split_stage()
    assert run(original).exit_code == 0
    model = onnx.load("net.int8.onnx")
    onnx.checker.check_model(model, full_check=True)
    rewritten, _ = convpack.rewrite(model)
    (concat,) = steps(rewritten, "concat")
    is_copied = [[each.name for each in part.program] == ["copy"] for part in concat.reads()]
    assert is_copied == [False, False, *(name != "pooled" for name in parts)]
    # ONNX Runtime's own integer kernels ignore the scale that a bias states.
    for session in (default_session(model), library_session(rewritten, device)):
        assert drift(original, session) < 0.03


def test_heads_that_are_flattened_and_joined_stay_in_bytes(device):
    g = Graph(x=["n", 3, 12, 12])
    heads = [g.conv("x", 3, 16), g.conv(g.MaxPool("x", kernel_shape=[2, 2]), 3, 16)]
    original = g.model(g.Sigmoid(g.Concat(*(g.Reshape(y, ints(0, 16, -1)) for y in heads), axis=2)))
    assert run(original).exit_code == 0
    rewritten, _ = convpack.rewrite(onnx.load("net.int8.onnx"))
    (concat,) = steps(rewritten, "concat")
    assert [part.kind for part in concat.reads()] == ["reshape"] * 2
    assert drift(original, library_session(rewritten, device)) < 0.03


def test_a_slice_leaves_the_rest_of_its_tensor_unrounded():
    g = Graph(x=["n", 3, 12, 12])
    wide = g.Mul("x", g.constant(np.float32([1, 1, 1000]).reshape(3, 1, 1)))
    near, far = (g.Slice(wide, ints(a), ints(b), ints(1)) for a, b in ((0, 2), (2, 3)))
    original = g.model(g.conv(near, 2, 8), g.Neg(far))
    assert run(original).exit_code == 0
    session = stock_session(onnx.load("net.int8.onnx"))
    assert drift(original, session) < 0.03
    np.testing.assert_array_equal(session.run(None, SAMPLES[0])[1], -1000 * SAMPLES[0]["x"][:, 2:])


def test_a_gated_image_and_an_average_stay_in_bytes(device):
    g = Graph(x=["n", 3, 12, 12])
    y = g.AveragePool(g.conv("x", 3, 16), kernel_shape=[2, 2])
    y = g.HardSwish(g.conv(g.Concat(y, g.conv(y, 16, 16), axis=1), 32, 16))
    gate = g.Sigmoid(g.conv(g.GlobalAveragePool(y), 16, 16, 1))
    original = g.model(g.conv(g.Mul(y, gate), 16, 8, 1))
    assert run(original).exit_code == 0
    rewritten, _ = convpack.rewrite(onnx.load("net.int8.onnx"))
    *inner, _ = steps(rewritten)
    assert {step.type.dtype.itemsize for step in inner} == {1}
    assert drift(original, library_session(rewritten, device)) < 0.05


def test_an_output_before_a_relu_keeps_its_negative_values():
    g = Graph(x=["n", 3, 12, 12])
    features = g.conv("x", 3, 16)
    original = g.model(features, g.conv(g.Relu(features), 16, 8))
    assert run(original).exit_code == 0
    assert drift(original, stock_session(onnx.load("net.int8.onnx"))) < 0.03
