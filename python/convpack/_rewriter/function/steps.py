"""A whole step list in standard operators.

Once a runtime has folded its constants, it should be about the nodes that the steps came from, so
that a session without the library is no slower than the original's.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack._rewriter.format.steps import SIZES, TYPES, VIEWS, Instruction, Result, Step
from convpack._rewriter.format.weights import FLAT_TYPES, constants_by_flat
from convpack._rewriter.function.body import BOOL, FLOAT, INT64, Body
from convpack._rewriter.function.cores import WRITERS
from convpack._rewriter.function.norms import normalized
from convpack._rewriter.function.tensors import Tensors
from convpack._rewriter.instructions import INSTRUCTIONS

# ONNX Runtime can move these on the CPU and on CUDA.
_MOVABLE = (FLOAT, ir.DataType.FLOAT16, ir.DataType.UINT8, ir.DataType.INT8, BOOL)


class FunctionWriter:
    def __init__(self, steps: Sequence[Step], opset: int, prefix: str = "") -> None:
        self._steps, self.body = steps, Body(opset, prefix)
        self.tensors = Tensors(self.body, steps)
        self._channel_slices: dict[Step, list[Step]] = defaultdict(list)
        for step in steps:
            if step.kind == "slice" and (step["axis"], step["step"]) == (1, 1):
                self._channel_slices[step["x"]].append(step)

    def graph(self) -> ir.Graph:
        flats = [ir.Value(name=f"weights_{name}") for name in FLAT_TYPES]
        count = sum(step.kind == "input" for step in self._steps)
        inputs = [ir.Value(name=f"x{index}") for index in range(count)]
        outputs = self.write(flats, inputs)
        opsets = {"": self.body.opset}
        return ir.Graph([*flats, *inputs], outputs, nodes=self.body.nodes, opset_imports=opsets)

    def write(self, flats: Sequence[ir.Value | None], inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Gives the outputs."""
        body, stored = self.body, self.tensors.stored
        by_flat = constants_by_flat(self._steps).items()
        for flat, (dtype, constants) in zip(flats, by_flat, strict=True):
            if constants and flat is not None:
                body.types[flat] = dtype
                self.tensors.take_apart(flat, constants)
        given = iter(inputs)
        outputs: dict[ir.Value, None] = {}
        for step in self._steps:
            if step.kind == "input":
                stored[step] = next(given)
                body.types[stored[step]] = step.type.dtype
            elif step.kind == "output":
                y = body.cast(stored[step["x"]], step.type.dtype)
                is_taken = y in outputs or y in inputs or y in flats
                outputs[body.op("Identity", y) if is_taken else y] = None
            elif step.kind in SIZES:
                stored[step] = self._size(step)
            elif step not in stored:
                stored[step] = self._view(step) if step.kind in VIEWS else self._core(step)
        return list(outputs)

    def _dim(self, x: ir.Value, axis: int) -> ir.Value:
        return self.body.op("Gather", self.body.shape(x), self.body.ints([axis]))

    def _size(self, step: Step) -> ir.Value:
        body = self.body
        if step.kind == "dim":
            return self._dim(self.tensors.stored[step["x"]], step["axis"])
        a, *others = (body.ints([size]) for size in self.tensors.sizes(step["of"]))
        if step.kind == "scaled":
            product = body.op("Mul", body.cast(a, FLOAT), step["factor"])
            return body.cast(body.op("Floor", product), INT64)
        if step["op"] == "floor_div":
            return body.op("Div", body.op("Sub", a, body.op("Mod", a, *others)), *others)
        if step["op"] in ("min", "max") and body.opset < 12:  # They take no integers yet.
            floats = (body.cast(x, FLOAT) for x in (a, *others))
            return body.cast(body.op(step["op"].title(), *floats), INT64)
        return body.op(step["op"].title(), a, *others)

    def _view(self, step: Step) -> ir.Value:
        tensors, body = self.tensors, self.body
        in_floats = step.type.is_grid or step.type.dtype not in _MOVABLE
        in_floats = in_floats or (step.kind == "expand" and step.type.dtype.is_integer())
        xs = [
            tensors.read(x, FLOAT) if in_floats else tensors.stored[x]
            for x in step.get("xs") or [step["x"]]
        ]

        def finished(y: ir.Value) -> ir.Value:
            return tensors.rounded(y, step.type) if in_floats else y

        if parts := self._parts_of_split(step):
            sizes = [part["end"] - part["start"] for part in parts]
            for part, y in zip(parts, body.split(xs[0], 1, sizes), strict=True):
                tensors.stored[part] = finished(y)
            return tensors.stored[step]
        match step.kind:
            case "concat":
                return finished(body.op("Concat", *xs, axis=step["axis"]))
            case "transpose":
                return finished(body.op("Transpose", *xs, perm=step["perm"] or None))
            case "slice":
                start, end = tensors.sizes([step["start"], step["end"]])
                return finished(body.slice(xs[0], step["axis"], start, end, step["step"]))
        shape = tensors.sizes(step["shape"])
        is_computed = any(isinstance(size, ir.Value) for size in shape)
        if step.kind == "reshape" and is_computed and not step.get("allow_zero"):
            # ONNX Runtime turns a lone computed size into -1, which fails beside an empty axis.
            shape = [self._dim(xs[0], axis) if n == 0 else n for axis, n in enumerate(shape)]
        # Older opsets cannot say it, which matters only if an open size turns out to be 0.
        zeros = step.get("allow_zero") if body.opset >= 14 else None
        return finished(body.op(step.kind.title(), *xs, body.ints(shape), allowzero=zeros))

    def _parts_of_split(self, step: Step) -> list[Step]:
        """The slices, `step` among them, that between them are all channels of its x."""
        slices = self._channel_slices.get(step.get("x"), []) if step.kind == "slice" else []
        if step not in slices:
            return []
        ends = [0, *(part["end"] for part in slices)]
        in_a_row = all(
            part["start"] == start and isinstance(part["end"], int) and part["end"] > start
            for part, start in zip(slices, ends, strict=False)
        )
        return slices if in_a_row and step["x"].dims[1:2] == (ends[-1],) else []

    def _core(self, step: Step) -> ir.Value:
        tensors, dtype = self.tensors, TYPES[step.get("in", "f32")]
        results: list[ir.Value | None] = [None]
        if step.kind == "norm":
            y, included = normalized(tensors, step, tensors.read(step["x"], dtype))
            results = [*[None] * included, y]
        elif step.kind != "map":
            x = tensors.read(step["x"], dtype)
            if step.kind in ("shift", "roll") and step["x"].type.is_grid and self.body.opset >= 21:
                # ONNX Runtime would round again after each Slice, and get int8's type wrong.
                x = self.body.op("Max", x, -np.inf)
            results[0] = WRITERS[step.kind](tensors, step, x)
        for instruction in step.program[len(results) - 1 :]:
            results.append(self._instruction(step, instruction, results, dtype))
        assert results[-1] is not None
        return tensors.rounded(results[-1], step.type)

    def _instruction(
        self,
        step: Step,
        instruction: Instruction,
        results: list[ir.Value | None],
        dtype: ir.DataType,
    ) -> ir.Value:
        body, meaning = self.body, INSTRUCTIONS[instruction.name]
        terms: list[ir.Value | float] = []
        for index, operand in enumerate(instruction.operands):
            wanted = BOOL if index < meaning.truths else dtype
            if isinstance(operand, Step):
                terms.append(self.tensors.read(operand, wanted))
            elif isinstance(operand, Result):
                result = results[operand.index]
                assert result is not None
                terms.append(body.cast(result, wanted))
            else:
                is_first = index <= meaning.truths
                terms.append(body.number(operand, wanted) if is_first else operand)
        if channels := self._norm_channels(step, instruction):
            scale, bias = (body.reshape(x, [-1]) for x in terms[1:] if isinstance(x, ir.Value))
            mean = body.cast(body.array(np.zeros(channels, np.float32)), dtype)
            # cuDNN takes no epsilon of 0, and these two add up to exactly 1 in any type.
            variance = body.cast(body.array(np.full(channels, 0.5, np.float32)), dtype)
            return body.op("BatchNormalization", terms[0], scale, bias, mean, variance, epsilon=0.5)
        return meaning.write(body, *terms)

    def _norm_channels(self, step: Step, instruction: Instruction) -> int | None:
        """Of an affine instruction that one BatchNormalization can compute."""
        if instruction.name != "affine" or not 2 <= len(step.dims) <= 5:
            return None
        x, *constants = instruction.operands
        shape = (step.dims[1], *[1] * (len(step.dims) - 2))
        # In a map, only a tensor's own sizes tell that the constants do not broadcast it.
        source = step if step.kind != "map" else x
        dims = source.dims if isinstance(source, Step) else ()
        fits = len(dims) == len(step.dims) and dims[1] == step.dims[1]
        is_along_channels = all(
            isinstance(c, Step) and c.kind == "constant" and c["shape"] in (shape, (1, *shape))
            for c in constants
        )
        return step.dims[1] if fits and is_along_channels else None
