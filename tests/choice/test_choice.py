"""The cost model and the tuning file, for GPUs that need not be there."""

import dataclasses
import itertools
import math
import subprocess

import pytest

from convpack._bench import tuning
from support.instances import ROOT, generator
from support.native import compile_cxx, compile_objects

H100, A100, RTX_4090, B200 = (90, 132, 227), (80, 108, 163), (80, 128, 99), (100, 148, 227)
T4 = (75, 40, 64)

LARGE = "fp16 from=64,256,14,14 to=256,14,14 window=3,3 pads=1,1,1,1"
DEEP = "fp16 from=1,512,7,7 to=512,7,7 window=3,3 pads=1,1,1,1"
STEM = "fp16 from_planes=8,3,224,224 to=64,56,56 window=7,7 strides=2,2 pads=3,3,3,3 pool=3,2"
GROUPED = "fp16 from=32,128,56,56 to=128,56,56 groups=16 window=3,3 pads=1,1,1,1"
WIDE_FILTER = "bf16 from=16,128,56,56 to=128,56,56 groups=128 window=31,31 pads=15,15,15,15"
PROBLEMS = [
    *(LARGE, DEEP, STEM, GROUPED, WIDE_FILTER),
    "fp32 from=2,19,9,9 to_planes=111,9,9 post_affine",
    "tf32 from=2,64,9,9 to=64,5,5 window=3,3 dilations=2,2",
    "fp16 from=8,512,28,28 to=128,28,28 shift=8,64",
    "fp16 from=8,96,28,28 to=128,28,28 norm=2,64",
    "fp16 from=8,192,28,28 to=256,28,28 join=2,64",
    "bf16 from=8,96,28,28 to=24,28,28 gate",
    # The most that the merged operators' contracts allow.
    "fp16 from=1,192,999,999 to=32,500,500 groups=4096 window=5,5 strides=2,2 expand project",
    "fp16 from_planes=1,4,4096,4096 to=512,256,256 window=8,8 strides=4,4 pool=4,4",
]


@dataclasses.dataclass
class Choice:
    kernel: str
    problem: str
    tactics: dict
    costs: list


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, kernels = tmp_path_factory.mktemp("choose"), ROOT / "kernels"
    sources = [
        *kernels.glob("plan/choice/*.cc"),
        *kernels.glob("families/*/*layout.cc"),
        kernels / "families/depthwise/tiled.cc",
        kernels / "families/gemm_sm80/shift_runs.cc",
        ROOT / "tests/choice/choose.cc",
    ]
    compile_cxx(*compile_objects(sources, folder), "-o", folder / "choose")
    return folder / "choose"


@pytest.fixture
def choose(program):
    def run(gpu, *problems):
        command = [program, *map(str, gpu)]
        text = subprocess.run(
            command, input="\n".join(problems), stdout=subprocess.PIPE, text=True, check=True
        )
        choices = []
        for kernel, problem, *rest in (line.split("\t") for line in text.stdout.splitlines()):
            candidates = [part.split() for part in rest]
            tactics = {name: int(tactic) for name, tactic, _ in candidates}
            assert len(set(tactics.values())) == len(candidates)
            choices.append(
                Choice(kernel, problem, tactics, [float(each[2]) for each in candidates])
            )
        return choices if len(problems) > 1 else choices[0]

    return run


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090, B200, T4])
def test_every_problem_has_a_kernel_that_the_gpu_can_run(choose, gpu):
    problems = [x.replace("tf32", "fp32") for x in PROBLEMS[:-1]] if gpu == T4 else PROBLEMS
    for problem, choice in zip(problems, choose(gpu, *problems), strict=True):
        assert choice.problem == problem  # Tuning files hold these texts.
        assert choice.kernel == next(iter(choice.tactics))
        assert all(0 <= cost < math.inf for cost in choice.costs)
        assert gpu == H100 or not any(name.startswith("tma") for name in choice.tactics)
        assert gpu[0] >= 90 or not any("split" in name for name in choice.tactics)


def test_the_largest_merged_stem_names_its_cure_on_a_t4(choose, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        choose(T4, PROBLEMS[-1])
    assert "too little shared memory for it: rewrite the model again" in capfd.readouterr().err


def test_a_choice_does_not_depend_on_earlier_ones(choose):
    problems = [
        f"{kind} from={n},{c},14,14 to=256,14,14{rest}"
        for kind in ("fp16", "uint8")
        for n, c in itertools.product((1, 8, 64), (64, 512))
        for rest in ("", " residual", " window=3,3 pads=1,1,1,1")
    ]
    assert all(
        choice.kernel == next(iter(choice.tactics)) for choice in choose(H100, *problems * 2)
    )


def test_each_kind_of_layer_gets_its_kind_of_kernel(choose):
    large, deep, stem, grouped, wide = (c.kernel for c in choose(H100, *PROBLEMS[:5]))
    assert large.startswith("tma_") and "128" in large and "split" not in large
    assert deep.startswith("tma_64x") and "split" in deep
    assert (stem, grouped, wide) == ("pooled_stem", "grouped", "depthwise_banded")
    assert choose(A100, LARGE).kernel.startswith("window_")


def test_stored_tactics_keep_their_kernels(choose):
    """Engines hold these numbers. Never change one."""
    found = {}
    for choice in choose(H100, *PROBLEMS):
        found |= choice.tactics
    stored = {
        "pointwise_128x128": 1001,
        "window_32x32_split8": 2058,
        "shift_128x64": 5011,
        "stem": 7001,
    }
    stored |= {"depthwise_any": 10001, "depthwise_4x4_warps4_by2": 11142, "depthwise_banded": 12001}
    stored |= {"grouped": 13001, "join_64x64": 14031, "gated_128x32": 15021, "tma_2x64x128": 16121}
    stored |= {"pooled_stem": 30001, "tmaadjusted_64x64": 31061}
    found |= choose(H100, "fp16 from=1,64,9,9 to=64,9,9").tactics
    assert {name: found[name] for name in stored} == stored


def test_the_generator_writes_each_instance_once_and_leaves_current_files_alone(tmp_path):
    (tmp_path / "warp_gone.cu").touch()
    generator.generate(tmp_path)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    generator.generate(tmp_path)
    assert times == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    sources = "".join(path.read_text() for path in tmp_path.glob("*.cu"))
    assert all(sources.count(f" {instance.launcher}(") == 1 for instance in generator.instances())
    assert not (tmp_path / "warp_gone.cu").exists()


def test_tuning_overrides_the_estimate_on_its_own_gpu(choose, tuning_file, capfd):
    large, deep = choose(H100, LARGE, DEEP)
    tuning.store({DEEP: {deep.kernel: 9, "window_32x32": 1}}, "another GPU")
    found = tuning.store(
        {
            LARGE: {large.kernel: 2.0, "window_64x64": 1.0},
            DEEP: {deep.kernel: 1.01, "window_64x64": 1.0},
        },
        "GPU",
    )
    assert (found.path, found.problems, found.changed) == (tuning_file, 2, 1)
    assert [choice.kernel for choice in choose(H100, LARGE, DEEP)] == ["window_64x64", deep.kernel]
    assert f"another GPU\t{DEEP}\twindow_32x32\n" in tuning_file.read_text()
    assert capfd.readouterr().err == ""


def test_a_released_tuning_file_still_applies(choose, monkeypatch, capfd):
    path = ROOT / "tests/released/tuning_v1.txt"
    monkeypatch.setenv("CONVPACK_TUNING", str(path))
    _, problems, kernels = zip(
        *(line.split("\t") for line in path.read_text().splitlines()[1:-1]), strict=True
    )
    assert tuple(choice.kernel for choice in choose(H100, *problems)) == kernels
    assert capfd.readouterr().err == ""


ENTRY = f"GPU\t{LARGE}\twindow_64x64\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a tuning file"),
        ("\0\xff" * 99, "is not a tuning file"),
        (f"convpack tuning 2\n{ENTRY}end\n", "is from a later release"),
        (f"convpack tuning 1\n{ENTRY}", "is damaged"),
        (f"convpack tuning 1\n{ENTRY}noise\nend\n", "is damaged"),
        (f"convpack tuning 1\nend\n{ENTRY}", "is damaged"),
        (f"convpack tuning 1\nGPU\t{LARGE}\tdepthwise_any\nend\n", "has stale entries"),
    ],
    ids=range(7),
)
def test_a_bad_tuning_file_is_ignored_with_one_warning(
    choose, tuning_file, capfd, content, message
):
    untuned = choose(H100, LARGE).kernel
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(content)
    assert [choice.kernel for choice in choose(H100, LARGE, LARGE)] == [untuned] * 2
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"{tuning_file} {message}" in warning


def test_tuning_again_mends_a_damaged_file_and_keeps_its_whole_entries(tuning_file):
    tuning_file.parent.mkdir(exist_ok=True)
    tuning_file.write_text(f"convpack tuning 1\n{ENTRY}noise\nGPU\t{DEEP}\twindow_6")
    tuning.store({}, "GPU")
    assert tuning_file.read_text() == f"convpack tuning 1\n{ENTRY}end\n"
