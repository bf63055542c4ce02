"""Batch norm in training, and its gradient."""

import pytest
import torch
from torch.nn import functional

from convpack import ops
from support.direct import Bench

ACTIVATIONS = {"identity": torch.clone, "relu": functional.relu, "hard_swish": functional.hardswish}


def check(bench, shape, activation="identity", mean=0.0, arrange=lambda image: image):
    x, dy = bench.normal(*shape, mean=mean).requires_grad_(), bench.normal(*shape)
    gamma, beta = (bench.normal(shape[1]).requires_grad_() for _ in range(2))
    axes, per_channel = [0, *range(2, len(shape))], (-1, *[1] * (len(shape) - 2))
    variance, means = (value.detach() for value in torch.var_mean(x, axes, correction=0))
    # PyTorch's own batch_norm loses digits where the mean is large.
    centred = x - x.mean(axes, keepdim=True)
    normal = centred * (centred.square().mean(axes, keepdim=True) + 1e-3).rsqrt()
    inner = normal * gamma.view(per_channel) + beta.view(per_channel)
    y = ACTIVATIONS[activation](inner)
    # A last bit decides which slope an input gets at a kink, so those get no gradient.
    dy *= (inner.detach()[..., None] - torch.tensor([-3, 0, 3])).abs().amin(-1) > 1e-3
    gradients = torch.autograd.grad(y, (x, gamma, beta), dy)

    options = {"epsilon": 1e-3, "activation": activation, "layout": bench.layout}
    given, affine = arrange(bench.image(x)), (bench.plain(gamma), bench.plain(beta))
    got = ops.batch_norm(given, *affine, out=bench.poisoned(*shape), **options)
    back = ops.batch_norm_gradient(
        given, bench.image(dy), *affine, *got[1:], out=bench.poisoned(*shape), **options
    )
    # The mean is rounded once, to the statistics' type: a 32nd of what a sum may lose.
    inverse, fine = (variance + 1e-3).rsqrt(), min(bench.rounding, 2.0**-24)
    spread = normal.detach().abs() + 1 + (means.abs() * inverse / 32).view(per_channel)
    scale, mean_of = (
        gamma.detach().abs().view(per_channel),
        lambda terms: terms.mean(axes, keepdim=True),
    )
    # Sums of squares are in fp64, which only a result in fp64 can show.
    squares = means**2 / 8 * (bench.arithmetic == "fp64")
    bench.expect(got[1], means, variance.sqrt() + (8 * squares).sqrt(), f"mean of {shape}", fine)
    bench.expect(got[2], variance, 4 * variance + 2 * squares, f"variance of {shape}", fine)
    spread = spread * (1 + (squares * inverse**2).view(per_channel))
    terms = 2 * dy.abs() * spread * (1 + scale)
    bench.expect(
        bench.oracle(got[0]),
        y,
        2 * (spread * scale + beta.detach().abs().view(per_channel)),
        f"y of {shape}",
    )
    bench.expect(
        bench.oracle(back[0]),
        gradients[0],
        scale * inverse.view(per_channel) * (terms + spread * mean_of(terms)),
        f"dx of {shape}",
    )
    bench.expect(back[1], gradients[1], terms.sum(axes), f"dgamma of {shape}", fine)
    bench.expect(back[2], gradients[2], terms.sum(axes), f"dbeta of {shape}", fine)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_awkward_sizes(bench, activation):
    for shape in [
        (3, 1, 5, 7),
        (5, 19, 7, 7),
        (4, 12, 14, 14),
        (8, 144, 4, 6),
        (1, 8, 3, 4, 5),
        (37, 24),
        (2, 3, 1),
    ]:
        check(bench, shape, activation)


def test_a_mean_of_a_thousand_times_the_spread(bench):
    check(bench, (16, 8, 24, 24), mean=1000)


def test_operands_with_gaps_and_other_layouts(bench):
    check(
        bench,
        (3, 8, 5, 6),
        arrange=lambda image: torch.cat([image, image], 2)[:, :, : image.shape[2]],
    )
    check(bench, (3, 8, 5, 6), arrange=lambda image: image.mT.contiguous().mT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (32, 40, 56, 56),
        (61, 200, 7, 7),
        (50, 268, 14, 14),
        (90, 35, 13, 13),
        (7, 8, 300, 300),
        (2, 50, 131, 131),
    ],
)
def test_many_blocks(layout, shape):
    """Blocks alone and in clusters, with one round of loads and with several."""
    check(Bench("cuda", "fp16", layout), shape, "relu", mean=3)


def test_given_sums_replace_the_statistics(device):
    x, ones = torch.randn(4, 8, 5, 5, device=device), torch.ones(8, device=device)
    _, mean, variance = ops.batch_norm(x, ones, ones, sums=ops.channel_sums(2 * x + 1))
    torch.testing.assert_close((variance, mean), torch.var_mean(2 * x + 1, (0, 2, 3), correction=0))


def test_an_overflow_stays_visible(device):
    x, ones = torch.randn(4, 2, 5, 5, device=device), torch.ones(2, device=device)
    x[0, 0, 0, 0] = torch.inf
    y = ops.batch_norm(x, ones, ones, activation="relu")[0]
    assert y[:, 0].isnan().all() and y[:, 1].isfinite().all()
