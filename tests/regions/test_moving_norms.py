"""Layer norms that cut images into windows, put them together again, and add."""

import pytest

from support.regions import Region

TYPES = ["f32", "f16", "bf16"]


def window_block(region, x, size, shift):
    n, h, w, c = x.shape
    y = region.norm(x, [3], f"affine %0 {region.constant(c)} {region.constant(c)}")
    y = region.roll(y, 0, -shift, -shift, 0) if shift else y
    y = region.unwindowed(region.matmul(region.windows(y, size), c), n, h, w)
    if shift:
        y = region.roll(y, 0, shift, shift, 0, program=f"add %0 {x}")
    else:
        y = region.map(f"add {x} {y}", x.shape)
    tokens = region.reshape(y, n, -1, c)
    return region.reshape(region.matmul(region.norm(tokens, [2]), c, f"add %0 {tokens}"), *x.shape)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 14, 21, 96), 7), ((1, 8, 4, 520), 4), ((3, 4, 6, 8), 2)]
)
def test_a_window_block_has_no_copies(device, monkeypatch, dtype, shape, size):
    monkeypatch.setenv("CONVPACK_WITHOUT", "layer_norm_in_loads")
    region = Region(dtype)
    x = region.input(*shape)
    region.output(window_block(region, window_block(region, x, size, 0), size, size // 2))
    kinds = region.kinds()[1:-1] if dtype == "bf16" else region.kinds()
    assert kinds == ["standardize", "convolution"] * 4
    region.check(device)


def test_a_norm_after_the_windows_keeps_its_residual(device):
    region = Region()
    x = region.input(2, 6, 9, 16)
    y = region.unwindowed(region.matmul(region.input(12, 9, 16), 16), 2, 6, 9)
    region.output(region.norm(region.roll(y, 0, 1, -20, 0), [3], f"add %0 {x}"))
    assert region.kinds().count("resample") == 0
    region.check(device)


def moved_at_random(region, x):
    """Most moves keep the rows whole."""
    random = region.random
    for _ in range(random.integers(6)):
        kind, breaks_rows = random.integers(3), random.random() < 0.1
        axes = len(x.shape) - (not breaks_rows)
        if kind == 0:
            x = region.transpose(x, *random.permutation(axes), *range(axes, len(x.shape)))
        elif kind == 1:
            shifts = [*random.integers(-7, 8, axes), *[0] * (len(x.shape) - axes)]
            x = region.roll(x, *shifts)
        else:
            first, second = random.choice([1, 2, 3], 2, replace=False)
            x = region.reshape(x, first, -1, second, *random.permutation([16, 1]))
    return region.reshape(x, 6, 6, 16)


@pytest.mark.parametrize("seed", range(120))
def test_any_moves_around_a_norm(device, seed):
    region = Region(TYPES[seed % 2], seed)
    chance = region.random.random
    first, second = region.input(6, 6, 16), region.input(6, 6, 16)
    x = moved_at_random(region, first)
    if chance() < 0.3:
        x = region.roll(x, 1, 2, int(chance() < 0.2), program=f"add %0 {second}")
    elif chance() < 0.6:
        x = region.map(f"add {moved_at_random(region, second)} {x}", x.shape)
    normed = region.norm(x, [2], f"add %0 {second}" if chance() < 0.2 else "relu %0")
    region.output(moved_at_random(region, normed), *(y for y in (x, normed) if chance() < 0.3))
    region.check(device)
