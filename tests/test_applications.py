"""`convpack.enable()` and `convpack run`, in applications that know nothing of convpack.

Without a GPU, the CPU provider stands in for CUDA's.
"""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import convpack
from convpack import _rewrite, _runtime
from convpack._applications import cache
from support.graphs import Graph, assert_close, random_feeds, small_network
from support.sessions import quiet_options, stock_session

CPU, SHAPE = "CPUExecutionProvider", (2, 3, 9, 9)
ABSENT = "CoreMLExecutionProvider"

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate provider")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def enabled(monkeypatch):
    """Setting an attribute to itself has it restored afterwards."""
    for kind, names in [
        (onnxruntime.InferenceSession, ["__init__", "set_providers"]),
        (
            onnxruntime.SessionOptions,
            [n for n in dir(onnxruntime.SessionOptions) if "initializer" in n],
        ),
    ]:
        for name in names:
            monkeypatch.setattr(kind, name, getattr(kind, name))
    convpack.enable()
    convpack.enable()


@pytest.fixture
def on_the_cpu(monkeypatch, enabled):
    monkeypatch.setattr(_runtime, "CUDA", CPU)
    monkeypatch.setattr(_runtime, "gpu_gap", lambda: None)


@pytest.fixture
def path(tmp_path):
    onnx.save(small_network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def expected():
    feeds = random_feeds(small_network(), x=SHAPE)
    return feeds, stock_session(small_network()).run(None, feeds)


def profiled(folder):
    options = quiet_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


def runs_regions(session, expected, tolerance=1e-5):
    assert_close(session.run(None, expected[0]), expected[1], tolerance)
    events = json.loads(Path(session.end_profiling()).read_text())
    return any(e.get("args", {}).get("op_name", "").startswith("Region") for e in events)


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("convpack:")]


def entries():
    return sorted(path.suffix or path.name for path in cache.folder().iterdir())


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_model_is_rewritten_once_by_its_content(on_the_cpu, path, expected, capsys):
    for source, how in [
        (path, "and cached"),
        (str(path), "the cache"),
        (path.read_bytes(), "the cache"),
    ]:
        providers = [ABSENT, (CPU, {})]
        session = onnxruntime.InferenceSession(source, profiled(path.parent), providers=providers)
        assert runs_regions(session, expected)
        assert session._model_path == (None if isinstance(source, bytes) else str(path))
        (line,) = lines(capsys)
        assert "runs on convpack's kernels" in line and how in line
    convpack.enable("fp16")
    assert runs_regions(
        onnxruntime.InferenceSession(path, profiled(path.parent), [CPU]), expected, 5e-3
    )
    assert "precision fp16 (rewritten" in lines(capsys)[0]


def test_changed_external_data_is_noticed(on_the_cpu, path, expected):
    for seed in (1, 0):
        path.with_name("weights").unlink(missing_ok=True)
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(small_network(seed=seed), path, **external)
        session = onnxruntime.InferenceSession(path, profiled(path.parent), [CPU])
    assert runs_regions(session, expected)


def test_other_providers_and_convpacks_own_sessions_are_left(enabled, path, expected, capsys):
    assert not runs_regions(
        onnxruntime.InferenceSession(path, profiled(path.parent), [CPU]), expected
    )
    assert not runs_regions(convpack.session(path, profiled(path.parent), [CPU]), expected)
    assert not lines(capsys) and not cache.folder().exists()


def test_set_providers_chooses_again(on_the_cpu, path, expected, monkeypatch):
    session = onnxruntime.InferenceSession(path, profiled(path.parent), [CPU])
    monkeypatch.setattr(_runtime, "CUDA", "CUDAExecutionProvider")
    session.set_providers([CPU])
    assert not runs_regions(session, expected)
    monkeypatch.setattr(_runtime, "CUDA", CPU)
    session.set_providers([CPU])
    assert runs_regions(session, expected)


def fail(*_):
    raise KeyError("surprise")


FAILURES = {
    "no driver": lambda patch, options: patch.setattr(_runtime, "gpu_gap", lambda: "no driver"),
    "surprise": lambda patch, options: patch.setattr(cache, "rewrite_model", fail),
    "Not a directory": lambda patch, options: patch.setenv("XDG_CACHE_HOME", __file__),
    "optimized model": lambda patch, options: setattr(
        options, "optimized_model_filepath", f"{options.profile_file_prefix}.onnx"
    ),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failure_gives_one_warning_and_the_original(
    on_the_cpu, path, expected, capsys, monkeypatch, cause
):
    FAILURES[cause](monkeypatch, options := profiled(path.parent))
    assert not runs_regions(onnxruntime.InferenceSession(path, options, [CPU]), expected)
    (line,) = lines(capsys)
    assert line.startswith("convpack: warning: ") and cause in line


def test_weights_that_the_application_gives_are_used(on_the_cpu, path, expected):
    bias = onnx.load(path).graph.initializer[-1]
    value = onnxruntime.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(bias) + 1)
    (options := profiled(path.parent)).add_initializer(bias.name, value)
    session = onnxruntime.InferenceSession(path, options, [CPU])
    assert not runs_regions(session, (expected[0], [expected[1][0] + 1]))


def test_a_model_with_nothing_to_gain_is_looked_at_once(on_the_cpu, capsys, monkeypatch):
    g = Graph(x=[4])
    model = g.model(g.Asinh("x")).SerializeToString()
    for _ in range(2):
        session = onnxruntime.InferenceSession(model, providers=[CPU])
        assert not session.run(None, {"x": np.zeros(4, np.float32)})[0].any()
        assert "none of its nodes" in lines(capsys)[0]
        monkeypatch.setattr(cache, "rewrite_model", fail)


@pytest.mark.parametrize(
    ("findings", "message"),
    [
        ({"warnings": ["a layer keeps its type"]}, "runs on convpack's kernels"),
        ({"precision_drift": 0.03}, "unchanged: in fp16 its outputs drift by 3.0e-02"),
        ({"precision_drift": None, "warnings": ["not measured"]}, "unchanged: not measured"),
        ({"kernel_error": None}, "unchanged: it could not be verified"),
    ],
)
def test_only_a_result_in_doubt_is_refused(
    on_the_cpu, path, capsys, monkeypatch, findings, message
):
    def rewrite_model(*arguments):
        model, report = _rewrite.rewrite_model(*arguments)
        return model, dataclasses.replace(report, **findings)

    monkeypatch.setattr(cache, "rewrite_model", rewrite_model)
    convpack.enable("fp16")
    onnxruntime.InferenceSession(path, providers=[CPU])
    (line,) = lines(capsys)
    assert message in line


def test_a_rewritten_model_gets_the_kernels(on_the_cpu, path, expected):
    model = convpack.rewrite(path, precision="fp16")[0].SerializeToString()
    session = onnxruntime.InferenceSession(model, profiled(path.parent), [CPU])
    assert runs_regions(session, expected, 5e-3)


def test_a_damaged_entry_is_replaced(on_the_cpu, path, expected):
    cache.rewritten(path, "keep").path.write_bytes(b"damaged")
    for is_rewritten in (False, True):
        session = onnxruntime.InferenceSession(path, profiled(path.parent), [CPU])
        assert runs_regions(session, expected) == is_rewritten


def test_the_cache_keeps_what_was_used_last(on_the_cpu, monkeypatch):
    models = [small_network(seed=seed).SerializeToString() for seed in range(3)]
    first, second = (cache.rewritten(model, "keep") for model in models[:2])
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * len(first.model))
    assert not cache.rewritten(models[0], "keep").is_new
    third = cache.rewritten(models[2], "keep")
    assert [entry.path.exists() for entry in (first, second, third)] == [True, False, True]


def test_concurrent_users_rewrite_once(on_the_cpu, path):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: cache.rewritten(path, "keep"), range(3)))
    assert sum(entry.is_new for entry in found) == 1 and len({e.model for e in found}) == 1


KILLED_WHILE_WRITING = """
import os, pathlib, sys
from convpack import _files, _runtime
from convpack._applications import cache

def write(model, path, plain=_files.write):
    if cache.folder().resolve() not in path.parents:
        return plain(model, path)
    path.write_bytes(b"half")
    os.kill(os.getpid(), 9)

_files.write = write
_runtime.CUDA, _runtime.gpu_gap = "CPUExecutionProvider", lambda: None
cache.rewritten(pathlib.Path(sys.argv[1]), "keep")
"""


def test_a_kill_leaves_nothing_that_is_used(on_the_cpu, path):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path]).returncode == -9
    assert cache.rewritten(path, "keep").is_new
    assert entries() == [".onnx", "lock"]


APPLICATION = """
import importlib.util, os, sys
assert importlib.util.find_spec("onnxruntime") and "convpack" not in sys.modules
from onnxruntime import InferenceSession
import numpy

provider = sys.argv[2]
if provider == "CPUExecutionProvider":
    sys.modules["convpack._runtime"].__dict__.update(CUDA=provider, gpu_gap=lambda: None)
session = InferenceSession(sys.argv[1], providers=[provider])
numpy.save("y.npy", session.run(None, {"x": numpy.load("x.npy")})[0])
print(os.environ["OWN_STARTUP"], *sys.argv[3:])
sys.exit(7)
"""


def test_the_command(device, path, expected, tmp_path):
    np.save(tmp_path / "x.npy", expected[0]["x"])
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_STARTUP'] = 'ran'")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    provider = f"{device.upper()}ExecutionProvider"
    application = [sys.executable, "-c", APPLICATION, path, provider, "--precision", "--help"]
    run = subprocess.run(
        ["convpack", "run", "--precision", "fp16", *application],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout) == (7, "ran --precision --help\n"), run.stderr
    assert run.stderr.count("runs on convpack's kernels, at precision fp16") == 1
    assert_close([np.load(tmp_path / "y.npy")], expected[1], 5e-3)


def test_a_command_that_does_not_exist():
    run = subprocess.run(["convpack", "run", "--", "./absent"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (
        1,
        "error: cannot run './absent': No such file or directory\n",
    )


def test_a_wrong_precision():
    with pytest.raises(ValueError, match="argument 'precision'"):
        convpack.enable("fp8")
