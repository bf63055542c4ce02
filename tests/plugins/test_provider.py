"""`convpack.session` with ONNX Runtime's TensorRT provider.

That provider needs a GPU and TensorRT 10. Here TensorRT-RTX stands in for its registry and parser.
"""

import sys

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import convpack
from convpack._tensorrt import build, provider
from support.graphs import small_network


@pytest.fixture
def model_given_to_the_runtime(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider.NAME])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda model, *_: model)
    return lambda model: convpack.session(model, providers=[(provider.NAME, {})])


@pytest.fixture(scope="module")
def plugins():
    return convpack.rewrite(small_network(), target="tensorrt", rewrite_all=True)[0]


def test_plugins_are_registered_and_move_to_the_providers_domain(
    model_given_to_the_runtime, plugins, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, "tensorrt", trt := pytest.importorskip("tensorrt_rtx"))
    onnx.save(plugins, tmp_path / "model.onnx")
    given = model_given_to_the_runtime(tmp_path / "model.onnx")
    assert given == model_given_to_the_runtime(plugins)
    assert trt.get_plugin_registry().get_creator("Region1", "1", "convpack")

    model = onnx.load_from_string(given)
    onnx.checker.check_model(model)
    assert [(node.domain, node.op_type) for node in model.graph.node] == [
        ("trt.plugins", "Region1")
    ]
    monkeypatch.setattr(build, "installed_package", lambda: "tensorrt_rtx")
    profile, engine = {"x": [[1, 3, 8, 8]] * 3}, tmp_path / "engine"
    build.compile_engine(ir.from_proto(model), profile, engine, tmp_path / "cache", print)
    assert b"custom_layer" in engine.read_bytes()


def test_only_plugins_need_tensorrts_bindings(model_given_to_the_runtime, plugins, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    plain = convpack.rewrite(small_network())[0].SerializeToString()
    assert model_given_to_the_runtime(plain) is plain
    with pytest.raises(convpack.ConvpackError, match="extra 'tensorrt'"):
        model_given_to_the_runtime(plugins)
