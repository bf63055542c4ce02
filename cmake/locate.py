"""Print where a build dependency is, fetching it if need be. CMakeLists.txt calls this."""

import asyncio
import importlib.metadata
import os
import sys
from pathlib import Path

# No PyPI package has ONNX Runtime's C headers. Any release with API 18 would do.
HEADERS_PACKAGE = "onnxruntime-cpp ==1.24.2 *cpu*"


def nvcc() -> Path:
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        sys.exit("nvidia-cuda-nvcc is not installed: build with pip, or set CUDACXX to an nvcc")
    return next(Path(file.locate()) for file in files if file.name == "nvcc")


async def install_headers(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [HEADERS_PACKAGE],
        virtual_packages=[package.into_generic() for package in rattler.VirtualPackage.detect()],
    )
    wanted = [record for record in records if record.name.normalized == "onnxruntime-cpp"]
    await rattler.install(wanted, prefix, show_progress=False)


def onnxruntime_root(prefix: Path) -> Path:
    if not (prefix / "include" / "onnxruntime").is_dir():
        try:
            asyncio.run(install_headers(prefix))
        except Exception as error:
            sys.exit(
                f"Could not fetch ONNX Runtime's headers from conda-forge ({error}). "
                "Set ONNXRUNTIME_ROOT to an unpacked ONNX Runtime release."
            )
    return prefix


if __name__ == "__main__":
    found = nvcc() if sys.argv[1] == "nvcc" else onnxruntime_root(Path(sys.argv[2]))
    print(found, end="", flush=True)
    # rattler's threads cannot be stopped, and one that wakes while Python shuts down crashes it.
    os._exit(0)
