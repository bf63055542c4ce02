"""The kernel generator, which also tells the tests what there is to run."""

import importlib.util
import sys
from pathlib import Path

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
