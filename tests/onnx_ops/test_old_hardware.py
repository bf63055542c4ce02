"""With a driver or a GPU that is too old, a model still runs, on its functions."""

import os
import subprocess
import sys

import pytest

import convpack
from support.graphs import small_network

FAKE_DRIVER = """
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int, int) { std::strcpy(name, "Old \\"GPU\\""); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? MAJOR : 5; return 0; }
}
"""

# Only a function can run a node whose attribute the library would refuse.
RUN_TWICE = """
import sys, numpy, onnxruntime, convpack
from convpack import _runtime
for _ in range(2):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(convpack.library_path())
    session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
    print(session.run(None, {"x": numpy.ones((1, 3, 8, 8), "f")})[0].shape)
print(_runtime.gpu_gap())
"""


@pytest.mark.parametrize(
    ("version", "major", "message"),
    [(11080, 9, "driver supports CUDA 11"), (13000, 6, 'Old "GPU" is sm_65')],
)
def test_registers_nothing_and_warns_once(tmp_path, version, major, message):
    compile_driver = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    defines = [f"-DVERSION={version}", f"-DMAJOR={major}"]
    subprocess.run([*compile_driver, *defines], input=FAKE_DRIVER, text=True, check=True)
    model, _ = convpack.rewrite(small_network())
    next(a for a in model.graph.node[0].attribute if a.name == "steps").s = b"unknown\n"
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    run = subprocess.run(
        [sys.executable, "-c", RUN_TWICE, tmp_path / "model.onnx"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.stdout.count("(1, 10)") == 2, run.stderr
    assert run.stderr.count(message) == 1
    assert message in run.stdout
