"""Real engines. TensorRT-RTX builds them without a GPU; nothing here runs one."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import convpack
from convpack._cli.convpack import app
from convpack._tensorrt import build
from support.graphs import (
    Graph,
    assert_same,
    attributes_of,
    ints,
    op_counts,
    random_feeds,
    small_network,
)
from support.networks import every_merge, video_network
from support.quantizer import decoder_network, quantized, residual_network
from support.released import MODELS

needs_tensorrt = pytest.mark.skipif(
    build.installed_package() != "tensorrt_rtx", reason="needs TensorRT-RTX"
)
RELEASED = {path.stem: path for path in MODELS}


def every_operator(shape):
    g = Graph(x=shape)
    top = g.MaxPool(g.Relu(g.conv("x", 3, 16, strides=[2, 2])), kernel_shape=[5, 5], pads=[2] * 4)
    y = g.Add(g.Relu(g.conv(g.Pad(top, ints(0, 0, 1, 0, 0, 0, -1, 0)), 16, 16, 1)), top)
    y = g.Relu(g.norm(g.Pad(y, ints(0, 0, 0, -1, 0, 0, 0, 1)), 16))
    y = g.ConvTranspose(y, g.normal(16, 16, 2, 2) / 4, strides=[2, 2])
    return g.model(g.GlobalAveragePool(g.Add(y, g.Resize(top, "", [1.0, 1, 2, 2], mode="linear"))))


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def run(*arguments):
    return CliRunner().invoke(app, ["build-engine", *map(str, arguments)], catch_exceptions=False)


def steps_of(engine):
    """TensorRT-RTX lists an engine's steps as text: a plugin, or a kernel of its own."""
    return re.findall(rb"^ *(custom_layer|function)=\{", Path(engine).read_bytes(), re.MULTILINE)


def plugin_layers(engine):
    return steps_of(engine).count(b"custom_layer")


def test_the_target_rewrites_only_shifts_unless_told():
    model = every_operator([1, 3, 8, 8])
    result, report = convpack.rewrite(model, target="tensorrt")
    assert {node.operator for node in report.fused} == {"Shift", "ShiftConv"}
    assert any("TensorRT has its own" in left.reason for left in report.left)
    assert not result.functions
    onnx.checker.check_model(result)
    for node in (node for node in result.graph.node if node.domain):
        fields = attributes_of(node)
        assert (fields["plugin_namespace"], fields["plugin_version"]) == ("convpack", "1")
        assert (node.op_type, node.overload) == ("Region1", "")
    assert "Transpose" not in op_counts(result)


def test_a_model_goes_from_one_target_to_the_other():
    model = every_operator([1, 3, 8, 8])
    plugins, _ = convpack.rewrite(model, target="tensorrt", rewrite_all=True)
    assert convpack.rewrite(plugins, target="tensorrt")[0] == plugins
    assert_same(model, convpack.rewrite(plugins)[0])
    partial, _ = convpack.rewrite(model, target="tensorrt")
    assert_same(model, convpack.rewrite(partial, rewrite_all=True)[0])


def test_fp16_reaches_the_convolutions_that_are_left_to_tensorrt():
    result, _ = convpack.rewrite(small_network(), target="tensorrt", precision="fp16")
    types = {tensor.name: tensor.data_type for tensor in result.graph.initializer}
    weights = {types[node.input[1]] for node in result.graph.node if node.op_type == "Conv"}
    assert weights == {onnx.TensorProto.FLOAT16}


@needs_tensorrt
@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
def test_a_whole_network_builds_as_one_plugin(tmp_path, precision, is_open):
    shapes = (
        {"min_shapes": {"x": (1, 3, 4, 4)}, "max_shapes": {"x": (4, 3, 33, 40)}} if is_open else {}
    )
    engine = tmp_path / "out.engine"
    for network in (every_operator, every_merge, video_network)[: 3 if precision == "fp16" else 1]:
        source = saved(network(["n", 3, "h", "w"] if is_open else [2, 3, 16, 20]), tmp_path)
        report = convpack.build_engine(
            source, engine, precision=precision, rewrite_all=True, **shapes
        )
        assert plugin_layers(engine) == len(report.regions) == 1
        assert not report.left


@needs_tensorrt
def test_an_int8_engine_builds(tmp_path):
    model = residual_network([2, 3, 16, 20], classifies=False)
    source = saved(quantized(model, [random_feeds(model)], ActivationSymmetric=True), tmp_path)
    report = convpack.build_engine(source, tmp_path / "out.engine", rewrite_all=True)
    assert {node.operator for node in report.fused} >= {"QuantizedConv", "QuantizedMaxPool"}
    assert plugin_layers(tmp_path / "out.engine") == len(report.regions) == 1


@needs_tensorrt
def test_an_engine_builds_with_the_other_int8_layers(tmp_path):
    model = decoder_network([2, 3, 16, 20])
    options = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["Conv"]}
    source = saved(quantized(model, [random_feeds(model)], **options), tmp_path)
    report = convpack.build_engine(source, tmp_path / "out.engine", rewrite_all=True)
    built = {node.operator for node in report.fused}
    assert built >= {
        "IntegerShiftConv",
        "IntegerConvTranspose",
        "IntegerConvToFloat",
        "IntegerPool",
    }
    assert plugin_layers(tmp_path / "out.engine") == len(report.regions) == 1


@needs_tensorrt
@pytest.mark.parametrize("rewrite_all", [False, True])
def test_a_released_model_builds_once_converted(tmp_path, rewrite_all):
    source, engine = RELEASED["operators_v1"], tmp_path / "out.engine"
    shapes = {"x": (2, 3, 8, 8)}
    report = convpack.build_engine(source, engine, opt_shapes=shapes, rewrite_all=rewrite_all)
    assert {"Shift", "ShiftConv"} <= {node.operator for node in report.fused}
    assert plugin_layers(engine) == len(report.regions)


@needs_tensorrt
@pytest.mark.parametrize("name", ["operators_v1", "merged_v1", "video_v1"])
def test_the_released_plugins_still_build(tmp_path, name):
    """As trtexec would take a model that the first release wrote for TensorRT."""
    model = ir.load(RELEASED[name])
    model.functions.clear()
    plugins = [node for node in model.graph if node.domain == "convpack"]
    for node in plugins:
        node.overload = ""
        node.attributes.add(ir.AttrString("plugin_namespace", "convpack"))
        node.attributes.add(ir.AttrString("plugin_version", "1"))
    engine = tmp_path / "out.engine"
    build.compile_engine(model, {"x": [[2, 3, 16, 16]] * 3}, engine, tmp_path / "cache", print)
    assert plugin_layers(engine) == len(plugins)


@needs_tensorrt
def test_a_model_for_onnx_runtime_is_refused_by_the_parser(tmp_path):
    g = Graph(x=[1, 8, 8, 8])
    model = ir.from_proto(
        convpack.rewrite(g.model(g.Relu(g.conv(g.Sigmoid(g.conv("x", 8, 8)), 8, 8))))[0]
    )
    with pytest.raises(convpack.ConvpackError, match="cannot take node 'region'"):
        build.compile_engine(model, {}, tmp_path / "e", tmp_path / "t", print, with_library=False)
    assert list(tmp_path.iterdir()) == []


@needs_tensorrt
def test_the_command(tmp_path):
    source = saved(every_operator(["n", 3, 8, 8]), tmp_path)
    arguments = [source, "--minShapes=x:1x3x8x8", "--opt-shapes", "'x':4x3x8x8"]
    result = run(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    assert plugin_layers(tmp_path / "model.engine") == 2
    assert (tmp_path / "model.engine.timing").exists()
    assert run(*arguments).stderr == ""
    (tmp_path / "model.engine.timing").write_bytes(b"damaged" * 20)
    assert run(*arguments).exit_code == 0
    assert b"damaged" not in (tmp_path / "model.engine.timing").read_bytes()


@needs_tensorrt
def test_a_parser_error_is_one_plain_line(tmp_path):
    g = Graph(x=[1, 8, 4, 4])
    g.nodes.append(onnx.helper.make_node("Mystery", ["x"], ["y"], "odd", domain="other"))
    result = run(saved(g.model(g.info("y", [1]), domains=["other"]), tmp_path))
    message = (
        "error: TensorRT cannot take node 'odd' (Mystery): it has no such operator or plugin\n"
    )
    assert (result.exit_code, result.stderr) == (1, message)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@needs_tensorrt
def test_a_plugins_refusal_reaches_the_user(tmp_path):
    model, _ = convpack.rewrite(every_operator([1, 3, 8, 8]), target="tensorrt")
    node = next(node for node in model.graph.node if node.op_type == "Region1")
    steps = next(found for found in node.attribute if found.name == "steps")
    steps.s = steps.s.replace(b"frames=1", b"frames=0")
    with pytest.raises(convpack.ConvpackError, match="frames"):
        build.compile_engine(ir.from_proto(model), {}, tmp_path / "e", tmp_path / "t", print)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "input 'x' has open sizes: give --opt-shapes x:"),
        (["--opt-shapes", "x:1,3,8,8"], "--opt-shapes is 'x:1,3,8,8', but should look like"),
        (["--opt-shapes", "y:1x3x8x8"], "no input 'y'"),
        (["--min-shapes", "x:2x3x8x8", "--max-shapes", "x:1x3x8x8"], "must grow"),
        (["-o", "model.onnx"], "would overwrite"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(build, "installed_package", lambda: "tensorrt")
    monkeypatch.chdir(tmp_path)
    result = run(saved(small_network(), tmp_path), *arguments)
    assert result.exit_code == 1 and message in result.stderr


def test_without_tensorrt_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "installed_package", lambda: None)
    assert "extra 'tensorrt'" in run(saved(small_network(dtype=np.float16), tmp_path)).stderr
