"""Compiles parts of the library with g++ alone, for tests that need no GPU."""

import importlib.metadata
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.instances import ROOT, generator


def compile_cxx(*arguments):
    subprocess.run(["g++", "-std=c++17", f"-I{ROOT}", *arguments], check=True)


def compile_objects(sources, folder, *flags):
    files = importlib.metadata.files("nvidia-cuda-runtime")
    headers = next(file.locate().parent for file in files if file.name == "cuda_fp16.h")
    generator.generate(folder / "generated")
    flags = [*flags, f"-I{folder}", f"-isystem{headers}"]
    parts = {}
    for source in sorted(sources):
        parts.setdefault(source.relative_to(ROOT).parent.parts[:2], []).append(source)
    with ThreadPoolExecutor(2) as pool:
        largest_first = sorted(parts.values(), key=len, reverse=True)
        found = pool.map(lambda part: _compile_together(part, folder, flags), largest_first)
    return [path for objects in found for path in objects]


def _compile_together(sources, folder, flags):
    """As one file, since most of the time goes to the templates that every file uses.

    Files whose private names collide end up in different halves.
    """
    unit = Path(tempfile.mkdtemp(dir=folder), "unit.cc")
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    try:
        compile_cxx(*flags, "-Wfatal-errors", "-c", unit, "-o", f"{unit}.o")
    except subprocess.CalledProcessError:
        if len(sources) == 1:
            raise
        halves = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        return [path for half in halves for path in _compile_together(half, folder, flags)]
    return [f"{unit}.o"]
