"""Work that depends on no input's values is done once, by the rewriter."""

import numpy as np
import onnx
import pytest

import convpack
from convpack._rewriter.canonical import compact, fold, precompute
from support.graphs import (
    Graph,
    assert_close,
    ints,
    is_one_region,
    op_counts,
    outline,
    random_feeds,
    rewritten,
    steps,
)
from support.sessions import stock_session

OPEN, BATCHES = ["n", 6, 8], ({"x": (1, 6, 8)}, {"x": (3, 6, 8)})
TO = onnx.TensorProto


def with_batch(g, before, after):
    batch = g.Gather(g.Shape("x"), ints(0))
    return g.Concat(*[ints(*before)] * bool(before), batch, *[ints(*after)] * bool(after), axis=0)


def repeated(g, *shape):
    return g.Expand(g.normal(1, *shape), with_batch(g, [], shape))


def ending(g, table):
    return g.model(g.MatMul(g.Add("x", table), g.normal(8, 8)))


def work(model):
    return [line for line in outline(model) if line.split()[0] not in ("expand", "reshape")]


@pytest.mark.parametrize("mode", ["cubic", "linear", "nearest"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_a_resized_position_embedding(device, mode, dtype, tolerance):
    g = Graph(x=OPEN, dtype=dtype)
    image = g.Resize(g.normal(1, 8, 4, 7), "", "", ints(1, 8, 1, 5), mode=mode)
    tokens = g.Transpose(g.Reshape(image, ints(1, 8, 5)), perm=[0, 2, 1])
    model = ending(g, g.Concat(g.normal(1, 1, 8), tokens, axis=1))
    result = rewritten(model, *BATCHES, device=device, tolerance=tolerance)
    assert work(result) == ["map add", "matmul"]


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-3), (np.float16, 8e-3)])
def test_queries_that_attend_to_each_other(device, precision, dtype, tolerance):
    """With the batch second, and the tokens of all images joined for a product."""
    g = Graph(x=OPEN, dtype=dtype)
    queries = g.Tile(g.normal(6, 1, 8), with_batch(g, [1], [1]))
    q = g.Transpose(g.MatMul(queries, g.normal(8, 8) / 4), perm=[1, 0, 2])
    y = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 2, 1]))), q)
    y = g.Reshape(g.LayerNormalization(y, g.normal(8), axis=-1), g.Shape(q))
    options = {"device": device, "tolerance": tolerance, "precision": precision}
    assert work(rewritten(ending(g, y), *BATCHES, **options)) == ["map add", "matmul"]


def test_sines_of_a_large_mask_of_ones(device):
    g = Graph(x=OPEN)
    ones = g.Expand(np.ones(1), with_batch(g, [], [1, 4000, 4000]))
    mask = g.Cast(g.Resize(ones, "", "", with_batch(g, [], [1, 6, 8])), to=TO.BOOL)
    places = g.CumSum(g.Cast(g.Gather(mask, np.array(0), axis=1), to=TO.FLOAT), np.array(1))
    result = rewritten(ending(g, g.Sin(g.Mul(places, g.normal(8)))), *BATCHES, device=device)
    assert work(result) == ["map add", "matmul"]


@pytest.mark.parametrize("gather", ["Gather", "GatherND"])
def test_a_mask_of_ones_that_is_indexed_by_the_image(device, gather):
    g = Graph(x=OPEN)
    mask = g.Cast(g.Expand(np.ones(1), with_batch(g, [], [6])), to=TO.BOOL)
    images = g.Range(np.array(0), g.Gather(g.Shape("x"), np.array(0)), np.array(1))
    indices = g.Add(g.Mul(g.Unsqueeze(images, ints(1, 2)), ints(6)), np.arange(6))
    indices = g.Unsqueeze(indices, ints(3)) if gather == "GatherND" else indices
    keeps = getattr(g, gather)(g.Reshape(mask, ints(-1)), indices)
    scores = g.Where(keeps, g.MatMul("x", g.Transpose("x", perm=[0, 2, 1])), -np.inf)
    result = rewritten(g.model(g.MatMul(g.Softmax(scores), "x")), *BATCHES, device=device)
    (attention,) = steps(result, "attention")
    assert is_one_region(result) and not attention.get("mask") and not attention.get("bias")


def test_computed_weights_become_a_layers_own(device):
    g = Graph(x=[1, 8, 5, 5])
    weights = g.Softmax(g.Expand(g.normal(1, 8, 3, 3), ints(8, 8, 3, 3)))
    assert outline(rewritten(g.model(g.Conv("x", weights)), device=device)) == ["conv"]


def test_a_repeated_constant_lies_in_the_region_that_reads_it(device):
    g = Graph(x=OPEN)
    y = g.Hardmax(g.MatMul("x", g.normal(8, 8)))
    y = g.MatMul(g.Concat(g.Softmax(repeated(g, 1, 8)), y, axis=1), g.normal(8, 8))
    result = rewritten(g.model(y), *BATCHES, device=device)
    assert outline(result) == ["matmul", "Hardmax", "expand", "concat", "matmul"]


@pytest.mark.parametrize(
    ("across", "kept"),
    [
        (lambda g, y: g.Softmax(y, axis=0), "softmax"),
        (lambda g, y: g.ReduceSum(y, ints(0)), "reduce"),
        (lambda g, y: g.CumSum(y, np.array(0)), "CumSum"),
        (lambda g, y: g.LayerNormalization(y, g.normal(8), axis=0), "norm"),
    ],
)
def test_what_depends_on_the_batchs_size_stays(across, kept):
    g = Graph(x=OPEN)
    result = rewritten(ending(g, across(g, g.Softmax(repeated(g, 6, 8)))), *BATCHES)
    kinds = [line.split()[0] for line in outline(result)]
    assert kept in kinds and kinds.count("softmax") == (kept == "softmax")


def test_a_default_that_callers_may_override_stays():
    g = Graph(x=OPEN)
    table = g.constant(g.normal(6, 8))
    g.inputs.append(g.info(table, [6, 8]))
    result = rewritten(ending(g, g.Softmax(table)), BATCHES[1] | {table: (6, 8)})
    assert steps(result, "softmax")


def test_a_skipped_node_stays():
    g = Graph(x=OPEN)
    result = rewritten(ending(g, g.Softmax(repeated(g, 6, 8))), *BATCHES, skip=["Softmax"])
    assert op_counts(result)["Softmax"] == 1


def test_a_large_sum_of_a_row_and_a_column_is_not_stored():
    g = Graph(x=[1, 40000, 8])
    result = rewritten(ending(g, g.Add(g.normal(40000, 1), g.normal(8))))
    assert max(np.prod(tensor.dims) for tensor in result.graph.initializer) < 2 * 40000


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (precompute, "MOST_HELD"),
        (precompute, "MOST_PRECOMPUTED"),
        (precompute, "MOST_GATHERED"),
        (compact, "MOST_PRECOMPUTED_PRODUCTS"),
    ],
)
def test_work_past_a_limit_stays(monkeypatch, module, limit):
    g = Graph(x=["n", 40000, 8])
    model = ending(g, g.Softmax(g.MatMul(repeated(g, 40000, 2), g.normal(2, 8))))
    feeds = {"x": (2, 40000, 8)}
    assert not steps(rewritten(model, feeds), "softmax")
    monkeypatch.setattr(module, limit, 100000)
    assert steps(rewritten(model, feeds), "softmax")


def test_a_wrong_constant_is_caught(monkeypatch):
    def spoilt(*arguments, own=compact.Evaluator.results):
        return [y * np.float32(1.01) for y in own(*arguments)]

    monkeypatch.setattr(compact.Evaluator, "results", spoilt)
    g = Graph(x=OPEN)
    model = ending(g, g.Mul(g.Softmax(repeated(g, 6, 8)), 1e-6))
    with pytest.raises(convpack.ConvpackError, match="folded wrongly"):
        convpack.rewrite(model)


def test_a_folded_constant_that_lost_its_repeats_is_caught(monkeypatch):
    """Only one that the rewriter repeats again may be smaller than the original's."""

    def spoilt(*arguments, own=fold._Folder._evaluated):
        return [y[:1] for y in own(*arguments)]

    monkeypatch.setattr(fold._Folder, "_evaluated", spoilt)
    g = Graph(x=OPEN)
    with pytest.raises(convpack.ConvpackError, match="folded wrongly"):
        convpack.rewrite(ending(g, g.Expand(g.normal(8), ints(6, 8))))


class Chain:
    """Random nodes on a repeated constant. One of `shape` is "n", where it is open."""

    def __init__(self, g):
        self.g, self.random = g, g.random
        self.shape = [int(n) for n in self.random.integers(1, 5, self.random.integers(1, 4))]
        self.shape.insert(self.random.integers(len(self.shape) + 1), "n")
        self.y = self.table(self.shape)

    def sizes(self, shape):
        batch = self.g.Gather(self.g.Shape("x"), ints(0))
        return self.g.Concat(*(batch if n == "n" else ints(n) for n in shape), axis=0)

    def table(self, shape):
        own = [1 if n == "n" or self.random.random() < 0.3 else n for n in shape]
        return self.g.Expand(self.g.normal(*own), self.sizes(shape))

    def grow(self):
        g, y, shape = self.g, self.y, self.shape
        axis = int(self.random.integers(len(shape)))
        size, signed = shape[axis], axis - len(shape) * int(self.random.integers(2))
        match self.random.integers(12):
            case 0:
                self.y = g.Tanh(g.Mul(y, self.table(shape)))
            case 1:
                self.y = g.Softmax(y, axis=signed if g.opset > 10 else axis)
            case 2:
                order = [int(a) for a in self.random.permutation(len(shape))]
                self.y, self.shape = g.Transpose(y, perm=order), [shape[a] for a in order]
            case 3:
                self.y, shape[axis] = g.ReduceMean(y, axes=[axis]), 1
            case 4 if g.opset > 10:
                self.y = g.CumSum(y, np.array(signed))
            case 5 if len(shape) > 1:
                other = self.table([*shape[:-2], shape[-1], 3])
                self.y, shape[-1] = g.MatMul(y, other), 3
            case 6 if size != "n":
                self.y, shape[axis] = g.Concat(y, self.table(shape), axis=axis), 2 * size
            case 7 if len(shape) > 1:
                self.y = g.Gather(y, np.array(-1 if g.opset > 10 else 0), axis=axis)
                del shape[axis]
            case 8 if size != "n":
                counts = [2 if a == axis else 1 for a in range(len(shape))]
                self.y, shape[axis] = g.Tile(y, ints(*counts)), 2 * size
            case 9 if g.opset > 9:
                self.y, shape[axis] = g.Slice(y, ints(0), ints(1), ints(axis)), 1
            case 10:
                self.shape = [shape[a] for a in self.random.permutation(len(shape))]
                self.y = g.Reshape(y, self.sizes(self.shape))
            case 11 if axis and "n" not in shape[axis - 1 : axis + 1]:
                shape[axis - 1 : axis + 1] = [shape[axis - 1] * size]
                self.y = g.Reshape(y, self.sizes(shape))


def random_chain(seed):
    g = Graph((9, 11, 13, 17)[seed % 4], seed=seed, x=OPEN)
    chain = Chain(g)
    for _ in range(8):
        chain.grow()
    scale = g.ReduceMean(g.MatMul("x", g.normal(8, 8)), keepdims=0)
    return g.model(g.info(g.Mul(chain.y, scale), [None] * len(chain.shape)))


@pytest.mark.parametrize("seed", range(120))
def test_random_work_on_repeated_constants(seed):
    """Unverified, so that a fault would show here, and at batches that verification never runs."""
    model = random_chain(seed)
    result, _ = convpack.rewrite(model, verify=False)
    for batch in (1, 3, 4):
        feeds = random_feeds(model, x=(batch, 6, 8))
        expected = stock_session(model).run(None, feeds)
        assert_close(stock_session(result).run(None, feeds), expected, 1e-4)
