"""`convpack.session(..., cuda_graph=True)`, which programs written for the first release pass."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import convpack
from support.graphs import Graph, assert_close, ints, random_feeds, small_network
from support.networks import every_merge
from support.sessions import stock_session


@pytest.fixture(scope="module")
def model():
    return convpack.rewrite(every_merge(["n", 3, "h", "w"]), precision="fp16")[0]


def test_it_changes_nothing_on_the_cpu(model):
    feeds, providers = random_feeds(model, x=(1, 3, 9, 9)), ["CPUExecutionProvider"]
    sessions = (convpack.session(model, providers=providers, cuda_graph=on) for on in (True, False))
    assert_close(*(session.run(None, feeds) for session in sessions), 0)


@pytest.mark.gpu
def test_each_run_reads_new_input(model):
    session = convpack.session(model, cuda_graph=True)
    assert type(session) is onnxruntime.InferenceSession
    for seed in range(5):
        for shape in [(1, 3, 32, 32), (3, 3, 64, 20)]:
            feeds = {"x": np.asfortranarray(random_feeds(model, seed, x=shape)["x"])}
            # A session's first run has nothing to replay.
            assert_close(session.run(None, feeds), convpack.session(model).run(None, feeds), 0)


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


def providers_for(device):
    return [("CUDAExecutionProvider", {"use_tf32": 0})] * (device == "cuda") + [
        "CPUExecutionProvider"
    ]


def test_inputs_that_the_runtime_reads_on_the_cpu(device):
    g = Graph(x=[1, 8, 4, 6])
    g.inputs += [g.info(name, [1], np.int64) for name in ("start", "end")]
    original = g.model(g.Slice(g.conv("x", 8, 8), "start", "end", ints(3)))
    result = convpack.rewrite(original, rewrite_all=True, verify=False)[0]
    session = convpack.session(result, providers=providers_for(device), cuda_graph=True)
    for start in (0, 1, 2, 3, 0):
        feeds = random_feeds(original, start=ints(start), end=ints(start + 2))
        assert_close(session.run(None, feeds), stock_session(original).run(None, feeds), 1e-5)


def test_the_callers_run_options_are_left_alone(device):
    result, _ = convpack.rewrite(small_network())
    feeds, options = random_feeds(result, x=(1, 3, 9, 9)), onnxruntime.RunOptions()
    convpack.session(result, providers=providers_for(device), cuda_graph=True).run(
        None, feeds, options
    )
    with pytest.raises(RuntimeError, match="gpu_graph_id"):
        options.get_run_config_entry("gpu_graph_id")
