"""Time each shift-conv of TSM ResNet-50 and ShiftNet beside the 1x1 convolution of its shape.

python scripts/shift_costs.py PATH_OF_TIME_KERNELS
"""

import itertools
import statistics
import subprocess
import sys

# Channels, image size and filters.
TSM = [(64, 56, 64), (256, 56, 64), (256, 56, 128), (512, 28, 128), (512, 28, 256)]
TSM += [(1024, 14, 256), (1024, 14, 512), (2048, 7, 512)]
SHIFTNET = [(192, 56, 64), (384, 28, 128), (768, 14, 256), (1536, 7, 512)]


def grid_shift(channels: int) -> tuple[int, ...]:
    """ShiftNet's nine groups, as the planner pads them."""
    edges = [channels * group // 9 for group in range(10)]
    lengths = [-(-(end - start) // 8) * 8 for start, end in itertools.pairwise(edges)]
    lengths[-1] += -sum(lengths) % 16
    return tuple(n for i, length in enumerate(lengths) for n in (length, 0, i // 3 - 1, i % 3 - 1))


def layer(
    batch: int, size: int, filters: int, stride: int, frames: int, shifts: tuple[int, ...]
) -> tuple[str, str]:
    """The problem of the plain 1x1, and what the shift adds to it."""
    source = f"from={batch},{sum(shifts[::4])},{size * stride},{size * stride}"
    plain = f"fp16 {source} to={filters},{size},{size} strides={stride},{stride}"
    return plain + " residual" * (
        frames == 1
    ), f"shift={frames},8 runs={','.join(map(str, shifts))}"


def chosen_time(line: str) -> float:
    """Of the candidate that the cost model picks."""
    candidates = [part.split() for part in line.split("|")[1:]]
    return float(min(candidates, key=lambda candidate: float(candidate[2]))[1])


def main(program: str) -> None:
    layers = [
        layer(n, size, filters, 1, 8, (c // 8, 1, 0, 0, c // 8, -1, 0, 0, c - c // 4, 0, 0, 0))
        for n, (c, size, filters) in itertools.product((8, 64), TSM)
    ]
    layers += [
        layer(n, size, filters, stride, 1, grid_shift(c))
        for n, (c, size, filters), stride in itertools.product((1, 64), SHIFTNET, (1, 2))
    ]
    problems = "".join(f"{plain}\n{plain} {shift}\n" for plain, shift in layers)
    run = subprocess.run([program], input=problems, stdout=subprocess.PIPE, text=True, check=True)
    times = [chosen_time(line) for line in run.stdout.splitlines()]
    ratios = []
    for (problem, _), plain, shifted in zip(layers, times[::2], times[1::2], strict=True):
        ratios.append(shifted / plain)
        print(f"{problem}: {plain:.1f} us, shifted {shifted:.1f} us, {ratios[-1]:.3f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, largest {max(ratios):.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
