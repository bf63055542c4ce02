"""Each released operator, read back as standard nodes, computes what its function does."""

import dataclasses
import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convpack import ConvpackError
from convpack._rewriter.opset1 import to_standard_nodes
from support import cases, merged_cases, opset1, quantized_cases
from support.cases import ARITHMETIC, FULL_EPILOGUE, LAYOUTS
from support.opset1.epilogue import ACTIVATIONS
from support.quantized_cases import EPILOGUE, INTEGER_TYPES
from support.released import MODELS
from support.sessions import stock_session

X = (2, 6, 5, 7)


def with_constants(proto, feeds):
    """The model with its weights stored, in their nodes' types, and the feeds that remain."""
    model, feeds = ir.from_proto(proto), dict(feeds)
    for node in [node for node in model.graph if opset1.is_fused(node)]:
        operator = opset1.operator_of(node)
        for index in range(1, 1 + len(operator.CONSTANTS)):
            value = node.inputs[index]
            cast = value.producer()
            source = cast.inputs[0] if cast else value
            tensor = ir.tensor(feeds.pop(source.name).astype(value.dtype.numpy()))
            stored = ir.val(f"{source.name}.stored", const_value=tensor)
            model.graph.register_initializer(stored)
            node.replace_input_with(index, stored)
            if cast:
                model.graph.remove(cast, safe=True)
            model.graph.inputs.remove(source)
    return model, feeds


def read(model):
    assert to_standard_nodes(model)
    proto = ir.to_proto(model)
    assert not proto.functions
    assert [opset.domain for opset in proto.opset_import] == [""]
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    return proto


def check(some, arithmetic="fp32", opset=19):
    expectation = cases.Expectation(some, arithmetic)
    proto = cases.model_of(expectation.operators, ARITHMETIC[arithmetic][0], opset)
    model, feeds = with_constants(proto, expectation.feeds)
    results = stock_session(read(model)).run(None, feeds)
    errors = [expectation.mismatch(*result) for result in enumerate(results)]
    assert not any(errors), "\n".join(filter(None, errors))


def directions(channel):
    return (0, channel % 3 - 1, channel // 3 - 1)


def float_cases(**rest):
    epilogue = FULL_EPILOGUE | rest
    return [
        cases.conv(X, 4, (3, 2), stride=(2, 1), dilation=(1, 2), pads=(0, 1, 2, 3), **epilogue),
        cases.conv(X, 4, 3, group=2, auto_pad="SAME_LOWER", stride=2, **rest),
        cases.depthwise(X, 3, multiplier=2, **epilogue),
        cases.conv_transpose(X, 4, (3, 4), stride=(2, 3), output_padding=1, pads=1, **epilogue),
        cases.conv_transpose(X, 9, 3, stride=4, dilation=(2, 1), group=3, **rest),
        cases.conv_transpose(X, 12, (2, 3), stride=2, group=6, **rest),
        cases.shift_conv(X, 5, directions, strides=(2, 3), ceil_mode=0, **epilogue),
        cases.shift(X, directions, strides=(2, 1), **rest),
        cases.norm(X, **(epilogue | {"residual": "after", "residual_shape": (1, 6, 1, 7)})),
        cases.pool(X, "max", 3, stride=2, **rest),
        cases.pool(X, "average", 3, count_include_pad=1, **rest),
        cases.global_pool(X, "max", **rest),
        cases.global_pool(X, "average", **(rest | {"y_layout": "NC"})),
        cases.magnify(X, (2, 3), "nearest", **rest),
        cases.magnify(X, (2, 3), "asymmetric", **rest),
        cases.fully_connected((3, 13), 5, **FULL_EPILOGUE),
        cases.conv((2, 6, 9), 4, 3, **FULL_EPILOGUE),
        cases.conv_transpose((2, 6, 9), 4, 3, stride=2),
        cases.conv((2, 3, 4, 5, 6), 4, (2, 3, 1), **FULL_EPILOGUE),
        cases.depthwise((2, 3, 4, 5, 6), (3, 2, 3)),
    ]


def newer_cases():
    return [
        cases.training_norm(X, **FULL_EPILOGUE),
        cases.training_norm((5, 6)),
        cases.pool(X, "average", 2, stride=2, pads=0, ceil_mode=1),
        cases.pool(X, "max", 2, dilation=2, pads=0),
        cases.magnify(X, (2, 3), "half_pixel"),
        cases.magnify(X, (3, 1), "align_corners"),
    ]


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 18, 21])
def test_floats_in_each_opset(opset):
    check(float_cases() + newer_cases() * (opset > 13), opset=opset)


@pytest.mark.parametrize("layouts", LAYOUTS, ids=lambda layouts: "-".join(layouts.values()))
def test_layouts(layouts):
    check(float_cases(**layouts))


def test_fp16():
    check(float_cases() + newer_cases(), "fp16")


def test_bf16_before_the_opset_in_which_conv_takes_it():
    # The CPU provider has no Pad in bf16.
    some = [case for case in float_cases() if not hasattr(case.operator, "shifts")]
    check(some + newer_cases(), "bf16", opset=17)


@pytest.mark.parametrize("opset", [9, 19])
def test_activations(opset):
    some = [cases.conv(X, 4, activation=name, alpha=0.3, beta=0.6) for name in ACTIVATIONS]
    check([*some, cases.norm(X, activation="clip", alpha=-np.inf, beta=0.5)], opset=opset)


@pytest.mark.parametrize("arithmetic", merged_cases.HALF_TYPES)
def test_merged_operators(arithmetic):
    some = merged_cases.one_of_each(2, 6, 7, **FULL_EPILOGUE)
    check([c for c in some if not isinstance(c.operator, opset1.SqueezeExcite)], arithmetic)


def test_squeeze_and_excite():
    # In fp32, since its layers round between them again, as the original model's did.
    check([merged_cases.squeeze_excite((2, 24, 6, 7), 5)])


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 2), (7, 8)], ids=str)
@pytest.mark.parametrize("border", ["zero", "keep", "wrap", "ring"])
def test_shifts_at_every_size(border, size):
    moves = list(itertools.product((-1, 0, 2), (-3, 0, 1), (-1, 0, 2)))
    x = (6, 2 * len(moves), *size)
    rings = [(1, 2), (0, 1), (2, 0)] if border == "ring" else [(0, 0)]
    check(
        [
            cases.shift(x, lambda c: moves[c % len(moves)], border=border, ring=ring, frames=3)
            for ring in rings
        ]
    )


def test_a_sum_and_a_table_beyond_fp16():
    operator = cases.conv((1, 8, 1, 1), 2).operator
    feeds = {
        "0.x": np.full((1, 1, 1, 8), 2.0**14, np.float32),
        "0.weights": np.array([[2.0**14] * 8, [2.0**-24] * 8], np.float32),
        "0.table": np.array([[2.0**-30, 2.0**20], [1, 0]], np.float32),
    }
    model, feeds = with_constants(cases.model_of([operator], ir.DataType.FLOAT16), feeds)
    assert stock_session(read(model)).run(None, feeds)[0].ravel().tolist() == [3, 2**13]


def check_integers(some, name):
    """Scales are powers of two, so the results must be equal."""
    generator, dtype = np.random.default_rng(0), INTEGER_TYPES[name]
    pairs = [quantized_cases.expectation(case, dtype, generator) for case in some]
    operands, results = zip(*pairs, strict=True)
    carried = {k: quantized_cases.carried(v) for k, v in cases.feeds_of(operands).items()}
    model, feeds = with_constants(quantized_cases.integer_model(some, operands, results), carried)
    found = stock_session(read(model)).run(None, feeds)
    for case, want, got in zip(some, results, found, strict=True):
        np.testing.assert_array_equal(got, quantized_cases.carried(want), str(case), strict=True)


@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_bytes(name):
    x = (2, 32, 5, 6)
    rest = EPILOGUE | {"x_zero_point": 9}
    narrow = rest | {"inner_min": -20, "inner_max": 30}
    some = [
        *quantized_cases.one_of_each(x),
        quantized_cases.quantized_conv(x, 32, 3, group=32, weight_bits=4, **rest),
        quantized_cases.quantized_conv((2, 3, 5, 6), 3, 3, group=3, weight_bits=4, **rest),
        quantized_cases.quantized_conv((2, 6, 9), 4, 3, group=2, **narrow),
        quantized_cases.integer_transpose(x, 6, 3, stride=4, group=2, weight_bits=8, **rest),
        quantized_cases.integer_transpose(x, 32, 3, stride=2, group=32, weight_bits=8, **rest),
        quantized_cases.integer_transpose(x, 8, 2, stride=2, group=2, weight_bits=8, **rest),
        quantized_cases.elementwise(x, "multiply", activation="relu"),
        quantized_cases.elementwise(x, "none", x_layout="NCHW"),
    ]
    check_integers(some, name)


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_four_bits(name):
    x, rest = (2, 8, 5, 6), EPILOGUE | {"inner_min": -6, "inner_max": 9, "x_zero_point": 2}
    some = [
        quantized_cases.quantized_conv(x, 6, 3, weight_bits=4, **rest),
        quantized_cases.quantized_conv(x, 6, 3, weight_bits=8, **rest),
        quantized_cases.integer_pool(x, "max", 2),
        quantized_cases.quantize(x),
        quantized_cases.dequantize(x),
    ]
    check_integers(some, name)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_released_model_keeps_its_names_and_has_one_grid_for_each_tensor(path):
    model, original = ir.load(path), onnx.load(path)
    proto = read(model)
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.graph.input, proto.graph.output) == (original.graph.input, original.graph.output)
    assert {node.name for node in original.graph.node} <= {node.name for node in model.graph}
    assert all(value.uses() for value in model.graph.initializers.values())

    def grid(node):
        return [value.const_value.numpy().tolist() for value in node.inputs[1:]]

    for node in model.graph:
        if node.op_type == "DequantizeLinear" and (writer := node.inputs[0].producer()):
            assert (writer.op_type, grid(writer)) == ("QuantizeLinear", grid(node))
    assert not to_standard_nodes(model)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_model_for_tensorrt_and_one_without_types_read_the_same(path):
    expected = read(ir.load(path))
    proto = onnx.load(path)
    proto.ClearField("functions")
    proto.graph.ClearField("value_info")
    for node in proto.graph.node:
        if node.domain == "convpack":
            node.ClearField("overload")
            node.attribute.append(onnx.helper.make_attribute("plugin_namespace", "convpack"))
            node.attribute.append(onnx.helper.make_attribute("plugin_version", "1"))
    found = read(ir.from_proto(proto))
    assert found.graph.node == expected.graph.node
    assert all(tensor in expected.graph.initializer for tensor in found.graph.initializer)


def one_conv(**attributes):
    case = cases.conv(X, 4, 3)
    operands = cases.make_operands(case, np.random.default_rng(0))
    operator = dataclasses.replace(case.operator, **attributes)
    return with_constants(cases.model_of([operator]), cases.feeds_of([operands]))


def test_weights_keep_their_bits():
    operator = cases.conv(X, 4, 3).operator
    weights = np.arange(216, dtype=np.uint16).view(np.float16).reshape(4, 6, 3, 3)
    feeds = {"0.weights": operator.pack(weights), "0.table": np.ones((2, 4), np.float32)}
    model, _ = with_constants(cases.model_of([operator], ir.DataType.FLOAT16), feeds)
    stored = read(model).graph.initializer
    assert weights.tobytes() in [tensor.raw_data for tensor in stored]


def test_a_node_in_a_subgraph():
    model, feeds = one_conv()
    expected = stock_session(ir.to_proto(model)).run(None, feeds)
    proto = ir.to_proto(model)
    (node,), (y,) = proto.graph.node, proto.graph.output
    inner = onnx.helper.make_graph([node], "inner", [], [y])
    truth = onnx.helper.make_node("Constant", [], ["truth"], value=ir.to_proto(ir.tensor(True)))
    branch = onnx.helper.make_node("If", ["truth"], ["y"], then_branch=inner, else_branch=inner)
    proto.graph.ClearField("node")
    proto.graph.node.extend([truth, branch])
    proto.graph.output[0].name = "y"
    result = read(ir.from_proto(proto))
    assert not result.graph.initializer
    np.testing.assert_allclose(stock_session(result).run(None, feeds), expected, atol=1e-6)


def test_regions_are_left_alone():
    model, _ = one_conv()
    region = ir.node("Region1_0", model.graph.inputs[:1], domain="convpack")
    model.graph.append(region)
    assert to_standard_nodes(model)
    assert region.graph is model.graph
    assert "convpack" in model.opset_imports


def set_attribute(name, value):
    return lambda _, node: node.attributes.add(ir.convenience.convert_attribute(name, value))


DAMAGE = {
    "does not know that operator": lambda _, node: setattr(node, "op_type", "FutureConv"),
    "does not know version 2": lambda model, _: model.opset_imports.update(convpack=2),
    "does not know its attribute 'future'": set_attribute("future", 1),
    "does not know its attribute 'plugin_version'": set_attribute("plugin_version", "2"),
    "'group' is missing": lambda _, node: node.attributes.pop("group"),
    "'activation' cannot be 'swirl'": set_attribute("activation", "swirl"),
    "'alpha' cannot be 'one'": set_attribute("alpha", "one"),
    "'strides' needs 2": set_attribute("strides", [1]),
    "'group' needs 1": set_attribute("group", 0),
    "group does not fit": set_attribute("group", 4),
    "too many taps": set_attribute("kernel_shape", [2**20, 2**20]),
    r"'weights' must be float of shape \[5, 56\]": set_attribute("filters", 5),
    "inputs x, weights, table, residual": set_attribute("residual", "after"),
    "'weights' is not a constant": lambda _, node: node.replace_input_with(1, node.inputs[0]),
    "does not take int32": lambda _, node: setattr(node.inputs[0], "dtype", ir.DataType.INT32),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_node_is_refused(message):
    model, _ = one_conv()
    DAMAGE[message](model, model.graph[0])
    with pytest.raises(ConvpackError, match=message):
        to_standard_nodes(model)
