"""Write the kernel instances of kernel_instances.toml, and their registry. The build runs this.

python scripts/generate_kernels.py FOLDER
"""

import itertools
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TABLE = tomllib.loads(Path(__file__).with_name("kernel_instances.toml").read_text())
FAMILIES: dict[str, Any] = TABLE["families"]

# The names in C++.
TYPES = {
    "fp16": "kFp16",
    "bf16": "kBf16",
    "tf32": "kTf32",
    "fp32": "kFp32",
    "int8": "kInt8",
    "uint8": "kUInt8",
}
PATHS = {
    "pointwise": "kPointwise",
    "window": "kWindow",
    "words": "kWindowWords",
    "gather": "kGather",
    "shift": "kShift",
    "anyshift": "kAnyShift",
    "join": "kJoin",
    "gated": "kGated",
    "tma": "kTma",
    "tmashift": "kTmaShift",
}
PROBLEMS = {"forward": "Convolution"}
WGMMA_OPERANDS = {
    "__half": "k16.f32.f16.f16",
    "__nv_bfloat16": "k16.f32.bf16.bf16",
    "float": "k8.f32.tf32.tf32",
    "int8_t": "k32.s32.s8.s8",
    "uint8_t": "k32.s32.u8.s8",
}


@dataclass(frozen=True)
class Instance:
    family: str
    direction: str
    type: str
    path: str
    tile: int

    @property
    def shape(self) -> dict[str, Any]:
        return dict(FAMILIES[self.family]["tiles"][self.tile])

    @property
    def kernel(self) -> str:
        """As the library calls it."""
        return f"{self.path}_{self.shape['name']}"

    @property
    def key(self) -> str:
        return f"Arithmetic::{TYPES[self.type]}, ConvPath::{PATHS[self.path]}, {self.tile}"

    @property
    def launcher(self) -> str:
        return f"launch_{self.direction}_{self.type}_{self.kernel}"

    @property
    def signature(self) -> str:
        problem = PROBLEMS[self.direction]
        return f"void {self.launcher}(const {problem}& problem, int splits, const Queue& queue)"


def instances() -> list[Instance]:
    found = []
    for row in TABLE["instances"]:
        names = [tile["name"] for tile in FAMILIES[row["family"]]["tiles"]]
        tiles = [names.index(name) for name in row.get("tiles", names)]
        combinations = itertools.product(row["types"], row["paths"], tiles)
        found += [Instance(row["family"], row["direction"], *rest) for rest in combinations]
    return found


def source(includes: list[str], lines: list[str]) -> str:
    head = ["// Generated from scripts/kernel_instances.toml.", *includes]
    return "\n".join([*head, "namespace convpack::cuda {", *lines, "}", ""])


def registry(every: list[Instance]) -> str:
    lines = []
    for name, family in FAMILIES.items():
        lines.append(f"constexpr {name.title()}Tile k{name.title()}Tiles[] = {{")
        for tile in family["tiles"]:
            fields = (f'"{v}"' if isinstance(v, str) else f"/*{k}=*/{v}" for k, v in tile.items())
            lines.append(f"    {{{', '.join(fields)}}},")
        lines.append("};")
    lines += ["constexpr GemmInstance kGemmInstances[] = {"]
    lines += [*(f"    {{{instance.key}}}," for instance in every), "};"]
    return source(["#pragma once", '#include "kernels/cuda/gemm/tiles.h"'], lines)


def launchers(every: list[Instance]) -> str:
    lines = [f"{instance.signature};" for instance in every]
    lines += ["GemmLauncher* gemm_launcher(int instance) {", "  constexpr GemmLauncher* kAll[] = {"]
    lines += [f"      {instance.launcher}," for instance in every]
    lines += ["  };", "  return kAll[instance];", "}"]
    return source(['#include "kernels/cuda/gemm/tiles.h"'], lines)


def wgmma(every: list[Instance]) -> str:
    """Inline PTX must name each of its up to 128 registers, so there is one function a width."""
    widths = sorted({each.shape["filters"] for each in every if each.family == "warpgroup"})
    lines = []
    for width, (element, operand) in itertools.product(widths, WGMMA_OPERANDS.items()):
        count = width // 2
        kind, register = ("float", "f") if ".f32" in operand else ("int", "r")
        # Only floats can be negated on the way, and only halves transposed.
        options = ", 1, 1" * (kind == "float") + ", 0, 0" * ("f16" in operand)
        places = ", ".join(f"%{i}" for i in range(count))
        sums = ", ".join(f'"+{register}"(sums[{i}])' for i in range(count))
        lines.append(f"""
__device__ __forceinline__ void start_product({element}, {kind} (&sums)[{count}], uint64_t pixels,
                                              uint64_t filters, int accumulate) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{operand} "
               "{{{places}}}, %{count}, %{count + 1}, add{options}; }}"
               : {sums}
               : "l"(pixels), "l"(filters), "r"(accumulate));
}}""")
    return source(["#pragma once", '#include "kernels/compute/portable.h"'], lines)


def files() -> Iterator[tuple[str, str]]:
    every = instances()
    yield "registry.h", registry(every)
    yield "launchers.cc", launchers(every)
    yield "wgmma.cuh", wgmma(every)
    for family, kind in dict.fromkeys((instance.family, instance.type) for instance in every):
        lines = [
            f"{each.signature} {{ launch_{family}_gemm<{each.key}>(problem, splits, queue); }}"
            for each in every
            if (each.family, each.type) == (family, kind)
        ]
        yield f"{family}_{kind}.cu", source([f'#include "{FAMILIES[family]["header"]}"'], lines)


def generate(folder: Path) -> None:
    """Files that are up to date are not touched, so that they are not compiled again."""
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {folder / name: text for name, text in files()}
    for path in set(folder.glob("warp*.cu")) - wanted.keys():
        path.unlink()
    for path, text in wanted.items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    generate(Path(sys.argv[1]))
