"""The library's host code under AddressSanitizer. It is slow to build, so one test does it all."""

import subprocess

from support import damaged_regions, plugin_cases
from support import plugin_jobs as jobs
from support.instances import ROOT
from support.native import compile_cxx, compile_objects

SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all")


def build_library(folder):
    """All but the CUDA files, whose functions only a run on the GPU would call."""
    sources = [*ROOT.glob("plugins/*.cc"), *ROOT.glob("kernels/**/*.cc")]
    sources = [source for source in sources if source.parent.name != "direct"]
    objects = compile_objects(sources, folder, *SANITIZERS, "-fPIC")
    compile_cxx(*SANITIZERS, "-shared", "-Wl,-z,lazy", *objects, "-o", folder / "sanitized.so")
    return folder / "sanitized.so"


def check_plugins(folder, library):
    host, bad = jobs.build_host(folder, *SANITIZERS), plugin_cases.BAD_FIELDS
    texts = plugin_cases.all_jobs(folder, "fp16")[0] + plugin_cases.region_jobs(folder)[0]
    run = jobs.run_host(host, library, "cpu", texts + [plugin_cases.pool_job(x) for x, _ in bad])
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("\n") == len(texts) + len(bad)
    assert run.stdout.count("refused") == len(bad)


def check_damaged_regions(folder, library):
    program, source = folder / "run_texts", ROOT / "tests/regions/run_texts.cc"
    lazily = "-Wl,--allow-shlib-undefined"
    objects = compile_objects([source], folder, *SANITIZERS)
    compile_cxx(*SANITIZERS, *objects, library, lazily, "-o", program)
    texts = list(damaged_regions.damaged_jobs(range(150), each=20))
    run = subprocess.run([program], input=b"\n".join(texts), capture_output=True, timeout=300)
    answers = run.stdout.decode().splitlines()
    assert run.returncode == 0, texts[len(answers)].decode() + run.stderr.decode()
    assert len(answers) == len(texts)
    assert len(texts) // 20 < answers.count("ran") < len(texts) // 2


def test_plugins_and_damaged_regions_touch_only_their_own_memory(tmp_path):
    library = build_library(tmp_path)
    check_plugins(tmp_path, library)
    check_damaged_regions(tmp_path, library)
