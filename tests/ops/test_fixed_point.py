"""16-bit fixed point."""

import pytest
import torch
from torch.nn import functional

from convpack import ops
from support.direct import check_fixed_conv


def fixed(values, device, scale=1.0, peak=None):
    return ops.Fixed(values.to(device, torch.int16), scale, peak)


@pytest.mark.parametrize("fill", [None, -32768, 32767])
def test_convolution_in_all_directions(device, fill):
    check_fixed_conv(device, (2, 19, 7, 6), 24, 3, fill, padding=1)
    check_fixed_conv(device, (3, 8, 7, 6), 5, 1, fill, stride=2)
    check_fixed_conv(device, (2, 6, 7, 6), 6, 3, fill, stride=2, groups=6)
    check_fixed_conv(device, (1, 4, 3, 4, 5), 6, 2, fill, upsampling=2, groups=2)


@pytest.mark.parametrize("transposed", [False, True])
def test_sums_are_exact_far_beyond_32_bits(device, transposed):
    """The second half of the depth takes the first away again, but for one small product each."""
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(low, 32768, (n, 40000), generator=generator)
        for low, n in ((30000, 9), (-32767, 11))
    )
    b[0], a[0] = 32767, -32768
    a = torch.cat([a, a, torch.arange(-4, 5)[:, None]], 1)
    b = torch.cat([b, -b, torch.arange(11)[:, None] * 701], 1)
    left = a.T.contiguous() if transposed else a
    out = ops.matmul(
        fixed(left, device),
        fixed(b, device),
        transpose_a=transposed,
        transpose_b=True,
        out=fixed(torch.zeros(9, 11), device),
    )
    assert torch.equal(out.values.cpu().long(), a @ b.T)


def test_ties_go_to_even_and_the_ends_saturate(device):
    x = fixed(torch.tensor([1, 3, -1, -3, 5, 32767, -32768]), device)
    halved = ops.add(x, None, out=fixed(torch.zeros(7), device, 2.0))
    assert halved.values.tolist() == [0, 2, 0, -2, 2, 16384, -16384]
    product = ops.matmul(
        ops.Fixed(x.values[:, None], 1.0),
        fixed(torch.ones(1, 1), device),
        out=fixed(torch.zeros(7, 1), device, 2.0),
    )
    assert product.values.flatten().tolist() == halved.values.tolist()
    doubled = ops.add(x, x, out=fixed(torch.zeros(7), device, peak=torch.zeros(1, device=device)))
    assert (
        doubled.values.tolist() == [2, 6, -2, -6, 10, 32767, -32768]
        and doubled.peak.item() == 65536
    )


def test_pools_and_lookups_change_the_scale(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-32768, 32768, (2, 3, 4, 6), generator=generator).double()
    rows, indices = x.view(-1, 6), torch.randint(0, 5, (24,), generator=generator)
    for call, values, exact in [
        (lambda x, out: ops.pool(x, 2, out=out), x, functional.max_pool2d(x, 2)),
        (
            lambda x, out: ops.pool(x, 2, reduction="average", out=out),
            x,
            functional.avg_pool2d(x, 2),
        ),
        (lambda x, out: ops.embedding(x, indices.to(device), out=out), rows, rows[indices]),
        (
            lambda x, out: ops.embedding_gradient(x, indices.to(device), 5, out=out),
            rows,
            torch.zeros(5, 6).double().index_add(0, indices, rows),
        ),
    ]:
        out = call(
            fixed(values, device, 0.25),
            fixed(exact * 0, device, 0.5, torch.ones(1, device=device) * 1e9),
        )
        assert torch.equal(out.values.cpu().double(), (exact / 2).round().clamp(-32768, 32767))
        assert out.peak.item() == exact.abs().max() / 4


def test_the_next_scale():
    assert ops.next_scale([0.99]) == 2.0**-14
    assert ops.next_scale([0.99], headroom=1) == 2.0**-15
    assert ops.next_scale([1, 3]) == 2.0**-11  # Twice 3 + 3 * 1 is under 16.
    assert ops.next_scale([0]) == 2.0**-40
    for peaks in ([], [float("nan")], [-1]):
        with pytest.raises(ValueError, match="'peaks'"):
            ops.next_scale(peaks)
