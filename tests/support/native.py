"""Compiles parts of the library with g++ alone, for tests that need no GPU."""

import importlib.metadata
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support.instances import ROOT, generator


def compile_cxx(*arguments):
    subprocess.run(["g++", "-std=c++17", f"-I{ROOT}", *arguments], check=True)


def compile_objects(sources, folder, *flags):
    files = importlib.metadata.files("nvidia-cuda-runtime")
    headers = next(file.locate().parent for file in files if file.name == "cuda_fp16.h")
    generator.generate(folder / "generated")
    objects = [folder / f"{index}.o" for index in range(len(sources))]
    flags = [*flags, f"-I{folder}", f"-isystem{headers}", "-c"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source, to: compile_cxx(*flags, source, "-o", to), sources, objects))
    return objects
