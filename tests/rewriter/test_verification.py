"""Planted faults are caught, and correct rewrites of awkward models are not refused."""

import numpy as np
import pytest

import convpack
from convpack import _runtime
from convpack._passes import carriers
from convpack._rules.epilogue import Epilogue
from support.graphs import Graph, small_network

X = [2, 8, 6, 6]


@pytest.fixture
def slightly_wrong_tables(monkeypatch):
    table = Epilogue.table
    monkeypatch.setattr(Epilogue, "table", lambda self: table(self) * np.float32(1.001))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_wrong_node_is_named_even_behind_a_softmax(slightly_wrong_tables, dtype):
    g = Graph(dtype=dtype, x=X)
    model = g.model(g.Softmax(g.Mul(g.Flatten(g.conv("x", 8, 8, name="my conv")), 1e-4)))
    with pytest.raises(convpack.ConvpackError, match=r"node 'my conv'.*1\.0e-03.*--skip 'my conv'"):
        convpack.rewrite(model)
    assert convpack.rewrite(model, skip=["my conv"])[1].fused == []
    assert convpack.rewrite(model, verify=False)[1].largest_error is None


def test_a_wrong_layout_is_caught_at_the_regions_exit(monkeypatch):
    monkeypatch.setattr(carriers, "permute_axes", lambda *arguments: None)
    g = Graph(x=X)
    y = g.conv("x", 8, 8)
    flipped = g.Slice(y, *(np.array([n]) for n in (-1, -99, 2, -1)))
    model = g.model(g.Mul(g.Flatten(g.conv(flipped, 8, 8, name="last")), [0.0]))
    with pytest.raises(convpack.ConvpackError, match=r"region ends at node 'last'"):
        convpack.rewrite(model)


@pytest.mark.parametrize(
    "awkward",
    [
        lambda g, y: g.conv(g.Add(y, g.RandomNormalLike(y)), 8, 8),
        lambda g, y: g.conv(g.Floor(g.Mul(y, 1e6)), 8, 8),
        lambda g, y: g.conv(g.Log(y), 8, 8),
        lambda g, y: g.Sigmoid(g.Sub(g.Flatten(g.norm(y, 8)), 19.0)),
    ],
)
def test_awkward_models_pass(awkward):
    g = Graph(x=X)
    report = convpack.rewrite(g.model(awkward(g, g.norm(g.conv("x", 8, 8), 8))))[1]
    assert report.fused and report.largest_error is not None


def test_integer_inputs():
    g = Graph()
    g.inputs.append(g.info("ids", ["n", "length"], np.int64))
    embedded = g.Transpose(g.Gather(g.normal(10, 8), "ids"), perm=[0, 2, 1])
    report = convpack.rewrite(g.model(g.Relu(g.Conv(embedded, g.normal(8, 8, 3)))))[1]
    assert (len(report.fused), report.warnings) == (1, [])


def test_a_size_that_cannot_be_guessed_asks_for_a_shape():
    g = Graph(x=["n", 8, "h", "w"])
    model = g.model(g.MatMul(g.Flatten(g.conv("x", 8, 1)), g.normal(35, 2)))
    assert "--input-shape for 'x'" in convpack.rewrite(model)[1].warnings[0]
    result, report = convpack.rewrite(model, input_shapes={"x": (1, 8, 5, 7)})
    assert (report.warnings, result.graph.input) == ([], model.graph.input)


def test_without_onnxruntime(monkeypatch, request):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    monkeypatch.delattr(_runtime, "import_onnxruntime")
    report = convpack.rewrite(small_network(), input_shapes={"x": (1, 3, 9, 8)})[1]
    assert report.warnings == [] and report.largest_error < 1e-5
    request.getfixturevalue("slightly_wrong_tables")
    with pytest.raises(convpack.ConvpackError, match="node 'stem'"):
        convpack.rewrite(small_network())
