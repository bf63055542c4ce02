"""`convpack triton-repository`, held to Triton's own schema. No server runs here."""

import importlib.util
import runpy
from pathlib import Path

import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from typer.testing import CliRunner

from convpack._cli.convpack import app
from support.graphs import Graph, assert_close, ints, random_feeds, small_network
from support.sessions import quiet_options, stock_session


@pytest.fixture(scope="module")
def schema():
    if (package := importlib.util.find_spec("tritonclient")) is None:
        pytest.skip("needs tritonclient")
    # Importing its subpackage would need gRPC.
    return runpy.run_path(str(Path(package.origin).parent / "grpc" / "model_config_pb2.py"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, *arguments):
    onnx.save(model, "net.onnx")
    return CliRunner().invoke(
        app, ["triton-repository", "net.onnx", *arguments], catch_exceptions=False
    )


def config_of(schema, model, *arguments, name="net"):
    assert run(model, *arguments).exit_code == 0
    text = Path("model_repository", name, "config.pbtxt").read_text()
    return text_format.Parse(text, schema["ModelConfig"]())


def test_a_repository_is_complete(schema):
    model = small_network()
    config = config_of(schema, model, "--instances", "2")
    assert (config.name, config.backend, config.max_batch_size) == ("net", "onnxruntime", 8)
    assert config.HasField("dynamic_batching")
    (x,), (y,), (group,) = config.input, config.output, config.instance_group
    assert (x.name, x.dims, x.data_type) == ("x", [3, -1, -1], schema["TYPE_FP32"])
    assert (y.name, y.dims) == (model.graph.output[0].name, [10])
    assert (group.kind, group.count) == (group.KIND_GPU, 2)

    options, feeds = quiet_options(), random_feeds(model, x=(3, 3, 9, 9))
    options.register_custom_ops_library(*config.model_operations.op_library_filename)
    stored = onnx.load("model_repository/net/1/model.onnx")
    stored.ClearField("functions")
    session = onnxruntime.InferenceSession(
        stored.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    assert_close(session.run(None, feeds), stock_session(model).run(None, feeds), 1e-5)


def test_names_stay_text(schema):
    g, odd = Graph(**{'a"\\\n猫': ["n", 8, 4, 4]}), 'mod"èle'
    model = g.model(g.ReduceMean(g.conv('a"\\\n猫', 8, 8), axes=[1, 2, 3], keepdims=0))
    config = config_of(schema, model, "--name", odd, "--served-at", "/models", name=odd)
    assert (config.name, config.input[0].name) == (odd, 'a"\\\n猫')
    assert config.model_operations.op_library_filename == [f"/models/{odd}/libconvpack.so"]
    assert config.output[0].dims == [1] and config.output[0].HasField("reshape")


def fixed_batch():
    g = Graph(x=[1, 8, 4, 4])
    return g.model(g.conv("x", 8, 8))


def rows_that_are_no_batch():
    g = Graph(x=["n", 8, 4, 4])
    return g.model(g.info(g.Reshape(g.conv("x", 8, 8), ints(-1, 4)), ["boxes", 4]))


@pytest.mark.parametrize(
    ("make", "dims"), [(fixed_batch, [1, 8, 4, 4]), (rows_that_are_no_batch, [-1, 4])]
)
def test_only_a_shared_open_axis_is_batched(schema, make, dims):
    config = config_of(schema, make())
    assert (config.max_batch_size, config.output[0].dims) == (0, dims)
    assert not config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-batch-size", "4"], "first axis is fixed at 1"),
        (["--name", "../up"], "cannot name a model's folder"),
        (["--served-at", "models"], "must be an absolute path"),
        (["-o", ".", "--name", "net.onnx"], "exists already"),
        (["-o", "net.onnx/inside"], "Not a directory"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, arguments, message):
    result = run(fixed_batch(), *arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
