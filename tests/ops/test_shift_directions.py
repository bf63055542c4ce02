"""Shift-conv and its gradients."""

import pytest
import torch

from convpack import ops
from support.direct import check_shift_conv


@pytest.mark.parametrize("border", ["zero", "keep", "wrap", "ring"])
def test_borders(bench, border):
    aligned = [(8, 0, -1, 0), (16, 0, 0, 2), (8, 1, 0, 0), (8, 0, 0, 0)]
    ragged = [(1 + i % 3, i % 3 - 1, i % 5 - 2, i % 2) for i in range(10)]
    for stride in [(1, 1), (2, 3)]:
        check_shift_conv(bench, (6, 40, 7, 8), 24, aligned, stride=stride, border=border, frames=3)
        check_shift_conv(bench, (4, 19, 9, 7), 5, ragged, stride=stride, border=border, frames=2)
    check_shift_conv(bench, (1, 8, 2, 1), 8, [(3, 2, 5, -3), (5, 0, -2, 0)], border=border)
    check_shift_conv(bench, (0, 40, 3, 3), 8, aligned, border=border)


@pytest.mark.parametrize("taps", [(), (1, 1)])
def test_the_weight_gradient_takes_either_shape(device, taps):
    x, dy = torch.randn(2, 8, 3, 3, device=device), torch.randn(2, 5, 3, 3, device=device)
    dw = torch.empty(5, 8, *taps, device=device)
    ops.shift_conv_weight_gradient(x, dy, ops.Shift([(8, 0, 0, 0)]), out=dw)
    torch.testing.assert_close(dw.view(5, 8), torch.einsum("nfhw,nchw->fc", dy, x))
