"""Convolution and its gradients."""

import pytest
import torch

from convpack import ops
from support.direct import Bench, check_conv, reference_conv, with_gradients


def test_awkward_channels(bench):
    for channels, filters, groups in [
        (1, 1, 1),
        (3, 19, 1),
        (19, 3, 1),
        (24, 40, 1),
        (12, 18, 2),
        (32, 32, 8),
        (19, 19, 19),
        (16, 16, 16),
        (3, 6, 3),
        (6, 3, 3),
    ]:
        check_conv(bench, (3, channels, 5, 7), filters, 3, padding=1, groups=groups)
        check_conv(bench, (1, channels, 6, 5), filters, 3, stride=2, groups=groups)


@pytest.mark.parametrize("groups", [1, 8])
def test_windows(bench, groups):
    for size, window in [
        (1, {}),
        (1, {"stride": 2}),
        (1, {"padding": [(0, 2), (1, 0)]}),
        ((4, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": [(0, 3), 1]}),
        (3, {"stride": 2, "dilation": 2, "padding": 4}),
        (5, {"stride": 2, "padding": 2}),
        (7, {"padding": 3}),
        (2, {"stride": (13, 1)}),
        (3, {"upsampling": (2, 3), "padding": 1}),
        (3, {"upsampling": 2, "stride": (3, 1)}),
    ]:
        check_conv(bench, (2, 8, 9, 10), 8, size, groups=groups, **window)
    check_conv(bench, (2, 8, 31), 16, 5, stride=3, padding=2, groups=groups)


def test_three_dimensions(bench):
    for channels, filters, groups in [(3, 8, 1), (8, 5, 1), (10, 10, 10), (16, 16, 2)]:
        shape = (2, channels, 4, 5, 3)
        check_conv(bench, shape, filters, 3, padding=1, groups=groups)
        check_conv(
            bench,
            shape,
            filters,
            (3, 1, 2),
            stride=(2, 1, 2),
            dilation=(1, 1, 2),
            padding=[(2, 0), 0, 1],
            groups=groups,
        )
        check_conv(bench, shape, filters, 2, upsampling=(2, 1, 3), stride=(3, 2, 1), groups=groups)
    check_conv(bench, (1, 8, 1, 1, 1), 8, 3, padding=1)
    check_conv(bench, (1, 8, 3, 1, 4), 8, 1)


def test_an_empty_batch(bench):
    check_conv(bench, (0, 8, 5, 5), 16, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "tf32"])
def test_layers_of_real_sizes(arithmetic):
    bench = Bench("cuda", arithmetic)
    check_conv(bench, (3, 3, 75, 67), 64, 7, stride=2, padding=3)
    check_conv(bench, (5, 136, 27, 30), 200, 3, stride=2, padding=1)
    check_conv(bench, (9, 264, 14, 14), 72, 1, stride=2)
    check_conv(bench, (7, 144, 29, 28), 144, 3, padding=1, groups=144)
    check_conv(bench, (2, 72, 6, 13, 11), 80, 3, padding=1, stride=(1, 2, 1))
    check_conv(Bench("cuda", arithmetic, "NCHW"), (4, 111, 23, 25), 77, 3, padding=1)
    check_conv(Bench("cuda", arithmetic, "CHWN"), (67, 72, 6, 5), 72, 1)


@pytest.mark.parametrize(("channels", "size", "stride"), [(16, 3, 1), (5, 3, 2), (8, 1, 2)])
def test_results_accumulate(bench, channels, size, stride):
    x, weights = bench.normal(2, channels, 7, 6), bench.normal(channels, channels, size, size)
    dy, wanted, magnitudes = with_gradients(
        lambda x, w: reference_conv(x, w, stride), x, weights, bench.normal
    )
    options = {"alpha": 0.375, "beta": -1.25, "stride": stride, **bench.options}
    calls = [
        (ops.conv, bench.image(x), bench.plain(weights)),
        (ops.conv_input_gradient, bench.image(dy), bench.plain(weights), x.shape[2:]),
        (ops.conv_weight_gradient, bench.image(x), bench.image(dy), size),
    ]
    for (function, *arguments), sums, magnitude in zip(calls, wanted, magnitudes, strict=True):
        before, is_image = bench.normal(*sums.shape), function is not ops.conv_weight_gradient
        addend = bench.image(before) if is_image else bench.plain(before)
        for got in (
            function(*arguments, addend=addend, **options),
            function(*arguments, out=addend, **options),
        ):
            bench.expect(
                bench.oracle(got) if is_image else got,
                0.375 * sums - 1.25 * before,
                magnitude + before.abs(),
                function.__name__,
            )


@pytest.mark.parametrize(("filters", "stride"), [(24, 1), (72, 1), (19, 1), (16, 2)])
def test_sums_are_those_of_the_stored_result(bench, filters, stride):
    """The bias is a thousand times the spread."""
    x, weights = (
        bench.normal(3, filters, 7, 9),
        bench.plain(bench.normal(filters, filters, 1, 1, scale=filters**-0.5)),
    )
    sums = torch.empty((2, 2, filters), dtype=torch.float64, device=bench.device)
    options = {"stride": stride, **bench.options}
    y = ops.conv(
        bench.image(x),
        weights,
        bench.plain(bench.normal(filters, mean=1000)),
        sums=sums[0],
        **options,
    )
    dx = ops.conv_input_gradient(y, weights, (7, 9), sums=sums[1], **options)
    for result, (first, second) in zip(map(bench.oracle, (y, dx)), sums.cpu(), strict=True):
        count = result[:, 0].numel()
        variance, mean = torch.var_mean(result, (0, 2, 3), correction=0)
        torch.testing.assert_close(
            first / count, mean, rtol=2e-7, atol=1e-6 * variance.sqrt().max()
        )
        torch.testing.assert_close(
            second / count - (first / count) ** 2, variance, rtol=1e-4, atol=1e-9
        )


@pytest.mark.gpu
def test_gradients_and_sums_repeat_bit_for_bit(arithmetic):
    bench = Bench("cuda", arithmetic)
    x, dy = bench.image(bench.normal(16, 72, 28, 28)), bench.image(bench.normal(16, 80, 28, 28))
    runs = []
    for _ in range(5):
        sums = torch.empty((2, 72), dtype=torch.float64, device="cuda")
        dw = ops.conv_weight_gradient(x, dy, 3, padding=1, alpha=0.01, **bench.options)
        runs.append(
            (dw, ops.conv_input_gradient(dy, dw, 28, padding=1, sums=sums, **bench.options), sums)
        )
    assert all(torch.equal(*pair) for run in runs for pair in zip(runs[0], run, strict=True))


def test_a_weight_gradient_in_fp32_keeps_the_sums_digits(device):
    bench = Bench(device, "fp16")
    x, weights = bench.normal(2, 8, 9, 9), bench.normal(8, 8, 3, 3)
    dy, wanted, magnitudes = with_gradients(reference_conv, x, weights, bench.normal)
    dw = ops.conv_weight_gradient(
        bench.image(x), bench.image(dy), 3, layout="NHWC", out=weights.to(device, torch.float32)
    )
    bench.expect(dw, wanted[2], magnitudes[2], "dw", rounding=2.0**-24)
