import dataclasses
import importlib.metadata

import onnx
import pytest
from typer.testing import CliRunner

import convpack
from convpack import _library, _rewrite, _runtime
from convpack._bench import tuning
from convpack._cli.convpack import app
from convpack._cli.rewrite_onnx import app as rewrite_onnx
from support.graphs import small_network, spoil_biases, steps

SHAPE = ("--input-shape", "x=2x3x32x32")


def run(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture
def source(tmp_path):
    onnx.save(small_network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def pretend(monkeypatch, gpus, *packages):
    machine = {"gpus": gpus, "driver_cuda": 13000 if gpus else 0, "obstacle": ""}
    description = _library.describe() | machine
    monkeypatch.setattr(_library, "describe", lambda: description)
    monkeypatch.setattr(_runtime, "installed_packages", lambda: dict.fromkeys(packages, "1.32"))
    monkeypatch.setattr(_runtime, "is_installed", lambda: bool(packages))
    runtime = _runtime.import_onnxruntime()
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [_runtime.CPU])


A100 = [{"name": "A100", "capability": 80}]


@pytest.mark.parametrize(
    ("gpus", "packages", "advice"),
    [
        ([], ["onnxruntime"], "there is no NVIDIA driver"),
        ([], [], "pip install onnxruntime\n"),
        (A100, [], "pip install 'onnxruntime-gpu"),
        (A100, ["onnxruntime"], "built for the CPU only"),
        (A100, ["onnxruntime", "onnxruntime-gpu"], "overwrite each other's files"),
    ],
)
def test_info_names_the_gap(monkeypatch, gpus, packages, advice):
    pretend(monkeypatch, gpus, *packages)
    result = run("info")
    assert advice in result.stdout and convpack.library_path() in result.stdout


@pytest.mark.parametrize("command", [app, rewrite_onnx])
def test_version(command):
    result = CliRunner().invoke(command, ["--version"])
    assert result.exit_code == 0
    assert result.stdout == f"convpack {importlib.metadata.version('convpack')}\n"


@pytest.mark.parametrize(
    "words",
    [
        ["--input-shape", "x=2x3x32x32"],
        ["--opt-shapes", "x=2x3x32x32"],
        ["--opt-shapes", "x:2x3x32x32"],
        ["--optShapes=x:2x3x32x32"],
    ],
)
def test_build_engine_takes_either_spelling_of_a_shape(monkeypatch, source, words):
    profiles = []
    monkeypatch.setattr("convpack._tensorrt.build.installed_package", lambda: "tensorrt")
    monkeypatch.setattr(
        "convpack._tensorrt.build.compile_engine",
        lambda model, profile, *others: profiles.append(profile) or [],
    )
    assert run("build-engine", source, *words).exit_code == 0
    assert profiles == [{"x": [[2, 3, 32, 32]] * 3}]


def test_session_warns_when_it_leaves_a_gpu_idle(monkeypatch, source):
    pretend(monkeypatch, A100, "onnxruntime", "onnxruntime-gpu")
    with pytest.warns(UserWarning, match="overwrite each other's files"):
        assert convpack.session(source).get_providers() == [_runtime.CPU]


def test_bench_needs_a_gpu(monkeypatch, source):
    pretend(monkeypatch, [], "onnxruntime")
    result = run("bench", source, *SHAPE)
    assert result.exit_code == 1 and "timing needs the GPU" in result.stderr


def test_bench_wants_the_original(source):
    onnx.save(convpack.rewrite(source)[0], source)
    assert "rewritten already" in run("bench", source).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_bench(source, precision):
    assert "--input-shape x=" in run("bench", source).stderr
    result = run("bench", source, *SHAPE, "--precision", precision)
    assert result.exit_code == 0, result.stderr
    print(result.stdout)
    for label in ("original, default", "original, best", "convpack, graph"):
        assert label in result.stdout
    assert "cannot run" not in result.stdout


@pytest.mark.gpu
def test_bench_does_not_time_a_wrong_result(source, monkeypatch):
    def unverified(model, options, progress):
        return _rewrite.rewrite_model(model, dataclasses.replace(options, verify=False), progress)

    spoil_biases(monkeypatch, 2)
    monkeypatch.setattr("convpack._bench.contest.rewrite_model", unverified)
    result = run("bench", source, *SHAPE)
    assert result.exit_code == 1 and "so it was not timed" in result.stderr


@pytest.mark.gpu
def test_bench_shows_layers_and_tunes(source, tuning_file, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    result = run("bench", source, *SHAPE, "--precision", "fp16", "--layers", "--tune")
    assert result.exit_code == 0, result.stderr
    print(result.stdout)
    rows = [line.split() for line in result.stdout.splitlines()]
    products = steps(convpack.rewrite(source, precision="fp16")[0], "conv", "matmul")
    assert {step.name for step in products} <= {row[0] for row in rows if row}
    own, floor, cudnn = map(float, next(row for row in rows if row[:1] == ["total"])[1:])
    assert min(own, cudnn) > 0 and floor >= 0
    head, *entries, foot = tuning_file.read_text().splitlines()
    assert (head, foot) == ("convpack tuning 1", "end")
    assert f"Tuned {len(entries)} layers" in result.stdout and entries
    assert all(entry.split("\t")[2] in result.stdout for entry in entries)


@pytest.mark.parametrize(
    ("text", "message"), [("notes", "not a tuning file"), ("convpack tuning 2", "later release")]
)
def test_tuning_never_overwrites_a_file_that_it_cannot_read(source, tuning_file, text, message):
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(text)
    result = run("bench", source, *SHAPE, "--tune")
    assert result.exit_code == 1 and message in result.stderr
    assert tuning_file.read_text() == text


def test_tuning_keeps_the_entries_of_a_file_with_a_byte_order_mark(tuning_file):
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text("convpack tuning 1\r\nA\told\tfirst\r\nend\r\n", "utf-8-sig")
    tuning.store({"new": {"second": 1.0}}, "A")
    assert tuning_file.read_text() == "convpack tuning 1\nA\tnew\tsecond\nA\told\tfirst\nend\n"
