"""`convpack quantize`."""

import re

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import convpack
from convpack._cli.convpack import app
from support.graphs import Graph, random_feeds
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
