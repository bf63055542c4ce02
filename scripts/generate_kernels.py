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
    "int16": "kInt16",
    "uint16": "kUInt16",
    "fp64": "kFp64",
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
    "tmaadjusted": "kTmaAdjusted",
    "volume": "kVolume",
    "anyvolume": "kAnyVolume",
    "unpack": "kUnpack",
    "pairs": "kWindowPairs",
    "halo": "kHalo",
    "shorts": "kShorts",
}
# Each direction has a registry of its own.
REGISTRIES = {"forward": "gemm", "weights": "gradient"}
WGMMA_OPERANDS = {
    "__half": "k16.f32.f16.f16",
    "__nv_bfloat16": "k16.f32.bf16.bf16",
    "float": "k8.f32.tf32.tf32",
    "int8_t": "k32.s32.s8.s8",
    "uint8_t": "k32.s32.u8.s8",
}
BYTES = {"int8_t": "s8", "uint8_t": "u8"}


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
        return "gradient_" * (self.direction == "weights") + f"{self.path}_{self.shape['name']}"

    @property
    def key(self) -> str:
        return f"Arithmetic::{TYPES[self.type]}, ConvPath::{PATHS[self.path]}, {self.tile}"

    @property
    def launcher(self) -> str:
        return f"launch_{self.type}_{self.kernel}"

    @property
    def signature(self) -> str:
        return f"void {self.launcher}(const Convolution& conv, int splits, const Queue& queue)"


def instances() -> list[Instance]:
    found = []
    for row in TABLE["instances"]:
        names = [tile["name"] for tile in FAMILIES[row["family"]]["tiles"]]
        tiles = [names.index(name) for name in row.get("tiles", names)]
        combinations = itertools.product(row["types"], row["paths"], tiles)
        direction = FAMILIES[row["family"]]["direction"]
        found += [Instance(row["family"], direction, *rest) for rest in combinations]
    return found


def source(includes: list[str], lines: list[str]) -> str:
    head = ["// Generated from scripts/kernel_instances.toml.", *includes]
    return "\n".join([*head, "namespace convpack::cuda {", *lines, "}", ""])


def registry(every: list[Instance]) -> str:
    lines = []
    for name, family in FAMILIES.items():
        title = name.title().replace("_", "")
        lines.append(f"constexpr {title}Tile k{title}Tiles[] = {{")
        for tile in family["tiles"]:
            fields = (f'"{v}"' if isinstance(v, str) else f"/*{k}=*/{v}" for k, v in tile.items())
            lines.append(f"    {{{', '.join(fields)}}},")
        lines.append("};")
    for direction, name in REGISTRIES.items():
        lines.append(f"constexpr GemmInstance k{name.title()}Instances[] = {{")
        lines += [*(f"    {{{each.key}}}," for each in every if each.direction == direction), "};"]
    return source(["#pragma once", '#include "kernels/families/gemm_sm80/tiles.h"'], lines)


def launchers(every: list[Instance]) -> str:
    lines = [f"{instance.signature};" for instance in every]
    for direction, name in REGISTRIES.items():
        lines += [
            f"GemmLauncher* {name}_launcher(int instance) {{",
            "  constexpr GemmLauncher* kAll[] = {",
        ]
        lines += [f"      {each.launcher}," for each in every if each.direction == direction]
        lines += ["  };", "  return kAll[instance];", "}"]
    return source(['#include "kernels/families/gemm_sm80/tiles.h"'], lines)


def product(width: int, elements: tuple[str, ...], operand: str, manner: str = "") -> str:
    """It takes the type of its left operand, or else those of both.

    A "first" product has nothing to add to, and so its sums take no registers until then.
    """
    count, is_first = width // 2, manner == "first"
    kind, register = ("float", "f") if ".f32" in operand else ("int", "r")
    # Only floats can be negated on the way, and only halves transposed.
    options = ", 1, 1" * (kind == "float") + f", {manner == 'transposed':d}" * 2 * (
        "f16" in operand
    )
    places = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"{"=" if is_first else "+"}{register}"(sums[{i}])' for i in range(count))
    return f"""
__device__ __forceinline__ void start{f"_{manner}" * bool(manner)}_product(
    {", ".join(elements)}, {kind} (&sums)[{count}], uint64_t rows, uint64_t filters
    {", int accumulate" * (not is_first)}) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{operand} "
               "{{{places}}}, %{count}, %{count + 1}, add{options}; }}"
               : {sums}
               : "l"(rows), "l"(filters), "r"({0 if is_first else "accumulate"}));
}}"""


def product_from_registers(
    width: int, elements: tuple[str, ...], operand: str, transposed: bool = False
) -> str:
    """Only its right operand can be transposed. Bytes name the types of both."""
    count = width // 2
    kind, register = ("float", "f") if ".f32" in operand else ("int", "r")
    options = f", 1, 1, {transposed:d}" * (kind == "float")
    places, rows = (
        ", ".join(f"%{i}" for i in own) for own in (range(count), range(count, count + 4))
    )
    sums = ", ".join(f'"+{register}"(sums[{i}])' for i in range(count))
    return f"""
__device__ __forceinline__ void start{"_transposed" * transposed}_product(
    {", ".join(elements)}, {kind} (&sums)[{count}], const uint32_t (&rows)[4], uint64_t filters,
    int accumulate) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 5}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{operand} "
               "{{{places}}}, {{{rows}}}, %{count + 4}, add{options}; }}"
               : {sums}
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(filters),
                 "r"(accumulate));
}}"""


def wgmma(every: list[Instance]) -> str:
    """Inline PTX must name each of its up to 128 registers, so there is one function a width."""
    widths = sorted({each.shape["filters"] for each in every if each.path.startswith("tma")})
    lines = [
        product(width, (element,), WGMMA_OPERANDS[element], manner)
        for width, element, manner in itertools.product(widths, WGMMA_OPERANDS, ("", "transposed"))
        if not manner or "f16" in WGMMA_OPERANDS[element]
    ]
    halves = [element for element, operands in WGMMA_OPERANDS.items() if "f16" in operands]
    kinds = itertools.product([*widths, 96], halves, (False, True))  # 96 is for an MLP.
    lines += [
        product_from_registers(width, (element,), WGMMA_OPERANDS[element], transposed)
        for width, element, transposed in kinds
    ]
    lines += [
        product_from_registers(width, (left, right), f"k32.s32.{BYTES[left]}.{BYTES[right]}")
        for width, left, right in itertools.product((32, 64), BYTES, BYTES)
    ]
    # The resident kernel has the weights on the left.
    swapped = {(half, half): WGMMA_OPERANDS[half] for half in halves}
    swapped |= {("int8_t", right): f"k32.s32.s8.{BYTES[right]}" for right in BYTES}
    lines += [
        product(width, *pair, manner)
        for width, pair, manner in itertools.product((64, 128), swapped.items(), ("", "first"))
    ]
    return source(["#pragma once", '#include "kernels/problem/portable.h"'], lines)


def files() -> Iterator[tuple[str, str]]:
    every = instances()
    yield "registry.h", registry(every)
    yield "launchers.cc", launchers(every)
    yield "wgmma.cuh", wgmma(every)
    for family, kind in dict.fromkeys((instance.family, instance.type) for instance in every):
        lines = [
            f"{each.signature} {{ "
            f"{FAMILIES[family]['launcher']}<{each.key}>(conv, splits, queue); }}"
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
