"""Sums of convolutions of one tensor, which the planner joins into one."""

import pytest

from support.regions import Region


def random_sum(region):
    """Some of these cannot be joined: a window lies outside the others, or a term is not linear."""

    def pick(*choices):
        return choices[region.random.integers(len(choices))]

    def row():
        return pick(region.constant(filters, 1, 1, scale=0.7), 0.3, -2)

    channels = pick(3, 8, 20, 32)
    x = region.input(pick(1, 2), channels, pick(1, 6, 9), pick(4, 7))
    x = pick(lambda: x, lambda: region.conv(x, channels, 1, "relu %0"))()
    filters, stride = channels * pick(1, 1, 1, 2), pick(1, 1, 1, 2)
    group = pick(1, 1, channels, 1 + (channels % 2 == 0))
    terms, last = [x] * (filters == channels and stride == 1), None
    for _ in range(pick(2, 2, 3, 4)):
        program = pick("", f"affine %0 {row()} {row()}", f"div %0 {pick(3, -0.5)}", "neg %0")
        if last:
            program = pick(f"add %0 {last}", f"sub {last} %0", f"mul {row()} %0 | add {last} %1")
        program = "tanh %0" if region.random.random() < 0.05 else program
        window = pick(1, 1, 3, 3, 5), program, stride, pick(*[group] * 9, 1), pick(1, 1, 1, 2)
        last = region.conv(x, filters, *window)
        if terms and pick(0, 1):
            last = region.map(f"affine {pick(*terms)} {row()} 1 | sub {last} %1", last.shape)
        terms += [last] * (region.random.random() < 0.2)
    other = region.input(*last.shape)
    endings = "copy {}", "relu {}", f"add {{}} {other} | gelu %1 0.7", f"relu {{}} | add %1 {last}"
    y = region.map(pick(*endings).format(last), last.shape)
    if region.random.random() < 0.1:
        region.output(pick(last, *terms))
    return pick(lambda: y, lambda: region.conv(y, 8), lambda: region.pool(y, stride=2))()


@pytest.mark.parametrize("seed", range(60))
def test_a_random_sum_keeps_its_result(device, seed):
    region = Region(["f32", "f16", "bf16"][seed % 3], seed)
    region.output(random_sum(region)).check(device)


def test_a_difference_of_branches_and_its_residual_are_one_layer(device):
    """As FastViT mixes its tokens."""
    region = Region()
    x = region.conv(region.input(2, 8, 6, 7), 24)
    mixed = region.depthwise(x, 1, f"add %0 {region.depthwise(x)}")
    y = region.map(f"affine {x} {region.constant(24, 1, 1)} 1 | sub {mixed} %1", x.shape)
    y = region.map(f"mul {y} {region.constant(24, 1, 1)} | add {x} %1", x.shape)
    region.output(region.conv(y, 8, 3))
    assert region.kinds()[1:] == ["convolution"] * 3
    region.check(device)


@pytest.mark.parametrize(("factor", "launches"), [(1e-5, 1), (100, 1), (1000, 2)])
def test_a_branch_that_would_drown_the_others_stays_apart(device, factor, launches):
    region = Region()
    x = region.input(2, 16, 6, 7)
    region.output(region.conv(x, 16, 1, f"mul %0 {factor} | add %1 {region.conv(x, 16, 3)}"))
    assert region.kinds().count("convolution") == launches
    region.check(device)
