"""Steps, as a graph in memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from convpack._graph import FLOAT_TYPES, Array

FLOAT = ir.DataType.FLOAT

TYPE_NAMES = {
    ir.DataType.FLOAT: "f32",
    ir.DataType.FLOAT16: "f16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.BOOL: "bool",
    ir.DataType.INT8: "i8",
    ir.DataType.UINT8: "u8",
    ir.DataType.INT16: "i16",
    ir.DataType.UINT16: "u16",
    ir.DataType.INT4: "i4",
    ir.DataType.UINT4: "u4",
}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
RANGES = {
    ir.DataType.INT4: (-8, 7),
    ir.DataType.UINT4: (0, 15),
    ir.DataType.INT8: (-128, 127),
    ir.DataType.UINT8: (0, 255),
    ir.DataType.INT16: (-32768, 32767),
    ir.DataType.UINT16: (0, 65535),
}

PRODUCTS = ("conv", "conv_transpose", "matmul")
VIEWS = ("reshape", "transpose", "slice", "expand", "concat")
SIZES = ("dim", "size", "scaled")
CORES = {*PRODUCTS, "map", "shift", "pool", "reduce", "softmax", "batch_norm"}
CORES |= {"resize", "pad", "gather", "norm", "roll", "product", "attention"}

FACTORS = {"product": ("x", "y"), "attention": ("x", "k", "v")}
"""The settings that these cores multiply, which have one float type."""

END = 2**63 - 1
"""As the end of a slice."""

SMALLEST_HALF, LARGEST_HALF = 2.0**-14, 65504.0
"""Of the fp16 numbers that have all of their digits."""

MOST_STEPS, MOST_AXES, MOST_INSTRUCTIONS, MOST_OPERANDS = 32768, 8, 32, 6
LARGEST_SETTING = 2**20
MOST_ELEMENTS = 2**31 - 2**24 - 1


@dataclass(frozen=True)
class Type:
    """With a scale it is a grid, on which the integer q stands for `(q - zero) * scale`."""

    dtype: ir.DataType
    scale: float | None = None
    zero: int = 0

    @property
    def is_grid(self) -> bool:
        return self.scale is not None


@dataclass(frozen=True)
class Result:
    """Within a program: 0 is the core's, and k is that of the kth instruction."""

    index: int


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple["Operand", ...]


@dataclass(eq=False, repr=False)
class Step:
    kind: str
    type: Type = Type(ir.DataType.INT64)
    """In a view, that of what it reads. The default is for sizes."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Numbers, words, steps, and tuples of those."""
    program: list[Instruction] = field(default_factory=list)
    data: Array = field(default_factory=lambda: np.zeros(0))
    """A constant's elements."""
    name: str = ""
    """Of the user's node that it comes from."""
    result: str = ""
    """The name of the user's tensor that it computes."""
    dims: tuple[int | None, ...] = ()
    """The sizes that the model fixes. They are not stored, and only shorten the function."""
    was_one_node: bool = False
    """Whether the function may write it as ONNX's Attention. This is not stored either."""

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    def get(self, setting: str, default: Any = None) -> Any:
        return self.settings.get(setting, default)

    def operands(self) -> list["Step"]:
        """The tensors that its program reads."""
        found = (x for instruction in self.program for x in instruction.operands)
        return list(dict.fromkeys(x for x in found if isinstance(x, Step)))

    def factors(self) -> list["Step"]:
        return [self[setting] for setting in FACTORS.get(self.kind, ())]

    def reads(self) -> Iterator["Step"]:
        for setting in self.settings.values():
            items = setting if isinstance(setting, tuple) else (setting,)
            yield from (item for item in items if isinstance(item, Step))
        yield from self.operands()

    def reading(self, other: Callable[["Step"], "Step"]) -> "Step":
        """A copy that reads `other(x)` for each step x."""

        def swapped(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(swapped, item))
            return other(item) if isinstance(item, Step) else item

        settings = {name: swapped(setting) for name, setting in self.settings.items()}
        program = [Instruction(each.name, swapped(each.operands)) for each in self.program]
        return dataclasses.replace(self, settings=settings, program=program)

    def copied(self) -> "Step | None":
        """The tensor that it only brings to its own type."""
        is_copy = self.kind == "map" and [each.name for each in self.program] == ["copy"]
        return next(iter(self.operands()), None) if is_copy else None


Operand = float | Step | Result
Size = int | Step


def constant_step(array: Array) -> Step:
    dtype = ir.DataType.from_numpy(array.dtype)
    return Step("constant", Type(dtype), {"shape": array.shape}, data=array, dims=array.shape)


def copy_step(x: Step, to: Type, name: str = "") -> Step:
    return Step("map", to, program=[Instruction("copy", (x,))], name=name or x.name, dims=x.dims)


def output_step(x: Step) -> Step:
    return Step("output", x.type, {"x": x})


def in_order(last: Iterable[Step]) -> list[Step]:
    """Those steps and all that they need, each after what it reads."""
    done: dict[Step, None] = {}
    for root in last:
        pending = [(root, root.reads())]
        while pending:
            _, reads = pending[-1]
            if (source := next((x for x in reads if x not in done), None)) is not None:
                pending.append((source, source.reads()))
            else:
                done[pending.pop()[0]] = None
    return list(done)


def ranks(steps: Iterable[Step]) -> dict[Step, int]:
    found: dict[Step, int] = {}
    for step in steps:
        if step.kind == "input":
            found[step] = step["rank"]
        elif step.kind in ("constant", "reshape"):
            found[step] = len(step["shape"])
        elif step.kind not in SIZES:
            tensors = [*step.get("xs", ()), *filter(None, [step.get("x")]), *step.operands()]
            tensors += step.factors()
            found[step] = max([len(step.get("shape", ())), *(found[x] for x in tensors)])
    return found


class StepList:
    """Collects steps in order. It keeps the rules on types, and leaves out what it has already."""

    def __init__(self) -> None:
        self._steps: dict[Step, None] = {}
        self._alike: dict[object, Step] = {}

    def add(self, step: Step) -> Step:
        """Gives the step that later ones should read in its place."""
        source = step.copied()
        if source is not None and source.type == step.type:
            return source
        if step.kind == "transpose" and step["x"].kind == "transpose":
            first = step["x"]
            order = tuple(first["perm"][axis] for axis in step["perm"])
            if list(order) == sorted(order):
                return cast(Step, first["x"])
            step.settings = {"x": first["x"], "perm": order}
        if step.kind == "concat" and len({x.type for x in step["xs"]}) > 1:
            step.settings["xs"] = tuple(self._rounded(x, step.type) for x in step["xs"])
        if types := {x.type for x in step.factors()}:
            common = types.pop()
            is_shared = not types and common.dtype in FLOAT_TYPES
            self.convert_factors(step, common if is_shared else Type(FLOAT))
        if step.kind in (*VIEWS, "output"):
            step.type = (step.get("x") or step["xs"][0]).type
        if source is not None or step.kind in SIZES:
            key = (step.kind, step.type, source, *step.settings.items())
            step = self._alike.setdefault(key, step)
        self._steps[step] = None
        return step

    def converted(self, x: Step, to: Type) -> Step:
        if x.type != to and x.kind == "expand" and x["x"].kind == "constant":
            repeated = self._rounded(x["x"], to)
            return self.add(dataclasses.replace(x, settings=x.settings | {"x": repeated}))
        return self.add(copy_step(x, to))

    def _rounded(self, x: Step, to: Type) -> Step:
        """As `converted`, but a constant stays one."""
        if x.kind != "constant" or x.type == to or to.dtype not in FLOAT_TYPES:
            return self.converted(x, to)
        with np.errstate(over="ignore"):
            return self.add(constant_step(x.data.astype(to.dtype.numpy())))

    def convert_factors(self, step: Step, to: Type) -> None:
        for setting in FACTORS[step.kind]:
            step.settings[setting] = self._rounded(step[setting], to)

    def finished(self) -> list[Step]:
        """Without those that no output needs."""
        needed = set(in_order(step for step in self._steps if step.kind in ("input", "output")))
        return [step for step in self._steps if step in needed]
