"""Attention and products of two activations, element by element against NumPy in fp64."""

import numpy as np
import pytest

from support.regions import TOLERANCES, Region

dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(
    params=["cpu", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("cuda", "warps"))]
)
def device(request, monkeypatch):
    """An H100 also runs the kernels of other GPUs."""
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", request.param)
    return "cpu" if request.param == "cpu" else "cuda"


def attended(q, k, v, adjust=lambda scores: scores, scale=None):
    scores = adjust(q @ k.swapaxes(-1, -2) * (scale or max(q.shape[-1], 1) ** -0.5))
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return weights / weights.sum(-1, keepdims=True) @ v


def operands(region, stack, queries, keys, depth, columns=None):
    shapes = ((queries, depth), (keys, depth), (keys, columns or depth))
    return zip(*(region.known(*stack, *shape) for shape in shapes), strict=True)


@dtypes
@pytest.mark.parametrize(
    "sizes",
    [
        *((49, 49, 32), (197, 197, 64), (1, 130, 16), (70, 1, 24), (65, 129, 20, 7), (33, 64, 40)),
        *((66, 70, 80), (19, 200, 128), (5, 131, 160), (70, 140, 512), (9, 70, 1100, 8)),
        (3, 0, 8),
        (3, 5, 0, 8),
    ],
    ids=str,
)
def test_any_lengths_and_heads(device, dtype, sizes):
    region = Region(dtype)
    tensors, arrays = operands(region, (2,), *sizes)
    region.output(region.attention(*tensors))
    region.assert_close(region.run(device), expected=[attended(*arrays)])


@pytest.mark.parametrize(("depth", "keys"), [(32, 256), (64, 197), (128, 70), (256, 130), (64, 50)])
@pytest.mark.parametrize("causal", [0, 1])
def test_enough_queries_to_fill_a_gpu(device, depth, keys, causal):
    region, queries = Region("f16"), 300
    tensors, arrays = operands(region, (50 if device == "cuda" else 1,), queries, keys, depth)
    region.output(region.attention(*tensors, causal=causal))
    hidden = np.where(np.tri(queries, keys) >= causal, 0, -np.inf)
    region.assert_close(region.run(device), expected=[attended(*arrays, lambda s: s + hidden)])


@dtypes
@pytest.mark.parametrize("keys", [49, 136])
def test_a_bias_broadcasts(device, dtype, keys):
    region, expected = Region(dtype), []
    tensors, arrays = operands(region, (2, 3), 70, keys, 32)
    for shape in ((3, 70, keys), (2, 1, 1, keys), (70, 1), ()):
        constant = region.constant(*shape), region.constants[-1]
        for bias, array in (region.known(*shape), region.known(*shape, dtype="f32"), constant):
            region.output(region.attention(*tensors, bias=bias, scale=-0.2))
            expected.append(attended(*arrays, lambda s, array=array: s + array, -0.2))
    region.assert_close(region.run(device), expected=expected)


@dtypes
@pytest.mark.parametrize("fill", [-np.inf, -3.4028234e38, -1.0])
@pytest.mark.parametrize("nan_to_zero", [0, 1])
def test_masks_with_rows_that_are_wholly_masked(device, dtype, fill, nan_to_zero):
    region = Region(dtype)
    tensors, arrays = operands(region, (2, 2), 20, 150, 16)
    kept = region.random.random((2, 1, 20, 150)) < 0.5
    kept[:, :, 3], kept[:, :, 5, :130] = False, False
    mask = region.input(*kept.shape, dtype="bool", values=kept)
    region.output(region.attention(*tensors, mask=mask, fill=fill, nan_to_zero=nan_to_zero))
    want = attended(*arrays, lambda scores: np.where(kept, scores, fill))
    region.assert_close(region.run(device), expected=[np.nan_to_num(want) if nan_to_zero else want])


@dtypes
@pytest.mark.parametrize("keys", [19, 70])
def test_deep_heads_compute_their_scores_once(device, dtype, keys):
    region = Region(dtype)
    tensors, arrays = operands(region, (2, 3), 21, keys, 531, 600)
    bias, array = region.known(3, 1, keys)
    region.output(region.attention(*tensors), region.attention(*tensors, bias=bias, causal=1))
    hidden = np.where(np.tri(21, keys), array, -np.inf)
    expected = [attended(*arrays), attended(*arrays, lambda scores: scores + hidden)]
    assert region.kinds().count("product") == 2
    region.assert_close(region.run(device), expected=expected)


def test_deep_heads_take_their_scale_into_the_product():
    region = Region()
    tensors, _ = operands(region, (2, 3), 24, 24, 512, 512)
    region.output(region.attention(*tensors))
    assert region.kinds() == ["product", "attention"]


@dtypes
def test_queries_share_their_keys(device, dtype):
    region = Region(dtype)
    q, array = region.known(2, 2, 3, 11, 16)
    (_, k, v), (_, *arrays) = operands(region, (2, 2, 1), 1, 13, 16)
    region.output(region.attention(q, k, v, "relu %0"))
    region.assert_close(region.run(device), expected=[np.maximum(attended(array, *arrays), 0)])


@dtypes
@pytest.mark.parametrize("shape", [(2, 3137, 24), (3, 5, 8), (90, 16, 1200), (2, 70, 19)])
def test_a_softmax_across_tokens(device, dtype, shape):
    """As in linear attention. Some tokens are masked, and one channel wholly."""
    region = Region(dtype)
    values = (9 * region.random.standard_normal(shape)).astype("f2" if dtype == "f16" else "f4")
    values = np.round(values).clip(-40, 40)  # Every type holds these.
    values[:, 1::3], values[-1, :, 5] = -np.inf, -np.inf
    region.output(region.core("softmax", shape, x=region.input(*shape, values=values), axes=[1]))
    with np.errstate(invalid="ignore"):
        weights = np.exp(values - values.max(1, keepdims=True), dtype="f8")
    region.assert_close(region.run(device), expected=[weights / weights.sum(1, keepdims=True)])


@dtypes
def test_linear_attention(device, dtype):
    region = Region(dtype)
    q, k, v = (region.transpose(region.input(2, 301, 3, 8), 0, 2, 1, 3) for _ in "qkv")
    weights = region.transpose(region.core("softmax", k.shape, x=k, axes=[2]), 0, 1, 3, 2)
    region.output(region.product(q, region.product(weights, v))).check(device)


@dtypes
@pytest.mark.parametrize("tokens", [16, 49, 196])
def test_weights_that_are_mixed_with_a_table(device, dtype, tokens):
    region = Region(dtype)
    q, k, v = (region.input(2, 3, tokens, 24) for _ in "qkv")
    scores = region.product(q, region.transpose(k, 0, 1, 3, 2), "mul %0 0.2")
    gates, table = region.constant(3, 1, 1), region.constant(1, 3, tokens, tokens, dtype=dtype)
    region.constants[-2:] = np.reshape([0.25, 0.5, 0.75], (3, 1, 1)), abs(region.constants[-1])
    repeated = region.step("expand", scores.shape, x=table, shape=scores.shape)
    mixing = f"mul %0 {gates} | add %1 {repeated}"
    mixed = region.core("softmax", scores.shape, mixing, x=scores, axes=[3])
    weights = region.map(f"div {mixed} {region.reduce(mixed, 'sum', [3])}", mixed.shape)
    region.output(region.product(weights, v)).check(device)


def test_a_logarithm_gets_the_smallest_weights(device):
    region = Region("f16")
    x = region.input(4, 8, values=np.tile(np.arange(0, -40, -5), 4))
    region.output(region.core("softmax", x.shape, "log %0", x=x, axes=[1])).check(device)


@dtypes
@pytest.mark.parametrize("program", ["mul %0 0.3", "mul -2 %0", "div %0 7"])
def test_a_product_takes_its_scale(device, dtype, program):
    region = Region(dtype)
    x, y = region.input(2, 37, 24), region.transpose(region.input(2, 40, 24), 0, 2, 1)
    product = region.product(x, y, program)
    region.output(product).check(device)
    steps = [launch["steps"] for launch in region.plan()["launches"]]
    assert steps.count([int(product.name[1:])]) == 1


@pytest.mark.parametrize("program", ["div 3 %0", "mul %0 %0", "mul %0 inf", "div %0 0"])
def test_other_factors_follow_a_product(device, program):
    region = Region("f32")
    x, y = (region.known(*shape, scale=0.1, mean=1)[0] for shape in ((5, 8), (8, 3)))
    region.output(region.product(x, y, program)).check(device)


def test_heads_are_cut_and_joined_without_a_copy(device):
    region = Region()
    packed = region.reshape(region.matmul(region.input(2, 37, 64), 192), 2, 37, 3, 4, 16)
    packed = region.transpose(packed, 2, 0, 3, 1, 4)
    heads = [region.reshape(region.slice(packed, 0, i, i + 1), 2, 4, 37, 16) for i in range(3)]
    joined = region.reshape(region.transpose(region.attention(*heads), 0, 2, 1, 3), 2, 37, 64)
    region.output(region.matmul(joined, 64))
    assert region.kinds() == ["convolution", "attention", "convolution"]
    region.check(device)


@dtypes
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 19, 111), (2, 3, 111, 7)),
        ((2, 1, 130, 16), (3, 16, 200)),
        ((65, 989), (2, 989, 64)),
        ((3, 8, 3137), (3, 3137, 9)),
        ((2, 1, 1), (1, 5)),
        ((2, 3, 0), (0, 5)),
    ],
)
def test_a_product(device, dtype, left, right):
    region = Region(dtype)
    (x, a), (y, b) = region.known(*left), region.known(*right)
    region.output(region.product(x, y), region.product(x, y, "abs %0", to="f32"))
    region.assert_close(region.run(device), expected=[a @ b, abs(a @ b)])
