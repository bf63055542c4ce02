"""Steps as the lines of a node's `steps` attribute."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convpack._rewriter.format.steps import (
    CORES,
    SIZES,
    TYPE_NAMES,
    TYPES,
    VIEWS,
    Instruction,
    Operand,
    Result,
    Step,
    Type,
)

_TYPED = {*CORES, "input", "constant"}
_KINDS = {*_TYPED, *VIEWS, *SIZES, "output"}
_WORDS = {"reduction", "mode", "coordinates", "nearest", "border", "same", "op", "in", "measure"}
_FLOATS = {"epsilon", "value", "factor", "cubic", "scales", "fill"}
_LISTS = {"shape", "strides", "dilations", "pads", "output_padding", "kernel", "axes", "perm"}
_LISTS |= {"shifts", "ring", "scales", "sizes", "indices", "xs", "of"}


class MalformedSteps(Exception):
    pass


def step_names(steps: Sequence[Step]) -> dict[Step, str]:
    return {step: f"{'s' if step.kind in SIZES else 't'}{n}" for n, step in enumerate(steps)}


def write_steps(steps: Sequence[Step]) -> str:
    names = step_names(steps)

    def word(item: Any) -> str:
        if isinstance(item, tuple):
            return ",".join(map(word, item))
        if isinstance(item, Step):
            return names[item]
        if isinstance(item, Result):
            return f"%{item.index}"
        return str(np.float32(item)) if isinstance(item, float) else str(item)

    lines = []
    for step in steps:
        words = [names[step], step.kind]
        if step.kind in _TYPED:
            grid = f":{word(step.type.scale)}:{step.type.zero}" if step.type.is_grid else ""
            words.append(TYPE_NAMES[step.type.dtype] + grid)
        words += [f"{name}={word(setting)}" for name, setting in step.settings.items()]
        for instruction in step.program:
            words += ["|", instruction.name, *map(word, instruction.operands)]
        lines.append(" ".join(words) + "\n")
    return "".join(lines)


def read_steps(text: str) -> list[Step]:
    """Constants have no data yet. The library, not this, checks that the settings make sense."""
    known: dict[str, Step] = {}
    for number, line in enumerate(text.splitlines()):
        try:
            step = _read_step(line, known)
        except (ValueError, LookupError, AttributeError) as error:
            raise MalformedSteps(f"step {number} cannot be read") from error
        name = f"{'s' if step.kind in SIZES else 't'}{number}"
        if not line.startswith(f"{name} "):
            raise MalformedSteps(f"step {number} is not named {name}")
        known[name] = step
    return list(known.values())


def _read_step(line: str, known: dict[str, Step]) -> Step:
    head, *instructions = line.split(" | ")
    _, kind, *words = head.split(" ")
    if kind not in _KINDS:
        raise ValueError(kind)
    step = Step(kind)
    if kind in _TYPED:
        name, *grid = words.pop(0).split(":")
        step.type = Type(TYPES[name], _float(grid[0]), int(grid[1])) if grid else Type(TYPES[name])
    for name, text in (word.split("=") for word in words):
        items = tuple(_read_item(name, item, known) for item in text.split(",") if item)
        step.settings[name] = items if name in _LISTS else items[0]
    if kind in (*VIEWS, "output"):
        step.type = (step.get("x") or step["xs"][0]).type
    for name, *operands in map(str.split, instructions):
        step.program.append(Instruction(name, tuple(_read_operand(x, known) for x in operands)))
    return step


def _float(text: str) -> float:
    return float(np.float32(text))


def _read_item(setting: str, text: str, known: dict[str, Step]) -> Any:
    if setting in _WORDS:
        return text
    # A product's scale is a tensor, and an attention's a number.
    return known.get(text) or (_float(text) if setting in (*_FLOATS, "scale") else int(text))


def _read_operand(text: str, known: dict[str, Step]) -> Operand:
    return Result(int(text[1:])) if text.startswith("%") else known.get(text) or _float(text)
