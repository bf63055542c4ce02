"""Print where a build dependency is, fetching it if need be. The build scripts call this.

python cmake/locate.py {nvcc,onnxruntime,toolchain} FOLDER
"""

import asyncio
import ctypes
import importlib.metadata
import os
import sys
from pathlib import Path

# No PyPI package has ONNX Runtime's C headers. Any release with API 18 would do.
HEADERS = "onnxruntime-cpp ==1.24.2 *cpu*"
# Nor has any the whole compiler of CUDA 12. This release is the only one that also knows Blackwell.
CUDA_12 = ["cuda-nvcc-impl 12.9.*", "cuda-cudart-static 12.9.*"]
# What is linked against this C library runs wherever onnxruntime-gpu does.
MANYLINUX = ["gxx_linux-64 13.*", "sysroot_linux-64 2.28.*"]


async def install(prefix: Path, specs: list[str], only: str | None) -> None:
    import rattler

    virtual = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=virtual)
    wanted = [record for record in records if only in (None, record.name.normalized)]
    await rattler.install(wanted, prefix, show_progress=False)


def fetch(prefix: Path, specs: list[str], advice: str, only: str | None = None) -> None:
    mark = prefix / "convpack-fetched.txt"
    if mark.exists() and mark.read_text() == repr(specs):
        return
    try:
        asyncio.run(install(prefix, specs, only))
    except Exception as error:
        print(f"Could not fetch {specs[0]} from conda-forge ({error}). {advice}", file=sys.stderr)
        os._exit(1)
    mark.write_text(repr(specs))


def has_cuda_12_driver() -> bool:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value // 1000 == 12


def nvcc(prefix: Path) -> Path:
    if has_cuda_12_driver():
        fetch(prefix, CUDA_12, "Set CUDACXX to the nvcc of CUDA 12.8 or 12.9.")
        return prefix / "bin" / "nvcc"
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        sys.exit("nvidia-cuda-nvcc is not installed: build with pip, or set CUDACXX to an nvcc")
    return next(Path(file.locate()) for file in files if file.name == "nvcc")


def onnxruntime(prefix: Path) -> Path:
    advice = "Set ONNXRUNTIME_ROOT to an unpacked ONNX Runtime release."
    fetch(prefix, [HEADERS], advice, only="onnxruntime-cpp")
    return prefix


def toolchain(prefix: Path) -> Path:
    fetch(prefix, CUDA_12 + MANYLINUX, "A manylinux wheel needs it.")
    return prefix


if __name__ == "__main__":
    find = {"nvcc": nvcc, "onnxruntime": onnxruntime, "toolchain": toolchain}[sys.argv[1]]
    print(find(Path(sys.argv[2]).absolute()), end="", flush=True)
    # rattler's threads cannot be stopped, and one that wakes while Python shuts down crashes it.
    os._exit(0)
