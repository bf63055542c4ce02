"""`convpack.session(..., cuda_graph=True)`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import convpack
from support.graphs import Graph, assert_close, random_feeds, small_network
from support.networks import every_merge


@pytest.fixture(scope="module")
def model():
    return convpack.rewrite(every_merge(["n", 3, "h", "w"]), precision="fp16")[0]


def test_it_changes_nothing_on_the_cpu(model):
    feeds, providers = random_feeds(model, x=(1, 3, 9, 9)), ["CPUExecutionProvider"]
    sessions = (convpack.session(model, providers=providers, cuda_graph=on) for on in (True, False))
    assert_close(*(session.run(None, feeds) for session in sessions), 0)


@pytest.mark.gpu
def test_a_replay_launches_nothing_and_reads_new_input(model, monkeypatch, capfd):
    plain = convpack.session(model)
    monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
    session = convpack.session(model, cuda_graph=True)
    assert isinstance(session, onnxruntime.InferenceSession)
    shapes = [(1, 3, 32, 32), (3, 3, 64, 20)]
    for seed in range(6):
        capfd.readouterr()
        for shape in shapes:
            feeds = {"x": np.asfortranarray(random_feeds(model, seed, x=shape)["x"])}
            assert_close(session.run(None, feeds), plain.run(None, feeds), 0)
    assert "convpack: " not in capfd.readouterr().err


@pytest.mark.gpu
def test_many_shapes_many_threads_and_bad_input(model):
    plain, session = convpack.session(model), convpack.session(model, cuda_graph=True)
    for bad in ({}, {"x": np.zeros((1, 4, 8, 8), np.float32)}, {"x": np.zeros((1, 3, 8, 8))}):
        with pytest.raises(Exception, match=r"x|input|type"):
            session.run(None, bad)
    feeds = [random_feeds(model, i, x=(1 + i % 20, 3, 16, 24)) for i in range(80)]
    names = [model.graph.output[0].name]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda each: session.run(names, each), feeds))
    for result, each in zip(results, feeds, strict=True):
        assert_close(result, plain.run(None, each), 0)


@pytest.mark.gpu
def test_a_model_that_cannot_be_captured_runs_with_a_warning():
    g = Graph(x=[1, 8, 4, 4])
    model = convpack.rewrite(g.model(g.Asinh(g.conv("x", 8, 8))))[0]
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        session = convpack.session(model, cuda_graph=True)
    feeds = random_feeds(model)
    assert_close(session.run(None, feeds), convpack.session(model).run(None, feeds), 0)


@pytest.mark.gpu
def test_the_callers_run_options_still_serve_other_sessions():
    result, _ = convpack.rewrite(small_network())
    feeds, options = random_feeds(result, x=(1, 3, 9, 9)), onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "7")
    convpack.session(result, cuda_graph=True).run(None, feeds, options)
    assert options.get_run_config_entry("gpu_graph_id") == "7"
