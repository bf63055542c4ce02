"""What the report says of a lower precision is what the user will see."""

import re
import shlex

import numpy as np
import onnx
import pytest

import convpack
from convpack._rewriter.verify.compare import relative_error
from support.graphs import Graph, ints, random_feeds, truly_rounded
from support.sessions import stock_session

X = [1, 8, 6, 6]


def magnified(g, y):
    """Turns the last digits of y into the first."""
    return g.Sin(g.Mul(y, 200.0))


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda g, y: y,
        lambda g, y: g.conv(g.Sub(g.Relu(g.Add(y, 200.0)), 200.0), 8, 8),
        lambda g, y: g.Floor(g.Mul(y, 1000.0)),
        magnified,
    ],
)
def test_the_drift_is_that_of_true_rounding_at_the_outputs(tmp_path, ending, target):
    g = Graph(x=X)
    model = g.model(ending(g, g.Conv("x", g.normal(8, 8, 3, 3) / 8)))
    np.savez(tmp_path / "x.npz", **(feeds := random_feeds(model)))
    options = {"precision": "fp16", "target": target, "inputs": tmp_path / "x.npz"}
    result, report = convpack.rewrite(model, **options)
    seen = relative_error(*stock_session(model).run(None, feeds), *truly_rounded(result, feeds))
    assert 1e-4 < seen / 1.5 < report.precision_drift < seen * 1.5


@pytest.mark.parametrize(
    ("ending", "why"),
    [
        (lambda g, y: g.Add(y, g.RandomNormalLike(y)), "it is random"),
        (lambda g, y: g.Sqrt(g.Sub(g.Tanh(y), 2.0)), "the original gave no finite value"),
        (lambda g, y: g.info(g.NonZero(g.Greater(y, 99.0)), None, np.int64), "it was empty"),
        (
            lambda g, y: g.info(g.NonZero(g.Relu(g.Sin(g.Mul(y, 1e4)))), None, np.int64),
            "its size depends on a threshold",
        ),
        (
            lambda g, y: g.info(g.ArgMax(g.Sin(g.Mul(y, 1e4))), None, np.int64),
            "it holds integers, of which",
        ),
        (
            lambda g, y: onnx.helper.make_tensor_sequence_value_info(
                g.SplitToSequence(y, ints(4, 4), axis=1), onnx.TensorProto.FLOAT, None
            ),
            "it is not a tensor of numbers",
        ),
    ],
)
def test_an_output_that_cannot_be_compared_is_named(ending, why):
    g = Graph(x=[2, 8, 16, 16])
    y = g.Relu(g.conv("x", 8, 8))
    model = g.model(y, ending(g, g.Tanh(g.conv(y, 8, 8))))
    report = convpack.rewrite(model, precision="fp16")[1]
    name = model.graph.output[1].name
    assert any(f"output {name!r} is not measured: {why}" in line for line in report.warnings)
    assert report.precision_drift < 2e-3


def test_no_figure_is_given_without_a_run():
    g = Graph(x=["n", 8, "h", "w"])
    model = g.model(g.MatMul(g.Flatten(g.conv("x", 8, 1)), g.normal(35, 2)))
    report = convpack.rewrite(model, precision="fp16")[1]
    assert report.precision_drift is None and "was not measured" in report.warnings[-1]


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("depth", [1, 3, 9])
def test_a_large_drift_names_the_tensor_and_flags_that_cure_it(depth, target):
    g, y = Graph(x=X), "x"
    for index in range(depth):
        y = g.conv(y, 8, 8, name=f"layer {index}")
    model = g.model(g.conv(culprit := magnified(g, y), 8, 8))
    options = {"precision": "fp16", "target": target}
    (warning,) = convpack.rewrite(model, **options)[1].warnings
    assert f"past the bound of 2e-02. The first tensor at fault is {culprit!r}" in warning
    words = shlex.split(re.search("and (--.*) cures it", warning)[1])
    if depth == 9:
        assert words == ["--precision", "keep"]
        return
    assert set(words[::2]) == {"--keep-fp32"}
    cured = convpack.rewrite(model, keep_fp32=words[1::2], **options)[1]
    assert not cured.warnings and 0 < cured.precision_drift < 2e-2
