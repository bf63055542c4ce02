"""Rewritten models on each ONNX Runtime, in a plain session, with the library and without it.

Releases up to 1.26 ignore a function's overload. scripts/install_old_packages.py installs two.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import convpack
from support.graphs import Graph, assert_close, random_feeds, small_network
from support.released import MODELS, stored, tolerance_of
from support.sessions import stock_session

FOLDER = Path(os.environ.get("CONVPACK_OLD_PACKAGES", "build/old-packages"))

RUN_ALL = """
import sys, numpy, onnxruntime, convpack
from pathlib import Path

def exact_options():
    # Without VNNI, the runtime's own 8-bit kernels saturate, for an original model too.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = 1
    return options

print(onnxruntime.__version__)
for path in Path(sys.argv[1]).glob("*.onnx"):
    options = exact_options()
    options.register_custom_ops_library(convpack.library_path())
    cpu, feeds = ["CPUExecutionProvider"], {"x": numpy.load(path.with_suffix(".npy"))}
    sessions = [
        onnxruntime.InferenceSession(path, exact_options(), cpu),
        onnxruntime.InferenceSession(path, options, cpu),
        convpack.session(path, exact_options(), cpu),
    ]
    results = [session.run(None, feeds)[0] for session in sessions]
    numpy.save(Path(sys.argv[2], path.stem), results)
"""


def several_regions():
    """Alike but for their activations, so that a runtime which confuses them still runs."""
    g, y = Graph(x=[1, 8, 6, 6]), "x"
    for activation in (g.Relu, g.Sigmoid, g.Relu):
        y = g.Asinh(activation(g.conv(y, 8, 8)))
    return g.model(y)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A folder of rewritten models, and by name what each should give and how closely."""
    folder, expected = tmp_path_factory.mktemp("rewritten"), {}

    def add(name, original, x, y, tolerance, **options):
        onnx.save(convpack.rewrite(original, **options)[0], folder / f"{name}.onnx")
        np.save(folder / f"{name}.npy", x)
        expected[name] = y, tolerance

    for name, model, shape in [
        ("small", small_network(), (2, 3, 9, 11)),
        ("several", several_regions(), (1, 8, 6, 6)),
    ]:
        feeds = random_feeds(model, x=shape)
        (y,) = stock_session(model).run(None, feeds)
        add(name, model, feeds["x"], y, 1e-5, rewrite_all=True)
        add(f"{name}_fp16", model, feeds["x"], y, 5e-3, rewrite_all=True, precision="fp16")
    for path in MODELS:
        add(path.stem, path, *stored(path), tolerance_of(path))
    return folder, expected


def environment_for(version):
    if version == "installed":
        return os.environ
    folder = (FOLDER / f"onnxruntime-{version}").resolve()
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent: run scripts/install_old_packages.py")
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.parametrize("version", ["1.20.1", "1.24.4", "installed"])
def test_each_model_gives_its_result(version, request, tmp_path):
    environment = environment_for(version)
    folder, expected = request.getfixturevalue("cases")
    command = [sys.executable, "-c", RUN_ALL, folder, tmp_path]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert version in ("installed", printed.strip())
    for name, (y, tolerance) in expected.items():
        for way, got in enumerate(np.load(tmp_path / f"{name}.npy")):
            print(name, way)
            assert_close([got], [y], tolerance)


@pytest.mark.parametrize("version", ["1.20.1", "1.24.4"])
def test_an_old_runtime_verifies_a_rewrite(version, tmp_path):
    onnx.save(several_regions(), tmp_path / "model.onnx")
    script = (
        "import sys, convpack; from convpack import _runtime; _runtime.preload_cuda_libraries();"
        "print(convpack.rewrite(sys.argv[1], rewrite_all=True)[1].largest_error)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    printed = subprocess.check_output(command, env=environment_for(version), text=True)
    assert float(printed.split()[-1]) < 1e-5
