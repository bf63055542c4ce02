"""Constants and sizes that are easy to fold wrongly, and sizes at which runtimes behave oddly."""

import numpy as np
import onnx
import pytest

import convpack
from support.graphs import (
    Graph,
    assert_close,
    default_session,
    ints,
    is_one_region,
    op_counts,
    random_feeds,
    rewritten,
    sessions_of,
    steps,
    truly_rounded,
)
from support.sessions import library_session, stock_session

X, OPEN = [1, 8, 5, 5], ["n", 8, "h", "w"]
SIZES = {"x": (1, 8, 5, 6)}, {"x": (2, 8, 13, 4)}


def assert_right_with_and_without_verification(model, *feeds, **options):
    for verify in (False, True):
        assert steps(rewritten(model, *feeds, verify=verify, **options), "conv")


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_a_softmax_keeps_the_meaning_of_its_opset(opset, op_type):
    g = Graph(opset, x=X)
    softmax = getattr(g, op_type)
    y = g.Add(g.conv("x", 8, 8), softmax(g.normal(*X), axis=1))
    assert_right_with_and_without_verification(g.model(y, softmax(g.conv("x", 8, 8), axis=2)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_standardized_weights_are_folded(dtype, tolerance):
    """They are so small that their squares underflow in fp16."""
    g = Graph(x=X, dtype=dtype)
    operands = g.normal(1, 8, 72) / 4096, g.normal(8) / 8, *(g.normal(8) / 64 for _ in range(3))
    weights, *_ = g.BatchNormalization(*operands, training_mode=1, epsilon=1e-9, outputs=3)
    model = g.model(g.Conv("x", g.Reshape(weights, ints(8, 8, 3, 3))))
    assert is_one_region(rewritten(model, tolerance=tolerance))


def test_a_constant_that_passes_through_fp16_stays_rounded():
    g = Graph(x=X)
    table = g.normal(*X)
    rounded = g.Cast(g.Cast(table, to=onnx.TensorProto.FLOAT16), to=onnx.TensorProto.FLOAT)
    result, _ = convpack.rewrite(g.model(g.conv(g.Add("x", rounded), 8, 8)))
    stored = next(step.data for step in steps(result, "constant") if step.data.size == table.size)
    np.testing.assert_array_equal(stored.ravel(), np.float32(table).astype(np.float16).ravel())


@pytest.mark.parametrize("is_repeated", [False, True])
def test_sines_of_large_angles_in_fp16(is_repeated):
    """The angles' rounding moves them by far more than their own."""
    g = Graph(x=["n", *X[1:]], dtype=np.float16)
    places = g.Expand(g.normal(*X), g.Shape("x")) if is_repeated else g.normal(*X)
    model = g.model(g.conv(g.Add("x", g.Sin(g.Mul(places, g.normal(5) * 300))), 8, 8))
    result, feeds = convpack.rewrite(model)[0], random_feeds(model, x=(2, *X[1:]))
    assert_close(stock_session(result).run(None, feeds), truly_rounded(model, feeds), 4e-3)


def test_a_computed_position_embedding_is_folded():
    g = Graph(x=X)
    places = g.CumSum(np.ones(5, np.float32), np.int64(0), exclusive=1, reverse=1)
    waves = g.Sin(g.Einsum(places, g.normal(5), equation="m,d->md"))
    assert is_one_region(rewritten(g.model(g.conv(g.Add("x", waves), 8, 8))))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("opset", [11, 21, 22])
def test_the_size_of_a_pool_whose_last_window_is_all_padding(device, opset, op_type):
    """Not in a default session, where ONNX Runtime folds it wrongly in the original too."""
    g = Graph(opset, x=X)
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    y = getattr(g, op_type)(g.conv("x", 8, 8), **window)
    y = g.Mul(y, g.Cast(g.Gather(g.Shape(y), np.array(2)), to=onnx.TensorProto.FLOAT))
    model = g.model(g.Resize(y, np.zeros(0), np.zeros(0), ints(1, 8, 8, 8)))
    result, feeds = convpack.rewrite(model, verify=False)[0], random_feeds(model)
    assert steps(result, "pool") and not convpack.rewrite(model)[1].warnings
    for session in (stock_session(result), library_session(result, device, use_tf32=0)):
        assert_close(session.run(None, feeds), stock_session(model).run(None, feeds), 1e-5)


@pytest.mark.parametrize(
    "amount",
    [
        lambda g, h: g.Abs(g.Sub(h, ints(8))),
        lambda g, h: g.Mod(g.Neg(h), ints(4)),
        lambda g, h: g.Neg(g.Div(g.Neg(h), ints(2))),
        lambda g, h: g.Max(g.Sub(h, ints(8)), ints(0)),
        lambda g, h: g.Abs(g.Mod(g.Sub(ints(3), h), ints(4), fmod=1)),
        lambda g, h: g.Cast(g.Ceil(g.Div(g.Cast(h, to=1), 3.0)), to=7),
        lambda g, h: g.Where(g.Less(h, ints(8)), ints(1), ints(3)),
    ],
)
def test_arithmetic_on_an_open_size(device, amount):
    g = Graph(x=OPEN)
    pads = g.Concat(ints(*[0] * 7), amount(g, g.Shape("x", start=2, end=3)), axis=0)
    model = g.model(g.conv(g.Pad(g.conv("x", 8, 8), pads), 8, 8))
    assert_right_with_and_without_verification(model, *SIZES, device=device)


@pytest.mark.parametrize("size", ["?", "", None, -1])
def test_open_sizes_that_look_alike_are_not_equal(device, size):
    g = Graph(x=[size, 8, size, size])
    model = g.model(g.conv(g.Reshape(g.Transpose("x", perm=[0, 1, 3, 2]), g.Shape("x")), 8, 8))
    assert_right_with_and_without_verification(model, *SIZES, device=device)


@pytest.mark.parametrize(
    "noise",
    [
        lambda g: g.RandomNormal(shape=[8, 8, 1, 1]),
        lambda g: g.RandomUniform(shape=[8, 8, 1, 1], seed=1.0),
        lambda g: g.RandomNormalLike(np.ones((8, 8, 1, 1))),
        lambda g: g.Bernoulli(np.full((8, 8, 1, 1), 0.5)),
        lambda g: g.Dropout(g.normal(8, 8, 1, 1), 0.5, np.array(True)),
    ],
)
def test_random_operators_stay_random(noise):
    g = Graph(x=X)
    model = g.model(g.Conv(g.conv("x", 8, 8), g.Mul(noise(g), 2.0)))
    for verify in (False, True):
        result, _ = convpack.rewrite(model, verify=verify)
        session, feeds = default_session(result), random_feeds(model)
        assert steps(result, "conv")
        assert not np.array_equal(session.run(None, feeds), session.run(None, feeds))


@pytest.mark.parametrize("opset", [11, 13, 17, 18])
def test_sequences_stay_in_the_models_opset(opset):
    g = Graph(opset, x=X)
    part = g.SequenceAt(g.SplitToSequence(g.conv("x", 8, 8), np.array(4), axis=1), np.array(1))
    stack = g.SequenceConstruct(part, g.normal(1, 4, 5, 5))
    assert_right_with_and_without_verification(
        g.model(g.ConcatFromSequence(stack, axis=0, new_axis=1))
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "op_type", "scale"),
    [(7, "Upsample", 1.5), (9, "Upsample", 2.5), (10, "Resize", 1.5), (10, "Resize", 0.6)],
)
def test_an_old_resize_keeps_its_meaning_in_a_newer_opset(opset, op_type, scale, mode):
    g, scales = Graph(opset, x=X), [1.0, 1.0, scale, scale]
    operands, given = ([], {"scales": scales}) if opset < 9 else ([np.array(scales)], {})
    model = g.model(getattr(g, op_type)(g.conv("x", 8, 8), *operands, mode=mode, **given))
    for skip in ([], ["Upsample", "Resize"]):
        assert_right_with_and_without_verification(
            model, precision="bf16", tolerance=2**-6, skip=skip
        )


@pytest.mark.parametrize("skip", [[], ["Resize", "Pad"]])
def test_resize_and_pad_with_axes(device, skip):
    g = Graph(18, x=OPEN)
    y = g.Resize(g.conv("x", 8, 8), "", "", ints(12, 8), axes=[3, -2])
    y = g.Concat(y, g.Pad(y, ints(1, 2), "", ints(-2), mode="edge"), axis=2)
    model = g.model(g.conv(y, 8, 8))
    assert_right_with_and_without_verification(model, *SIZES, device=device, skip=skip)


def test_what_reads_only_constants_is_no_region(device):
    g = Graph(x=X)
    model = g.model(g.Hardmax("x"), g.conv(g.constant(g.normal(*X)), 8, 8))
    assert not steps(rewritten(model, device=device))


def test_a_range_whose_bound_is_a_list_of_one(device):
    g = Graph(x=X)
    columns = g.Range(np.array(0), g.Abs(ints(-5)), np.array(1))
    model = g.model(g.Add(g.conv("x", 8, 8), g.Cast(columns, to=onnx.TensorProto.FLOAT)))
    assert_right_with_and_without_verification(model, device=device)


def assert_as_at_default_options(model, device, shape):
    """Wherever the original runs, so does its rewrite."""
    result, _ = convpack.rewrite(model)
    assert op_counts(result)["Conv"] == 0
    feeds = random_feeds(model, x=shape)
    expected = default_session(model).run(None, feeds)
    *on_cpu, with_library = sessions_of(result, device)
    for session in on_cpu:
        assert_close(session.run(None, feeds), expected, 1e-5)
    if op_counts(result)["AveragePool"]:  # The runtime's providers disagree on such a pool.
        expected = library_session(model, device, use_tf32=0).run(None, feeds)
    assert_close(with_library.run(None, feeds), expected, 1e-5)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("shape", [(2, 8, 2, 2), (1, 8, 1, 5)])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"strides": [2, 2]}),
        ("AveragePool", {"strides": [3, 3]}),
        ("AveragePool", {"strides": [3, 3], "count_include_pad": 1}),
        ("AveragePool", {"strides": [2, 2], "count_include_pad": 1, "pads": [1, 0, 0, 0]}),
        ("AveragePool", {"strides": [3, 3], "count_include_pad": 1, "ceil_mode": 1}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1] * 4}),
        ("AveragePool", {"count_include_pad": 1, "auto_pad": "SAME_UPPER"}),
    ],
)
@pytest.mark.parametrize("opset", [17, 19])
def test_a_pools_input_that_is_smaller_than_its_window(
    device, opset, op_type, attributes, shape, is_open
):
    g = Graph(opset, x=OPEN if is_open else shape)
    # With a multiple of 8 channels, the original could meet the fault of the next test.
    model = g.model(getattr(g, op_type)(g.conv("x", 8, 12), kernel_shape=[3, 3], **attributes))
    assert_as_at_default_options(model, device, shape)


def test_verification_outlives_a_pool_with_an_empty_result():
    """In its blocked layout, the runtime divides by zero."""
    g = Graph(x=(1, 8, 1, 5))
    model = g.model(g.MaxPool(g.conv("x", 8, 16), kernel_shape=[3, 3], strides=[2, 2]))
    assert steps(convpack.rewrite(model)[0], "conv")


@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (1, 8, 0, 4), (2, 8, 0, 0)])
@pytest.mark.parametrize(
    "layers",
    [
        lambda g: g.Relu(g.norm("x", 8)),
        lambda g: g.conv(g.Pad(g.Sigmoid("x"), ints(0, 0, 2, 2, 0, 0, 2, 2), 1.0), 8, 8),
        lambda g: g.MatMul(g.Transpose("x", perm=[0, 2, 3, 1]), g.normal(8, 3)),
        lambda g: g.conv(g.ReduceSum("x", ints(2, 3)), 8, 8),
        lambda g: g.Concat(g.Softmax(g.Relu(g.norm("x", 8)), axis=1), "x", axis=2),
    ],
)
def test_an_empty_image(device, layers, shape):
    g = Graph(x=OPEN)
    assert_as_at_default_options(g.model(layers(g)), device, shape)


def test_an_empty_constant_is_expanded_to_open_sizes():
    g = Graph(x=OPEN)
    batch = g.Concat(g.Gather(g.Shape("x"), ints(0)), ints(0, 1), axis=0)
    nothing = g.Expand(np.zeros((0, 1)), batch)
    rewritten(g.model(g.conv("x", 8, 8), g.info(g.Abs(nothing), ["n", 0, 1])), *SIZES)


def test_a_reshape_takes_an_empty_batch_at_the_default_options():
    g = Graph(x=OPEN)
    rows = g.Gather(g.Slice(g.conv("x", 8, 8), ints(1), ints(9), ints(0)), np.array(0), axis=2)
    assert is_one_region(rewritten(g.model(g.Tanh(rows)), *SIZES))
