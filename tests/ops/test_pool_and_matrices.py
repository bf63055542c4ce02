"""Pools, the matrix product, the sum and the lookup."""

import itertools

import pytest
import torch
from torch.nn import functional

from convpack import ops
from support.direct import Bench, with_gradients


@pytest.mark.parametrize(
    ("reduction", "count_padding"), [("max", True), ("average", True), ("average", False)]
)
def test_pools(bench, reduction, count_padding):
    for shape, size, stride, padding in [
        ((2, 8, 9, 7), 3, 2, 1),
        ((1, 3, 6, 7), (2, 3), (3, 1), 0),
        ((2, 5, 4, 5, 3), 3, (1, 2, 2), 1),
        ((3, 2, 11), 4, None, 2),
        ((2, 16, 5, 5), 5, 1, 0),
    ]:
        x, axes = bench.normal(*shape).round(), len(shape) - 2  # Whole numbers give equal maxima.
        pool = getattr(functional, f"{'max' if reduction == 'max' else 'avg'}_pool{axes}d")
        extra = {} if reduction == "max" else {"count_include_pad": count_padding}
        y = pool(x.requires_grad_(), size, stride or size, padding, **extra)
        dy = bench.normal(*y.shape)
        dx, magnitude = (
            torch.autograd.grad(y, x, terms, retain_graph=True)[0] for terms in (dy, dy.abs())
        )
        options = {
            "reduction": reduction,
            "stride": stride,
            "padding": padding,
            "count_padding": count_padding,
            "layout": bench.layout,
        }
        got = ops.pool(bench.image(x), size, out=bench.poisoned(*y.shape), **options)
        bench.expect(bench.oracle(got), y, x.detach().abs().max(), f"y of {shape}")
        got = ops.pool_gradient(
            bench.image(x), bench.image(dy), size, out=bench.poisoned(*shape), **options
        )
        bench.expect(bench.oracle(got), dx, magnitude, f"dx of {shape}")


@pytest.mark.parametrize("columns", [8, 8192, 8200])
def test_a_product_with_no_factor_at_any_width(device, columns):
    """The GPU keeps a table ready for those up to a limit."""
    a, b = (torch.randint(-9, 9, shape).float() for shape in ((3, 8), (8, columns)))
    assert torch.equal(ops.matmul(a.to(device), b.to(device)).cpu(), a @ b)


def test_matrix_products(device, arithmetic):
    bench = Bench(device, arithmetic)
    sizes = [(1, 1, 1), (19, 111, 5), (72, 40, 136), (5, 3, 4), (3, 0, 2), (0, 4, 2), (2, 4, 0)]
    for (rows, depth, columns), turn_a, turn_b in itertools.product(
        sizes, (False, True), (False, True)
    ):
        a, b, c = (
            bench.normal(rows, depth),
            bench.normal(depth, columns),
            bench.normal(rows, columns),
        )
        operands = [
            bench.plain(m.T if turn else m).contiguous() for m, turn in ((a, turn_a), (b, turn_b))
        ]
        got = ops.matmul(
            *operands,
            transpose_a=turn_a,
            transpose_b=turn_b,
            alpha=0.5,
            beta=2,
            out=bench.plain(c),
            tf32=arithmetic == "tf32",
        )
        bench.expect(
            got,
            0.5 * a @ b + 2 * c,
            a.abs() @ b.abs() + 2 * c.abs(),
            (rows, depth, columns, turn_a, turn_b),
        )


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4, 5, 2), (0, 3)])
def test_sums(device, arithmetic, shape):
    bench = Bench(device, arithmetic)
    x, y = bench.normal(*shape), bench.normal(*shape)
    given = bench.plain(x)
    bench.expect(ops.add(given, None, alpha=3), 3 * x, 0, "x alone")
    assert ops.add(given, bench.plain(y), alpha=0.5, beta=-2, out=given) is given
    bench.expect(given, 0.5 * x - 2 * y, 0, "in place")


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(4, 1500), (1,), (0, 2)])
def test_lookup(device, arithmetic, index_type, shape):
    bench = Bench(device, arithmetic)
    table = bench.normal(32, 19)
    indices = torch.randint(-2, 35, shape, generator=torch.Generator().manual_seed(0))
    inside = ((indices >= 0) & (indices < 32))[..., None]
    dy, wanted, magnitudes = with_gradients(
        lambda table, one: one * functional.embedding(indices.clamp(0, 31), table) * inside,
        table,
        torch.ones(()),
        bench.normal,
    )
    given = indices.to(device, index_type)
    assert torch.equal(ops.embedding(bench.plain(table), given).cpu().double(), wanted[0])
    first, second = (ops.embedding_gradient(bench.plain(dy), given, 32) for _ in range(2))
    bench.expect(first, wanted[1], magnitudes[1], "the gradient")
    assert torch.equal(first, second)
