"""Planted faults are caught, and correct rewrites of awkward models are not refused."""

import dataclasses

import numpy as np
import onnx
import pytest

import convpack
from convpack import _runtime
from convpack._rewriter import partition
from convpack._rewriter.canonical import fold, opset, sizes
from convpack._rewriter.format import nodes
from convpack._rewriter.verify import evaluate
from convpack._rewriter.verify.verifier import Verifier
from support.graphs import Graph, endless_loop, ints, small_network, spoil_biases

X = [2, 8, 6, 6]


@pytest.fixture
def slightly_wrong_biases(monkeypatch):
    spoil_biases(monkeypatch, 1.002)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_wrong_node_is_named_even_behind_a_softmax(slightly_wrong_biases, dtype):
    g = Graph(dtype=dtype, x=X)
    model = g.model(g.Softmax(g.Mul(g.Flatten(g.conv("x", 8, 8, name="my conv")), 1e-4)))
    with pytest.raises(convpack.ConvpackError, match=r"node 'my conv'.*e-0[34].*--skip 'my conv'"):
        convpack.rewrite(model)
    assert convpack.rewrite(model, skip=["my conv"])[1].fused == []
    assert convpack.rewrite(model, verify=False)[1].largest_error is None


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_a_computed_constant_keeps_its_rounding_to_a_half_type(kind):
    """The cube makes half a step of either type more than verification allows."""
    g = Graph(x=X)
    bits = 11 if kind == onnx.TensorProto.FLOAT16 else 8
    rounded = g.Cast(g.Cast(g.Sqrt(np.float32((1 + 0.98 * 2.0**-bits) ** 2)), to=kind), to=kind)
    y = g.Cast(g.Mul(g.Cast("x", to=kind), rounded), to=onnx.TensorProto.FLOAT)
    report = convpack.rewrite(g.model(g.conv(g.Mul(g.Mul(y, y), y), 8, 8)))[1]
    assert report.regions and report.largest_error < 1e-5


@pytest.mark.parametrize(("factor", "sides"), [(1, (64, 96)), (32, (16, 24))])
def test_an_upscaler_is_verified_on_a_small_picture(monkeypatch, factor, sides):
    def run_original(*arguments, own=Verifier.run_original):
        seen.append(own(*arguments))
        return seen[-1]

    seen = []
    monkeypatch.setattr(Verifier, "run_original", run_original)
    g = Graph(x=["n", 16, "h", "w"])
    large = g.Resize("x", "", np.float32([1, 1, factor, factor]))
    assert convpack.rewrite(g.model(g.conv(large, 16, 16, 9)))[1].largest_error < 1e-4
    assert seen == [{"x": (1, 16, *sides)}]


def test_wrong_wiring_is_caught_at_the_regions_exit(monkeypatch):
    def crossed(layers, wanted, join=partition.join):
        region = join(layers, wanted)
        return dataclasses.replace(region, inputs=region.inputs[::-1])

    monkeypatch.setattr(partition, "join", crossed)
    g = Graph(x=X, other=X)
    y = g.Add(g.conv("x", 8, 8, name="last"), "other")
    model = g.model(g.info(g.ArgMax(g.Hardmax(y)), dtype=np.int64))
    with pytest.raises(convpack.ConvpackError, match=r"starting at node 'last'"):
        convpack.rewrite(model)


def test_advice_covers_every_node_at_fault(slightly_wrong_biases):
    with pytest.raises(
        convpack.ConvpackError, match=r"'stem'.*--skip Conv --skip gemm16 avoids it"
    ):
        convpack.rewrite(small_network())
    assert convpack.rewrite(small_network(), skip=["Conv", "gemm16"])[1].nodes_after


@pytest.mark.parametrize(
    "hide",
    [
        lambda g, y: g.conv(g.Floor(y), 8, 8),
        lambda g, y: g.conv(g.Cast(g.Greater(g.Transpose(y, perm=[0, 1, 3, 2]), 0.0), to=1), 8, 8),
        lambda g, y: g.TopK(g.LRN(y, size=3), ints(2), outputs=2)[0],
    ],
)
def test_a_threshold_hides_no_change_that_was_made_before_the_layers(monkeypatch, hide):
    monkeypatch.setattr(opset, "old_nearest_mode", lambda node: "ceil")
    g = Graph(10, x=X)
    y = g.Resize(g.conv("x", 8, 8), np.array([1, 1, 1.5, 1.5]), name="resize")
    with pytest.raises(convpack.ConvpackError, match=r"at node 'resize'\. No --skip was found"):
        convpack.rewrite(g.model(hide(g, y)), precision="bf16")


def test_a_size_that_is_wrongly_taken_as_fixed_shows_at_a_second_shape(monkeypatch):
    dim_of = sizes.dim_of
    monkeypatch.setattr(sizes, "dim_of", lambda value, axis: dim_of(value, axis) if axis else 1)
    g = Graph(x=["n", 8, 6, 6])
    batch = g.Cast(g.Shape("x", end=1), to=1)
    with pytest.raises(convpack.ConvpackError, match="verification failed"):
        convpack.rewrite(g.model(g.Mul(g.conv("x", 8, 8), batch)))


@pytest.mark.parametrize(
    ("word", "message"), [("abs", "fault in convpack's kernels"), ("ulcr", "with the library")]
)
def test_a_result_that_is_wrong_only_with_the_library_is_refused(monkeypatch, word, message):
    def other_steps(steps, write=nodes.write_steps):
        return write(steps).replace("| relu", f"| {word}")

    monkeypatch.setattr(_runtime, "gpu_gap", lambda: "there is none")
    monkeypatch.setattr(nodes, "write_steps", other_steps)
    with pytest.raises(convpack.ConvpackError, match=message):
        convpack.rewrite(small_network())


def test_a_wrongly_folded_constant_is_caught_before_a_threshold(monkeypatch):
    def doubled(self, node, evaluated=fold._Folder._evaluated):
        return [2 * array for array in evaluated(self, node)]

    monkeypatch.setattr(fold._Folder, "_evaluated", doubled)
    g = Graph(x=X)
    model = g.model(g.Sign(g.Mul(g.conv("x", 8, 8), g.Exp(g.normal(6), name="factor"))))
    with pytest.raises(convpack.ConvpackError, match=r"folded wrongly\. --skip factor"):
        convpack.rewrite(model)
    assert convpack.rewrite(model, skip="factor")[1].fused


def unguessable():
    g = Graph(x=["n", 8, "h", "w"])
    return g.model(g.MatMul(g.Flatten(g.conv("x", 8, 1)), g.normal(35, 2)))


@pytest.mark.parametrize("model", [small_network, unguessable])
def test_a_result_that_fails_only_at_default_options_is_refused(monkeypatch, model):
    def session(model, optimized, *more, make=evaluate._session):
        if optimized and model.functions:
            raise RuntimeError("[ONNXRuntimeError] : 1 : FAIL : the optimizer gave up")
        return make(model, optimized, *more)

    monkeypatch.setattr(evaluate, "_session", session)
    with pytest.raises(convpack.ConvpackError, match=r"default options.*\(the optimizer gave up"):
        convpack.rewrite(model())


def test_a_runtime_that_fails_the_original_too_gets_a_warning(monkeypatch):
    def session(model, optimized, library, *more, make=evaluate._session):
        if optimized and not library:
            raise RuntimeError("the optimizer gave up")
        return make(model, optimized, library, *more)

    monkeypatch.setattr(evaluate, "_session", session)
    (warning,) = convpack.rewrite(small_network())[1].warnings
    assert "cannot be run (the optimizer gave up). Nor can the original" in warning


def test_a_loop_that_does_not_end_on_made_up_input(monkeypatch, tmp_path):
    monkeypatch.setattr(evaluate, "LONGEST_LOOP", 1)
    model = endless_loop()
    (warning,) = convpack.rewrite(model)[1].warnings
    assert "did not end within 1 seconds. Try --inputs" in warning
    np.savez(tmp_path / "even.npz", x=np.ones(X), steps=4)
    assert convpack.rewrite(model, inputs=tmp_path / "even.npz")[1].warnings == []


def test_an_error_past_the_bound_comes_with_its_reason():
    g = Graph(x=X)
    report = convpack.rewrite(g.model(g.Sin(g.Mul(g.Abs(g.norm(g.conv("x", 8, 8), 8)), 1e4))))[1]
    assert report.largest_error > 1e-3 and "past the usual bound" in report.warnings[0]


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
    model = unguessable()
    assert "--input-shape for 'x'" in convpack.rewrite(model)[1].warnings[0]
    result, report = convpack.rewrite(model, input_shapes={"x": (1, 8, 5, 7)})
    assert (report.warnings, result.graph.input) == ([], model.graph.input)


def test_without_onnxruntime(monkeypatch, request):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    monkeypatch.delattr(_runtime, "import_onnxruntime")
    report = convpack.rewrite(small_network(), input_shapes={"x": (1, 3, 9, 8)})[1]
    assert report.warnings == [] and report.largest_error < 1e-5
    request.getfixturevalue("slightly_wrong_biases")
    with pytest.raises(convpack.ConvpackError, match="node 'stem'"):
        convpack.rewrite(small_network(), input_shapes={"x": (1, 3, 5, 4)})
