"""The library and the Python package agree on the operators, and bad nodes are refused."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convpack import _library
from support import quantized_cases
from support.cases import (
    conv,
    conv_transpose,
    feeds_of,
    fully_connected,
    global_pool,
    magnify,
    make_operands,
    model_of,
    norm,
    pool,
    shift,
    shift_conv,
    training_norm,
)
from support.merged_cases import concat_conv, norm_conv, one_of_each
from support.opset1 import OPERATORS
from support.quantized_cases import (
    expectation,
    integer_model,
)
from support.sessions import library_session

X = (2, 8, 5, 5)
SAMPLES = [
    conv(X, 8, 3, residual="before"),
    norm(X, residual="after"),
    pool(X, "max", 3),
    global_pool(X, "max"),
    conv_transpose(X, 8, 3, stride=2, residual="before"),
    shift(X, lambda c: (c % 2, 1, -1), frames=2, border="ring", ring=(1, 1)),
    shift_conv(X, 8, lambda c: (1, 0, c % 3), frames=2, border="wrap", residual="after"),
    magnify(X, (2, 3), "half_pixel"),
    fully_connected(X[:2], 8, residual="before"),
    conv((*X, 3), 8, 3, residual="before"),
    training_norm(X, residual="after"),
]
MERGED = one_of_each(2, 5, 5, residual="before")
BYTES = quantized_cases.one_of_each(X)
CONV = SAMPLES[0]


def test_both_languages_spell_the_operators_alike():
    longest = [kind((1, 1, 1), [8] * 64, 8, residual="after") for kind in (concat_conv, norm_conv)]
    python = {
        type(case.operator).__name__: {
            "inputs": list(case.operator.input_names()),
            "attributes": {found.name: found.type.name for found in case.operator.attributes()},
        }
        for case in SAMPLES + MERGED + longest + BYTES
    }
    assert python.keys() == OPERATORS.keys()
    python["Region1"] = {"inputs": [], "attributes": {"steps": "STRING"}}
    assert python == _library.describe()["operators"]


def test_no_name_is_a_built_in_one():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    assert not OPERATORS.keys() & {schema.name for schema in get_all_operator_schema()}


def changed(case, **attributes):
    """The case's model with other attributes; None removes one. Its function stays as it was."""
    model = model_of([case.operator], ir.DataType.FLOAT16 if case in MERGED else ir.DataType.FLOAT)
    node = next(node for node in model.graph.node if node.domain)
    kept = [found for found in node.attribute if found.name not in attributes]
    new = [onnx.helper.make_attribute(k, v) for k, v in attributes.items() if v is not None]
    node.ClearField("attribute")
    node.attribute.extend(kept + new)
    return model


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"group": 0}, "'group' holds 0"),
        ({"group": 3}, "'group' is 3, which does not divide"),
        ({"group": None}, "'group' is missing"),
        ({"group": 1.0}, "'group' is missing or is not an integer"),
        ({"filters": 2**40}, "'filters' holds"),
        ({"strides": [0, 1]}, "'strides' holds 0"),
        ({"strides": [1]}, "'strides' has 1 values, but needs 2"),
        ({"pads": [0, -1, 0, 0]}, "'pads' holds -1"),
        ({"kernel_shape": [2**20, 2**20]}, "window has more than"),
        ({"dilations": [2**20, 1]}, "give a window wider"),
        ({"auto_pad": "SAME"}, "'auto_pad' is 'SAME', but must be one of NOTSET"),
        ({"activation": "swish"}, "'activation' is 'swish'"),
        ({"activation": ""}, "'activation' is ''"),
        ({"residual": "twice"}, "'residual' is 'twice'"),
        ({"post_affine": 2}, "'post_affine' holds 2"),
        ({"x_layout": "CHWN"}, "'x_layout' is 'CHWN'"),
        ({"x_layout": "NDHWC"}, "has too many axes"),
        ({"y_layout": "NC"}, "name different axes"),
        ({"residual_layout": "NWC"}, "'residual_layout' names other axes"),
    ],
)
def test_a_bad_attribute_names_its_node(attributes, message):
    with pytest.raises(Exception, match=f"ConvBiasAct node 'node0': .*{message}"):
        library_session(changed(CONV, **attributes), "cpu")


@pytest.mark.parametrize("case", SAMPLES + MERGED, ids=lambda case: type(case.operator).__name__)
def test_no_attribute_value_crashes(case):
    """Each is refused, or else computes something from inputs that it has checked."""
    feeds = feeds_of([make_operands(case, np.random.default_rng(0))])
    for name, value in dataclasses.asdict(case.operator).items():
        numbers = (-1, 0, 2, 7, 2**31, -(2**63))
        lists = [[number] * np.size(value) for number in numbers]
        for bad in {tuple: lists, str: ["?"]}.get(type(value), numbers):
            try:
                (y,) = library_session(changed(case, **{name: bad}), "cpu").run(None, feeds)
            except Exception as error:
                assert "node 'node0'" in str(error)
            else:
                assert np.isfinite(y).all()


@pytest.mark.parametrize(
    ("operand", "shape", "message"),
    [
        ("x", (2, 5, 5, 7), "7 channels, but the attributes call for 8"),
        ("x", (2, 5, 8), r"'x' has shape \[2, 5, 8\], but its layout is NHWC"),
        ("x", (1,) * 9, "an input has 9 axes"),
        ("x", (2, 0, 5, 8), "its images are empty"),
        ("x", (2, 2, 5, 8), "smaller than the window"),
        ("x", (0, 2**20, 2**20, 8), "more than the limit"),
        ("weights", (8, 64), r"'weights' has shape \[8, 64\], but the attributes call for \[8, 72"),
        ("table", (2, 7), "'table' has shape"),
        ("residual", (2, 3, 2, 8), "does not broadcast"),
    ],
)
def test_a_bad_shape_names_its_node_and_the_session_lives_on(device, operand, shape, message):
    case = conv(X, 8, 3, pads=0, residual="before")
    session = library_session(model_of([case.operator]), device)
    operands = make_operands(case, np.random.default_rng(0))
    with pytest.raises(Exception, match=f"ConvBiasAct node 'node0': .*{message}"):
        session.run(None, feeds_of([operands | {operand: np.zeros(shape, np.float32)}]))
    assert session.run(None, feeds_of([operands]))[0].shape == (2, 3, 3, 8)


@pytest.mark.parametrize(
    ("shifts", "message"),
    [
        ([8, 0, 0], "four values for each run"),
        ([8, 0, 128, 0], "'shifts' holds 128"),
        ([4000, 0, 0, 0, 97, 0, 0, 1], "more than 4096 channels"),
        ([n for i in range(257) for n in (1, 0, i // 100, i % 100)], "more than 256 directions"),
    ],
    ids=range(4),
)
def test_bad_shifts_are_refused(shifts, message):
    with pytest.raises(Exception, match=f"Shift node 'node0': .*{message}"):
        library_session(changed(SAMPLES[5], shifts=shifts), "cpu")


def test_a_batch_must_be_whole_clips(device):
    session = library_session(model_of([SAMPLES[5].operator]), device)
    with pytest.raises(Exception, match="3 images, which are not whole clips of 2"):
        session.run(None, {"0.x": np.zeros((3, 5, 5, 8), np.float32)})


def test_a_missing_residual_is_refused():
    model = model_of([CONV.operator])
    model.graph.node[0].input.pop()
    feeds = feeds_of([make_operands(CONV, np.random.default_rng(0))])
    with pytest.raises(Exception, match="has 3 inputs, but its attributes call for 4"):
        library_session(model, "cpu").run(None, feeds)


@pytest.mark.parametrize("case", MERGED, ids=lambda case: type(case.operator).__name__)
def test_a_merged_operator_refuses_fp32_and_any_other_shape_of_an_input(case):
    operands = make_operands(case, np.random.default_rng(0))
    with pytest.raises(Exception, match="node 'node0': it takes fp16 or bf16"):
        library_session(model_of([case.operator]), "cpu").run(None, feeds_of([operands]))
    session = library_session(model_of([case.operator], ir.DataType.FLOAT16), "cpu")
    for name, array in list(operands.items())[1:]:
        for axis in range(array.ndim):
            wrong = np.concatenate([array] * 3, axis)
            with pytest.raises(Exception, match=f"node 'node0': input '{name}' has shape"):
                session.run(None, feeds_of([operands | {name: wrong}]))


@pytest.mark.parametrize(
    ("index", "attributes", "message"),
    [
        (0, {"parts": [64]}, "'parts' holds 1, but must be from 2 to 64"),
        (1, {"parts": [20, 12]}, "'parts' holds 20, but must be a multiple of 8"),
        (2, {"x_layout": "NCHW"}, "'x_layout' must be NHWC"),
        (4, {"channels": 200}, "'channels' holds 200"),
        (5, {"kernel_shape": [7, 7]}, "the window must be 3x3 or 5x5"),
        (6, {"filters": 40}, "'filters' holds 40"),
        (6, {"y_layout": "NCHW"}, "must be NHWC"),
        (7, {"residual": "after"}, "cannot have a residual"),
        (7, {"pool_pads": [3, 0, 0, 0]}, "as wide as its window"),
    ],
)
def test_a_merged_operator_names_its_limits(index, attributes, message):
    with pytest.raises(Exception, match=f"node 'node0': .*{message}"):
        library_session(changed(MERGED[index], **attributes), "cpu")


@pytest.mark.parametrize(
    ("index", "fields", "message"),
    [
        (0, {"x_zero_point": 128}, "'x_zero_point' holds 128, but must be from -128 to 127"),
        (0, {"y_scale": 0.0}, "'y_scale' holds 0"),
        (0, {"inner_scale": float("nan")}, "'inner_scale' holds nan"),
        (0, {"residual": "after"}, "'residual' is 'after'"),
        (0, {"kernel_shape": (100, 100)}, "65536 weights at most"),
        (1, {"weight_bits": 12}, "'weight_bits' must be a power of two"),
        (2, {"weight_bits": 16}, "'weights' has shape"),
        (3, {"weight_bits": 4}, "'weight_bits' holds 4"),
        (5, {"dilations": (2, 1)}, "may not be dilated"),
        (6, {"dilations": (2, 1)}, "may not be dilated"),
        (7, {"x_scale": -1.0}, "'x_scale' holds -1"),
        (8, {"residual_zero_point": 300}, "'residual_zero_point' holds 300"),
        (9, {"y_zero_point": 300}, "'y_zero_point' holds 300"),
    ],
)
def test_a_quantized_operator_names_its_limits(index, fields, message):
    case = BYTES[index]
    operands, y = expectation(case, ir.DataType.INT8, np.random.default_rng(0))
    wrong = dataclasses.replace(case, operator=dataclasses.replace(case.operator, **fields))
    model = integer_model([wrong], [operands], [y])
    with pytest.raises(Exception, match=f"node 'node0': .*{message}"):
        library_session(model, "cpu").run(None, feeds_of([operands]))
