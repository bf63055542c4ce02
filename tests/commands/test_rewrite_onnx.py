import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from convpack import _files
from convpack._cli.rewrite_onnx import app
from support.graphs import Graph, assert_same, endless_loop, small_network

FEEDS = {"x": (1, 3, 9, 9)}


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "mon modèle.v2.onnx"
    onnx.save(small_network(), path)
    return path


def run(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused(folder, message, *arguments):
    before = contents(folder)
    result = run(*arguments)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert contents(folder) == before


def save_with_external_data(path, location="weights.bin"):
    onnx.save(small_network(), path, save_as_external_data=True, location=location)


def test_the_installed_command(source, tmp_path):
    before = source.read_bytes()
    command = ["rewrite-onnx", source, "--report", tmp_path / "report.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert source.read_bytes() == before
    assert_same(onnx.load(source), onnx.load(tmp_path / "mon modèle.v2.convpack.onnx"), **FEEDS)
    assert "Conv BatchNormalization Relu" in result.stdout
    assert "Nodes: 17 before, 1 after" in result.stdout and "largest error" in result.stdout
    assert "1 region does 100% of the arithmetic" in result.stdout
    assert result.stderr == ""
    report = json.loads((tmp_path / "report.json").read_text())
    replaced = ["Conv", "BatchNormalization", "Relu"]
    assert report["fused"][0] == {"name": "stem", "operator": "ConvBiasAct", "replaced": replaced}


def test_the_summary_says_what_is_left(tmp_path):
    g = Graph(x=[1, 8, 4, 4], weights=[24, 8, 3, 3])
    onnx.save(g.model(g.Conv(g.conv("x", 8, 8), "weights", pads=[1] * 4)), tmp_path / "m.onnx")
    printed = " ".join(run(tmp_path / "m.onnx", "--precision", "fp16").stdout.split())
    assert "1 Conv callers can set its weights" in printed and "1 region does 25%" in printed
    assert "Added 2 Cast and 0 Transpose nodes" in printed


@pytest.mark.parametrize("place", ["convpack._rewrite.plan_regions", "convpack._files.write"])
def test_a_fault_of_our_own_is_one_line(source, tmp_path, monkeypatch, place):
    monkeypatch.setattr(place, lambda *arguments: {}["key"])
    refused(tmp_path, ".py:", source)
    refused(tmp_path, "(KeyError: 'key')", source)


ANNOUNCING = """
import onnxruntime
from convpack._cli.rewrite_onnx import app
from convpack._rewriter.verify import evaluate

def run(*arguments, run=onnxruntime.InferenceSession.run):
    print("running", flush=True)
    return run(*arguments)

onnxruntime.InferenceSession.run, evaluate.LONGEST_LOOP = run, 10**6
app()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_verification_that_would_not(source, tmp_path, number):
    onnx.save(endless_loop(), source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", ANNOUNCING, source],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
        **pipes,
    ) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(number)
            assert "Traceback" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode != 0 and list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("text", ["x=2x3x9x9", "x:2x3x9x9", "'x':2x3x9x9"])
def test_either_spelling_of_a_shape(source, text):
    assert run(source, "--input-shape", text).exit_code == 0


def test_names_stay_text(tmp_path):
    g = Graph(x=[1, 8, 4, 4])
    onnx.save(g.model(g.conv(g.conv("x", 8, 8, name="[/b]:x:\x1b"), 8, 8)), tmp_path / "m.onnx")
    result = run(tmp_path / "m.onnx", "--skip", "*:x:*", "--no-verify")
    assert "[/b]:x:?" in result.stdout and "it matches --skip" in result.stdout
    assert "Not verified" in result.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (small_network().SerializeToString()[:5000], "is cut short"),
        (b"hello, world\n", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\n", "PyTorch checkpoint"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_model(source, tmp_path, content, message):
    source.write_bytes(content)
    refused(tmp_path, message, source)


def test_bad_paths(source, tmp_path):
    refused(tmp_path, "No such file", tmp_path / "absent.onnx")
    refused(tmp_path, "Is a directory", tmp_path)
    refused(tmp_path, "there is no folder", source, "-o", tmp_path / "absent" / "out.onnx")
    refused(tmp_path, "not a regular file", source, "-o", tmp_path)


def test_the_input_is_never_the_output(source, tmp_path):
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in (source.name, "soft", "hard"):
        refused(tmp_path, "would overwrite", source, "-o", tmp_path / name)
        refused(tmp_path, "would overwrite", source, "--report", tmp_path / name)
    save_with_external_data(source)
    refused(tmp_path, "would overwrite", source, "-o", tmp_path / "weights.bin")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("1x3x8x8", "should look like"),
        ("x=1,3,8,8", "should look like"),
        ("y=1x3x8x8", "no input 'y': its inputs are 'x'"),
        ("x=1x4x8x8", "which [1, 4, 8, 8] is not"),
        ("x=1x3x8", "which [1, 3, 8] is not"),
        ("x=0x3x8x8", "which [0, 3, 8, 8] is not"),
    ],
)
def test_a_wrong_input_shape(source, tmp_path, shape, message):
    refused(tmp_path, message, source, "--input-shape", shape)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_output(source, tmp_path, monkeypatch, failure):
    def write_half(model, path):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(_files, "write", write_half)
    (tmp_path / "out.onnx").write_bytes(b"old")
    before = contents(tmp_path)
    result = run(source, "-o", tmp_path / "out.onnx")
    assert result.exit_code != 0 and contents(tmp_path) == before
    assert ("No space left" in result.stderr) == isinstance(failure, OSError)


def test_external_data_in_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_with_external_data(snapshot / "model.onnx")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert run(snapshot / "model.onnx", "-o", tmp_path / "out.onnx").exit_code == 0
    assert_same(small_network(), onnx.load(tmp_path / "out.onnx"), **FEEDS)


def test_a_model_too_large_for_one_file(source, tmp_path, monkeypatch):
    monkeypatch.setattr(_files.save, "_LARGEST_INLINE_WEIGHTS", 1000)
    assert run(source, "-o", tmp_path / "out.onnx").exit_code == 0
    assert {path.name for path in tmp_path.iterdir()} == {source.name, "out.onnx", "out.onnx.data"}
    assert_same(small_network(), onnx.load(tmp_path / "out.onnx"), **FEEDS)


MEASURING = """
import atexit, re, onnxruntime
from pathlib import Path
from convpack._cli.rewrite_onnx import app

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = kilobytes("VmRSS")
atexit.register(lambda: print(1024 * (kilobytes("VmHWM") - before)))
app()
"""


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, "fp16"), (np.float16, "keep")])
def test_a_rewrite_takes_at_most_three_times_the_weights(source, tmp_path, dtype, precision):
    g, y = Graph(dtype=dtype, x=[1, 1024, 2, 2]), "x"
    weights = g.normal(1024, 1024, 1, 1) / 32
    for _ in range(128 // g.dtype.itemsize):
        y = g.Tanh(g.norm(g.Conv(y, weights * 0.25), 1024))
    onnx.save(g.model(y), source)
    command = [sys.executable, "-c", MEASURING, source, "--precision", precision]
    # A GPU's libraries take more than these weights, whatever the model.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, text=True, env=environment)
    assert "Verified" in printed and int(printed.split()[-1]) < 3 * source.stat().st_size


def test_bad_external_data(tmp_path):
    path, data = tmp_path / "inner" / "model.onnx", tmp_path / "inner" / "weights.bin"
    path.parent.mkdir()
    save_with_external_data(path)
    data.rename(tmp_path / "weights.bin")
    refused(tmp_path, "which is missing", path)
    data.write_bytes(b"short")
    refused(tmp_path, "is cut short", path)
    data.unlink()
    data.symlink_to(tmp_path / "weights.bin")
    refused(tmp_path, "outside its folder", path)
    for location in ("../weights.bin", str(tmp_path / "weights.bin")):
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            for entry in tensor.external_data[:1]:
                entry.value = location
        path.write_bytes(model.SerializeToString())
        refused(tmp_path, "outside its folder", path)
