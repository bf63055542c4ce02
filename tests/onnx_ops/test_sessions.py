"""The ways in which people run a session."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import convpack
from convpack import _library, _runtime
from support.graphs import assert_close, random_feeds, small_network
from support.instances import skip_without_tf32
from support.poison import driver
from support.sessions import library_session, quiet_options, stock_session

SHAPE = (4, 3, 33, 47)


@pytest.fixture(scope="module")
def models():
    original = small_network()
    return original, convpack.rewrite(original, rewrite_all=True)[0]


def example(models, shape=SHAPE, seed=0):
    feeds = random_feeds(models[0], seed, x=shape)
    return feeds, stock_session(models[0]).run(None, feeds)


def test_sizes_change_from_run_to_run(models, device):
    session = library_session(models[1], device, use_tf32=0)
    for shape in [SHAPE, (1, 3, 1, 1), (9, 3, 64, 5), SHAPE]:
        feeds, expected = example(models, shape)
        assert_close(session.run(None, feeds), expected, 1e-5)


def test_concurrent_runs_give_the_bits_of_single_runs(models, device):
    session = library_session(models[1], device)
    feeds = [example(models, (1 + i % 3, 3, 16 + i, 24), i)[0] for i in range(8)]
    alone = [session.run(None, each) for each in feeds]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda each: session.run(None, each), feeds * 8))
    for got, want in zip(together, alone * 8, strict=True):
        assert_close(got, want, 0)


def test_session_runs_anywhere_and_takes_options_twice(models, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(models[1].SerializeToString())
    feeds, expected = example(models)
    options = quiet_options()
    for source in (path, str(path), path.read_bytes(), models[1]):
        session = convpack.session(source, options)
        assert isinstance(session, onnxruntime.InferenceSession)
        assert_close(session.run(None, feeds), expected, 5e-3)


@pytest.mark.gpu
def test_session_picks_cuda_and_the_kernels(models, monkeypatch, capfd):
    monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
    monkeypatch.setenv("CONVPACK_LOG_PLANS", "1")
    session = convpack.session(models[1])
    session.run(None, example(models)[0])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    log = capfd.readouterr().err
    planned = re.findall(r'"kernel": "(.*?)"', log)
    launched = re.findall(r"^convpack: (?!Region).*: (\S+)$", log, re.MULTILINE)
    assert launched == planned and len(planned) >= 4


@pytest.mark.parametrize("off", [0, "0", False])
def test_session_tells_the_library_of_use_tf32(models, monkeypatch, off):
    monkeypatch.setattr(_runtime, "CUDA", cpu := _runtime.CPU)
    monkeypatch.setattr(_runtime, "preload_cuda_libraries", lambda: None)
    monkeypatch.setattr(_runtime, "_cuda_provider_starts", lambda runtime: True)
    options = quiet_options()

    def entry_after(*providers, **arguments):
        convpack.session(models[1], options, providers, **arguments)
        return _runtime.entry_of(options, "convpack.use_tf32")

    assert entry_after(cpu) is None
    assert entry_after((cpu, {"use_tf32": off})) == "0"
    assert entry_after(cpu) == "1"
    assert entry_after(cpu, provider_options=[{"use_tf32": off}]) == "0"
    (options := quiet_options()).add_session_config_entry("convpack.use_tf32", "0")
    assert entry_after(cpu) == "0", "the caller's own entry"


@pytest.mark.gpu
def test_the_entry_alone_gives_strict_fp32(models):
    skip_without_tf32()
    (options := quiet_options()).add_session_config_entry("convpack.use_tf32", "0")
    feeds, _ = example(models)
    strict = library_session(models[1], "cuda", use_tf32=0).run(None, feeds)
    assert_close(library_session(models[1], "cuda", options).run(None, feeds), strict, 0)
    assert (library_session(models[1], "cuda").run(None, feeds)[0] != strict[0]).any()


@pytest.mark.gpu
def test_every_device(models):
    feeds, expected = example(models)
    for device_id in range(len(_library.describe()["gpus"])):
        session = library_session(models[1], "cuda", device_id=device_id, use_tf32=0)
        assert_close(session.run(None, feeds), expected, 1e-5)


def bind(session, feeds):
    x = onnxruntime.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda", 0)
    y = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((SHAPE[0], 10), np.float32), "cuda", 0)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, y)
    return binding, x, y


@pytest.mark.gpu
@pytest.mark.parametrize("enable_cuda_graph", [0, 1], ids=["the region's", "the runtime's"])
def test_a_cuda_graph_replays_on_new_input(models, monkeypatch, capfd, enable_cuda_graph):
    monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
    session = library_session(models[1], "cuda", enable_cuda_graph=enable_cuda_graph, use_tf32=0)
    binding, x, y = bind(session, example(models)[0])
    for seed in range(5):
        feeds, expected = example(models, seed=seed)
        x.update_inplace(feeds["x"])
        capfd.readouterr()
        session.run_with_iobinding(binding)
        assert_close([y.numpy()], expected, 1e-5)
    assert "convpack: " not in capfd.readouterr().err, "the last run was not a replay"


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_runs", [1, 4], ids=["before a replay", "in a replay"])
def test_kernels_queue_on_the_users_stream(models, earlier_runs):
    (stale, _), (feeds, expected) = example(models, seed=1), example(models)
    fresh = onnxruntime.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda", 0)
    ballast = onnxruntime.OrtValue.ortvalue_from_shape_and_type([2**28], np.uint8, "cuda", 0)
    stream, non_blocking = ctypes.c_void_p(), 1
    assert driver().cuStreamCreate(ctypes.byref(stream), non_blocking) == 0
    session = library_session(models[1], "cuda", user_compute_stream=str(stream.value), use_tf32=0)
    binding, x, y = bind(session, stale)
    for _ in range(earlier_runs):
        session.run_with_iobinding(binding)

    # The real input arrives on the stream behind much other work. Any other stream would not wait.
    def address(value):
        return ctypes.c_void_p(value.data_ptr())

    for _ in range(200):
        assert driver().cuMemsetD8Async(address(ballast), 0, ctypes.c_size_t(2**28), stream) == 0
    size = ctypes.c_size_t(feeds["x"].nbytes)
    assert driver().cuMemcpyDtoDAsync_v2(address(x), address(fresh), size, stream) == 0
    session.run_with_iobinding(binding)
    assert driver().cuStreamSynchronize(stream) == 0
    assert_close([y.numpy()], expected, 1e-5)
