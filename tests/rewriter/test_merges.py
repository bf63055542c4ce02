"""New nodes that join into one at 16 bits, and the near misses that must not."""

import numpy as np
import pytest

import convpack
from convpack._operators.chains import SqueezeExcite
from support.graphs import Graph, assert_close, attributes_of, op_counts, random_feeds, rewritten
from support.networks import MERGED, every_merge, inverted_residual, squeeze_excite
from support.sessions import library_session

OPEN = ["n", 3, "h", "w"]


def merged(model, *feeds, **options):
    """The merged operators in a rewrite at fp16, which is seen to compute the same."""
    counts = op_counts(rewritten(model, *feeds, precision="fp16", tolerance=4e-3, **options))
    return {name: count for name, count in counts.items() if name in MERGED}


def start(shape=(2, 8, 9, 11), channels=16):
    """A graph, and a channels-last tensor in it that several nodes may read."""
    g = Graph(x=list(shape))
    return g, g.Relu(g.conv("x", 8, channels))


def end(g, y, channels):
    return g.model(g.conv(y, channels, 8))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 4e-3), ("bf16", 3e-2)])
def test_every_merge_at_several_sizes(device, precision, tolerance):
    sizes = [{"x": shape} for shape in [(2, 3, 37, 41), (1, 3, 1, 1), (5, 3, 64, 20)]]
    result = rewritten(
        every_merge(OPEN), *sizes, device=device, precision=precision, tolerance=tolerance
    )
    counts = op_counts(result)
    assert counts == dict.fromkeys({*MERGED, "GlobalPool", "Flatten", "FullyConnected"}, 1) | {
        "Cast": 2
    }
    assert convpack.rewrite(result, precision=precision)[0] == result


def test_a_model_that_is_fp16_already_merges_and_one_in_fp32_does_not():
    assert op_counts(convpack.rewrite(every_merge(OPEN, dtype=np.float16))[0]).keys() >= MERGED
    assert not MERGED & op_counts(convpack.rewrite(every_merge(OPEN))[0]).keys()


def test_the_report_names_all_that_a_merged_node_replaced():
    _, report = convpack.rewrite(every_merge(OPEN), precision="fp16")
    replaced = {node.operator: node.replaced for node in report.fused}
    assert replaced["InvertedResidual"] == ("Conv", "Clip", "Conv", "Clip", "Conv", "Add")
    assert replaced["NormConv"] == ("Concat", "BatchNormalization", "Relu", "Conv")
    assert len(report.fused) == 10


def test_a_wrong_merge_fails_verification(monkeypatch):
    layers = SqueezeExcite.layers
    monkeypatch.setattr(SqueezeExcite, "layers", lambda self: layers(self)[1:])
    with pytest.raises(convpack.ConvpackError, match="verification failed at node"):
        convpack.rewrite(every_merge(OPEN), precision="fp16")


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    model, _ = convpack.rewrite(every_merge(OPEN), precision="fp16")
    for shape in [(1, 3, 224, 224), (33, 3, 128, 128)]:
        feeds = random_feeds(model, x=shape)
        sessions = [library_session(model, "cuda") for _ in range(2)]
        results = [session.run(None, feeds) for session in sessions * 5]
        for result in results:
            assert_close(result, results[0], 0)


def test_a_tensor_that_something_else_reads_stays():
    g, x = start()
    wide = g.Relu(g.conv(x, 16, 32, 1))
    y = g.conv(g.conv(wide, 32, 32, group=32), 32, 32, 1)
    assert merged(end(g, g.Concat(y, wide, axis=1), 64)) == {"SeparableConv": 1}


def test_weights_that_overflow_keep_their_node_in_fp32_and_apart():
    g, x = start()
    wide = g.Relu(g.Conv(g.Mul(x, 1e-3), np.full((32, 16, 1, 1), 7e4)))
    result, _ = convpack.rewrite(end(g, g.conv(wide, 32, 32, group=32), 32), precision="fp16")
    assert not MERGED & op_counts(result).keys()


@pytest.mark.parametrize(
    ("channels", "hidden", "filters", "size", "stride", "expected"),
    [
        (16, 40, 32, 5, 2, {"InvertedResidual": 1}),
        (16, 40, 40, 3, 1, {"ExpandedDepthwise": 1}),
        (200, 208, 16, 3, 1, {"SeparableConv": 1}),
        (12, 40, 12, 3, 1, {}),
        (16, 36, 16, 3, 1, {}),
        (16, 40, 16, 7, 1, {}),
        (16, 40, 16, 3, 3, {}),
    ],
)
def test_depthwise_blocks_keep_to_the_kernels_limits(
    channels, hidden, filters, size, stride, expected
):
    g, x = start(channels=channels)
    y = inverted_residual(g, x, channels, hidden, filters, size, stride)
    assert merged(end(g, y, filters)) == expected


def test_a_block_does_not_take_a_residual_of_one_channel():
    g, x = start()
    addend = g.conv(x, 16, 1)
    y = g.Add(inverted_residual(g, x, 16, 40, 24), addend)
    assert merged(end(g, y, 24)) == {"ExpandedDepthwise": 1}


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ({"kernel_shape": [2, 3], "pads": [1, 0, 0, 2]}, {"ConvMaxPool": 1}),
        ({"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}, {}),
        ({"kernel_shape": [2, 2], "dilations": [2, 2]}, {}),
        ({"kernel_shape": [5, 5]}, {}),
    ],
)
def test_a_stem_takes_simple_pools(pool, expected):
    g = Graph(x=[2, 3, 20, 23])
    assert merged(end(g, g.MaxPool(g.conv("x", 3, 16, strides=[2, 2]), **pool), 16)) == expected


@pytest.mark.parametrize("first", ["main", "shortcut"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_projection_shortcut_joins_its_sum(stride, first):
    g, x = start()
    inner = g.Relu(g.conv(x, 16, 24, strides=[stride] * 2))
    branches = {"main": (inner, 24, 1), "shortcut": (x, 16, stride)}
    order = sorted(branches, key=first.__ne__)
    sums = [
        g.conv(value, channels, 32, 1, strides=[step] * 2)
        for value, channels, step in map(branches.get, order)
    ]
    assert merged(end(g, g.Relu(g.Add(*sums)), 32)) == {"ConcatConv": 1}


@pytest.mark.parametrize("flaw", ["scale", "broadcast", "activation", "open size"])
def test_a_shortcut_that_is_not_one_sum_stays(flaw):
    g, x = start((2, 8, "h", 11) if flaw == "open size" else (2, 8, 9, 11))
    main = g.conv(g.Relu(g.conv(x, 16, 24, strides=[2, 2])), 24, 32, 1)
    other = g.conv(x, 16, 32, 1, strides=[9 if flaw == "broadcast" else 2, 2])
    other = {"scale": lambda: g.norm(other, 32), "activation": lambda: g.Relu(other)}.get(
        flaw, lambda: other
    )()
    assert merged(end(g, g.Add(main, other), 32), {"x": (2, 8, 9, 11)}) == {}


def test_only_a_factor_for_each_image_and_channel_is_a_gate():
    g, x = start()
    y = g.conv(squeeze_excite(g, x, 16, 4), 16, 16, 1)
    y = g.conv(g.Mul(y, g.Sigmoid(g.conv(y, 16, 1))), 16, 16, 1)
    y = g.conv(g.Mul(y, g.Sigmoid(g.conv(g.GlobalMaxPool(y), 16, 16, 1))), 16, 16, 1)
    shared = g.ReduceMean(g.GlobalAveragePool(y), axes=[0])
    y = g.conv(g.Mul(y, g.Sigmoid(g.conv(shared, 16, 16, 1))), 16, 16, 1)
    assert merged(end(g, y, 16)) == {"SqueezeExcite": 1, "GatedConv": 2}


@pytest.mark.parametrize(
    ("channels", "axis", "options", "expected"),
    [
        (16, 1, {}, (16, 16, 16)),
        (12, 1, {}, (40,)),
        (16, 2, {}, (16,)),
        (16, 1, {"skip": "Concat"}, (48,)),
    ],
)
def test_a_norm_reads_the_parts_of_a_concat_where_it_can(channels, axis, options, expected):
    g, x = start()
    part = g.conv(x, 16, channels)
    joined = g.Concat(x, part, part, axis=axis)
    model = end(g, g.conv(g.Relu(g.norm(joined, sum(expected))), sum(expected), 24, 1), 24)
    result = rewritten(model, precision="fp16", tolerance=4e-3, **options)
    (node,) = (node for node in result.graph.node if node.op_type == "NormConv")
    assert tuple(attributes_of(node)["parts"]) == expected


@pytest.mark.parametrize("attributes", [{}, {"transB": 1, "alpha": 0.5, "beta": -2.0}])
@pytest.mark.parametrize("bias", [None, (), (1, 16), (2, 16)])
def test_a_classifier_after_a_region(attributes, bias):
    g, x = start()
    operands = [g.normal(16, 16)] + ([] if bias is None else [g.normal(*bias)])
    model = g.model(g.Relu(g.Gemm(g.Flatten(g.GlobalAveragePool(x)), *operands, **attributes)))
    assert ("Gemm" in op_counts(rewritten(model))) == (bias == (2, 16))


def test_a_gemm_away_from_any_region_is_left_in_silence():
    g = Graph(x=[2, 16])
    result, report = convpack.rewrite(g.model(g.Gemm("x", g.normal(16, 8))), rewrite_all=True)
    assert op_counts(result) == {"Gemm": 1} and not report.left


@pytest.mark.parametrize(
    ("channels", "filters", "group", "expected"), [(32, 32, 8, 4), (16, 24, 8, 2), (12, 12, 3, 3)]
)
def test_narrow_groups_are_joined_to_fill_a_load(channels, filters, group, expected):
    g = Graph(x=[2, channels, 5, 7])
    (node,) = (
        n
        for n in rewritten(g.model(g.conv("x", channels, filters, group=group))).graph.node
        if n.domain
    )
    assert attributes_of(node)["group"] == expected
