import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import convpack
from support.graphs import assert_close, small_network
from support.native import compile_cxx
from support.sessions import stock_session

EXAMPLES = Path(__file__).parents[1] / "examples"


def quickstart(folder, *arguments, **variables):
    command = [sys.executable, EXAMPLES / "quickstart.py", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def difference(run):
    assert run.returncode == 0, run.stderr
    return float(re.search(r"at most (\S+) from the original", run.stdout)[1])


@pytest.fixture
def examples_extra():
    for module in ("huggingface_hub", "safetensors", "skimage"):
        pytest.importorskip(module, reason='the quickstart needs pip install ".[examples]"')


def test_the_quickstart_runs_a_trained_model_as_one_region(tmp_path, examples_extra):
    run = quickstart(tmp_path)
    assert difference(run) < 1e-3
    original, rewritten = re.findall(r"model sees: (.*) \(", run.stdout)
    assert original == rewritten and "cat" in original
    (node,) = onnx.load(tmp_path / "build" / "resnet18.convpack.onnx").graph.node
    assert node.op_type.startswith("Region")


def test_the_quickstart_explains_a_failed_download(tmp_path, examples_extra):
    run = quickstart(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert run.returncode == 1 and run.stderr.startswith("error: cannot download ResNet-18")


def test_the_quickstart_takes_a_model(tmp_path):
    onnx.save(small_network(), tmp_path / "own.onnx")
    assert difference(quickstart(tmp_path, "own.onnx")) < 1e-2


def test_the_cxx_example_runs_the_librarys_kernels(tmp_path):
    root = Path(os.environ.get("ONNXRUNTIME_ROOT", "build/onnxruntime"))
    if not (header := next(root.glob("include/**/onnxruntime_cxx_api.h"), None)):
        pytest.skip(f"run cmake/locate.py onnxruntime {root}")
    # The Python package has the runtime's library, but not under the name that programs ask for.
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    program, flags = tmp_path / "run_model", [f"-isystem{header.parent}", f"-Wl,-rpath,{tmp_path}"]
    compile_cxx(*flags, EXAMPLES / "run_model.cc", runtime, "-o", program)

    model, _ = convpack.rewrite(small_network())
    del model.functions[:]  # So that nothing but a kernel can run the node.
    onnx.save(model, tmp_path / "model.onnx")
    command = [program, tmp_path / "model.onnx", convpack.library_path(), "cpu", *"2399"]
    y = np.array(subprocess.check_output(command).split(), np.float32).reshape(2, 10)
    expected = stock_session(small_network()).run(None, {"x": np.ones((2, 3, 9, 9), np.float32)})
    assert_close([y], expected, 1e-5)


@pytest.mark.gpu
def test_training_on_digits(tmp_path):
    script = EXAMPLES / "train_digits.py"
    printed = subprocess.run(
        [sys.executable, script, tmp_path], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(printed)
    assert float(re.search(r"held-out images: (.*)%", printed)[1]) > 95
    assert "ConvBiasAct ShiftConv ShiftConv ShiftConv" in printed and "450 of 450" in printed
