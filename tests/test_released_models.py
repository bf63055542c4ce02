"""Models that a release wrote keep working. Never regenerate or edit the files in released/."""

import onnx
import pytest

import convpack
from support.graphs import assert_close, attributes_of, op_counts
from support.opset1 import OPERATORS
from support.released import MODELS, stored, tolerance_of
from support.sessions import library_session, stock_session

each_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)

# The type of each model's weights, and how many of its steps are shifts.
KINDS = {
    "decoder_int8_v1": ({"i8"}, 1),
    "four_bits_v1": ({"i4"}, 0),
    "merged_v1": ({"f16"}, 0),
    "operators_v1": ({"f32"}, 2),
    "quantized_v1": ({"i8"}, 0),
    "sixteen_bits_v1": ({"i16"}, 0),
    "video_v1": ({"f32"}, 0),
}


def assert_gives_the_stored_result(path, model, device, tolerance):
    x, y = stored(path)
    assert_close(stock_session(model).run(None, {"x": x}), [y], tolerance)
    del model.functions[:]  # So that nothing but a kernel can run the nodes.
    assert_close(library_session(model, device, use_tf32=0).run(None, {"x": x}), [y], tolerance)


@each_model
def test_a_stored_model_gives_its_stored_result(device, path):
    assert_gives_the_stored_result(path, onnx.load(path), device, tolerance_of(path))


@each_model
def test_rewritten_again_it_is_one_region_of_the_same_kinds(device, path):
    model, report = convpack.rewrite(path)
    (node,), (function,) = model.graph.node, model.functions
    assert (node.op_type, function.name, function.overload) == ("Region1_0", "Region1_0", "")
    assert not report.warnings
    steps = [line.split() for line in attributes_of(node)["steps"].splitlines()]
    weights = {word[2:] for words in steps for word in words if word.startswith("w=")}
    types = {words[2] for words in steps if words[0] in weights}
    assert (types, sum(words[1] == "shift" for words in steps)) == KINDS[path.stem]
    assert_gives_the_stored_result(path, model, device, tolerance_of(path))


@each_model
def test_rewritten_again_in_fp16(device, path):
    model, _ = convpack.rewrite(path, precision="fp16")
    x, y = stored(path)
    assert_close(
        library_session(model, device).run(None, {"x": x}), [y], max(tolerance_of(path), 5e-3)
    )


def test_every_operator_is_in_a_stored_model():
    assert OPERATORS.keys() <= {name for path in MODELS for name in op_counts(onnx.load(path))}
