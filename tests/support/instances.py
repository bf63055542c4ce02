"""The kernel generator, which also tells the tests what there is to run."""

import importlib.util
import sys
from pathlib import Path

import pytest

from convpack import _library, _runtime

ROOT = Path(__file__).parents[2]

_spec = importlib.util.spec_from_file_location(
    "generate_kernels", ROOT / "scripts/generate_kernels.py"
)
generator = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(generator)


def is_run_by_nodes(instance):
    is_direct_only = instance.type == "fp64" or (instance.type, instance.path) == (
        "int16",
        "volume",
    )
    return instance.direction == "forward" and not is_direct_only


def is_run_by_regions_alone(instance):
    return "int16" in instance.type and instance.path == "tma"


def skip_without_tf32():
    if _library.device()["code"] < 80:
        pytest.skip("it needs TF32")


def skip_without_wgmma():
    """Without a GPU, the planner plans for one that has it."""
    if not _runtime.gpu_gap() and not _library.device()["has_wgmma"]:
        pytest.skip("it needs compute capability 9.0")


def skip_unless_usable(instance, splits=1):
    device = _library.device()
    if instance.family.startswith("warpgroup"):
        skip_without_wgmma()
    if splits > device["largest_cluster"]:
        pytest.skip("it needs larger clusters")
    if instance.type == "tf32":
        skip_without_tf32()
