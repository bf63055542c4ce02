"""Every generated instance that no node can reach, with part tiles on every side."""

import pytest

from support.direct import Bench, check_conv, check_fixed_conv, check_shift_conv
from support.instances import generator, is_run_by_nodes, skip_unless_usable

CASES = {
    "pointwise": [
        ((3, 328, 9, 11), 264, 1, {}),
        ((2, 144, 13, 7), 16, 1, {"stride": 2, "groups": 2}),
    ],
    "window": [
        ((3, 72, 19, 11), 264, 3, {"padding": 1}),
        ((2, 144, 9, 7), 16, (2, 4), {"groups": 2, "dilation": 2}),
    ],
    "pairs": [((3, 3, 29, 31), 72, 7, {"stride": 2, "padding": 3}), ((1, 4, 9, 9), 8, 9, {})],
    "volume": [
        ((2, 24, 5, 6, 7), 136, 3, {"padding": 1, "stride": (2, 1, 1)}),
        ((1, 8, 3, 4), 8, 3, {"upsampling": 2}),
    ],
}
# The last has more steps than any block has stages.
CASES["tma"] = [
    *CASES["pointwise"],
    *CASES["window"],
    CASES["volume"][0],
    ((80, 8, 33, 32), 8, 1, {}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "instance",
    [each for each in generator.instances() if not is_run_by_nodes(each)],
    ids=lambda each: f"{each.type}-{each.kernel}",
)
def test_instance(instance, monkeypatch, capfd):
    skip_unless_usable(instance)
    monkeypatch.setenv("CONVPACK_PREFER_KERNEL", instance.kernel)
    monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
    directions = ["dw" if instance.direction == "weights" else "y"]
    if instance.path == "shift":
        runs = [(24, i % 3 - 1, i % 5 - 2, i % 2) for i in range(13)]
        check_shift_conv(
            Bench("cuda", instance.type), (4, 312, 9, 7), 136, runs, directions, frames=2
        )
    for *sizes, window in CASES.get(instance.path, ()):
        if instance.type == "int16":
            check_fixed_conv("cuda", *sizes, directions=directions, **window)
        else:
            check_conv(Bench("cuda", instance.type), *sizes, directions, **window)
    lines = [line for line in capfd.readouterr().err.splitlines() if "convpack: " in line]
    assert {line.split()[-1] for line in lines} == {instance.kernel}
