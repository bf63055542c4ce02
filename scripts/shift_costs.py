"""Time each shift-conv of TSM ResNet-50 and ShiftNet beside the 1x1 convolution of its shape.

python scripts/shift_costs.py PATH_OF_TIME_KERNELS
"""

import itertools
import statistics
import subprocess
import sys

# Channels, image size and filters. ShiftNet's channels are as the rewriter pads them.
TSM = [(64, 56, 64), (256, 56, 64), (256, 56, 128), (512, 28, 128), (512, 28, 256)]
TSM += [(1024, 14, 256), (1024, 14, 512), (2048, 7, 512)]
SHIFTNET = [(224, 56, 64), (432, 28, 128), (800, 14, 256), (1584, 7, 512)]


def chosen_time(line: str) -> float:
    """Of the candidate that the cost model picks."""
    candidates = [part.split() for part in line.split("|")[1:]]
    return float(min(candidates, key=lambda candidate: float(candidate[2]))[1])


def main(program: str) -> None:
    layers = [
        (f"from={n},{c},{s},{s} to={f},{s},{s}", "shift=8,8") for n in (8, 64) for c, s, f in TSM
    ]
    for n, (c, s, f), step in itertools.product((1, 64), SHIFTNET, (1, 2)):
        shapes = f"from={n},{c},{s * step},{s * step} to={f},{s},{s}"
        layers.append((f"{shapes} strides={step},{step} residual", "shift=1,8"))
    problems = "".join(f"fp16 {layer}\nfp16 {layer} {kind}\n" for layer, kind in layers)
    run = subprocess.run([program], input=problems, stdout=subprocess.PIPE, text=True, check=True)
    times = [chosen_time(line) for line in run.stdout.splitlines()]
    ratios = []
    for (layer, kind), plain, shifted in zip(layers, times[::2], times[1::2], strict=True):
        ratios.append(shifted / plain)
        print(f"{kind} {layer}: {plain:.1f} us, shifted {shifted:.1f} us, {ratios[-1]:.3f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, largest {max(ratios):.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
