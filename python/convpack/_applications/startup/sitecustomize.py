"""`convpack run` puts this folder on PYTHONPATH, so that each Python process starts here.

Nothing is imported until ONNX Runtime is, and any Python that the command starts must be able to
run this file, whether or not it has convpack.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


class _EnableWithOnnxRuntime:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "onnxruntime":
            return None
        # A program may look for the package without importing it, so this finder stays.
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, None) for finder in others if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _EnablingLoader(spec.loader.name, spec.loader.path)
        return spec


class _EnablingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            import convpack

            precision: Any = os.environ.get("CONVPACK_RUN_PRECISION", "keep")
            convpack.enable(precision)
        except Exception as error:
            message = f"convpack: warning: models run unchanged in {sys.executable}: {error}"
            print(message, file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _EnableWithOnnxRuntime())
_run_the_hidden_sitecustomize()
