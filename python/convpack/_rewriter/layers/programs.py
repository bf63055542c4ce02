"""Follows a value through the element-wise nodes after it, and writes them as a program.

A core takes what the library has compiled into its kernels, and a `map` takes any chain:

    core -> affine -> [Add] -> [activation] -> affine -> [Add] -> [fp8] -> [Cast or Q]
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, attribute, first_input, is_standard
from convpack._rewriter.format.steps import (
    FLOAT,
    LARGEST_HALF,
    MOST_INSTRUCTIONS,
    MOST_OPERANDS,
    RANGES,
    SMALLEST_HALF,
    Instruction,
    Operand,
    Result,
    Step,
    Type,
)
from convpack._rewriter.instructions import INSTRUCTIONS, instruction_of
from convpack._rewriter.layers.activation import Activation, find_activation
from convpack._rewriter.layers.affine import Affine, affine_of, norm_affine
from convpack._rewriter.layers.float8 import FLOAT8, rounding_at
from convpack._rewriter.layers.grids import grid_of, known_floats
from convpack._rewriter.layers.layer import Layer, Unsupported, require_float, require_tensor
from convpack._rewriter.layers.past_views import Views, views_after

_HALF = ir.DataType.FLOAT16

# The most that one more node can add: an activation between two affine instructions.
_ROOM = 3, 4


class Program:
    def __init__(self, layer: Layer, value: ir.Value, operand: Operand | None = None) -> None:
        """`operand` is what holds `value`: by default, the layer reads it when it must."""
        self._layer, self._scope = layer, layer.scope
        self.value, self._operand = value, operand
        self.pending = Affine()
        """Still to be applied to the operand."""
        self._instructions: list[Instruction] = []
        self._reads: dict[ir.Value, Step] = {}
        self._float_types = {value.dtype}
        self._views: Views | None = None
        """Between the core and `value`. Operands are brought to the core's side of them."""

    @property
    def _rank(self) -> int:
        return _graph.rank(self.value) or 0

    def _advance(self, nodes: Sequence[ir.Node]) -> None:
        self._layer.nodes += [node for node in nodes if node not in self._layer.nodes]
        self.value = nodes[-1].outputs[0]
        self._float_types |= {value.dtype for value in (*nodes[-1].inputs, self.value) if value}

    def _tensor(self, value: ir.Value) -> Step:
        if value not in self._reads:
            layer, views = self._layer, self._views
            self._reads[value] = views.undone(layer, value) if views else layer.read(value)
        return self._reads[value]

    def _emit(self, name: str, *operands: Operand) -> Result:
        self._instructions.append(Instruction(name, operands))
        self._operand = Result(len(self._instructions))
        return self._operand

    def _number(self, numbers: Array | float) -> Operand:
        return float(np.float32(numbers)) if np.ndim(numbers) == 0 else self._scope.floats(numbers)

    def _current(self) -> Operand:
        """What holds `value`, once the pending affine is written."""
        x = self._tensor(self.value) if self._operand is None else self._operand
        (scale, bias), self.pending = (self.pending.scale, self.pending.bias), Affine()
        scales, shifts = np.any(scale != 1), np.any(bias != 0)
        if scales and shifts:
            return self._emit("affine", x, self._number(scale), self._number(bias))
        if scales or shifts:
            return self._emit(
                "mul" if scales else "add", x, self._number(scale if scales else bias)
            )
        self._operand = x
        return x

    def _operand_for(self, value: ir.Value | None) -> Operand | None:
        if value is None or value is self.value:
            return None if value is None else self._current()
        array = known_floats(value)
        is_number = array is not None and array.size == 1 and array.ndim <= self._rank
        if self._views and not is_number and not self._views.takes_addend(value):
            raise Unsupported("it cannot be moved before the views")
        if array is None:
            if require_tensor(value).is_integer():
                require_float(value)
            return self._tensor(value)
        if array.dtype == np.float64 or not array.size:
            require_tensor(value)
        if is_number and not math.isnan(array.item()):
            return float(array.item())
        return self._scope.constant(array.astype(np.float32), value)

    def apply(self, name: str, value: ir.Value) -> None:
        """An instruction on the value so far and another, for a node that does several things."""
        other = self._operand_for(value)
        assert other is not None
        self._float_types.add(value.dtype)
        self._emit(name, self._current(), other)

    def absorb_affines(
        self, axis: int | None = None, first: ir.Node | None = None, past_casts: bool = False
    ) -> bool:
        """Into `pending`, if they vary along no axis but `axis`, or by default along any one."""
        before = self.value
        while node := first or self._scope.next_node(self.value):
            affine, first = affine_of(node, self.value), None
            if past_casts and self._is_cast_before_affine(node):
                affine = Affine()
            if affine is None or (self._views and not self._views.takes(affine)):
                break
            affine = self._views.affine_before(affine) if self._views else affine
            rank = len(self._views.source) if self._views else self._rank
            axes = affine.axes(rank) | self.pending.axes(rank)
            if len(axes | {axis} - {None}) > 1 or not self.pending.then(affine).fits_fp32():
                break
            if self._operand is None:
                self._operand = self._tensor(self.value)
            self.pending = self.pending.then(affine)
            self._advance([node])
        return self.value is not before

    def _is_cast_before_affine(self, node: ir.Node) -> bool:
        y = node.outputs[0]
        is_cast = is_standard(node, "Cast") and y.dtype in _graph.FLOAT_TYPES
        after = self._scope.next_node(y) if is_cast else None
        return after is not None and affine_of(after, y) is not None

    def look_past_views(self, axis: int) -> None:
        """If the core's kernel could do what comes after them, and has nothing else to do."""
        if self._instructions or self._scope.grids:
            return
        views = views_after(self._layer, self.value, axis, self._views)
        if views is None or not self.pending.axes(len(views.source)) <= {axis}:
            return
        y, node = views.end, self._scope.next_node(views.end)
        gains = find_activation(y, _graph.rank(y) or 0, self._scope.is_free) is not None
        if node is not None and not gains:
            affine, others = affine_of(node, y), [x for x in node.inputs if x and x is not y]
            is_sum = is_standard(node, "Add") and len(others) == 1
            gains = views.takes(affine) if affine else is_sum and views.takes_addend(others[0])
        if gains:
            self._views = views
            self._layer.nodes += [node for node in views.nodes if node not in self._layer.nodes]
            self.value = y
            if self.absorb_affines(axis):
                self.look_past_views(axis)

    def _absorb_activation(self, first: ir.Node | None = None) -> bool:
        found = find_activation(self.value, self._rank, self._scope.is_free, first is not None)
        if found is None or (first is not None and first not in found[1]):
            return False
        activation, nodes = found
        self._emit(activation.name, self._current(), *map(self._number, activation.numbers))
        self.pending = activation.after
        self._advance(nodes)
        if activation == Activation("relu") and (square := self._next_square()):
            x = self._current()
            self._emit("mul", x, x)
            self._advance([square])
        return True

    def _next_square(self) -> ir.Node | None:
        node = self._scope.next_node(self.value)
        if node is None or node.inputs[0] is not self.value or not is_standard(node, "Mul", "Pow"):
            return None
        if node.op_type == "Mul":
            return node if node.inputs[1] is self.value else None
        power = _graph.constant(node.inputs[1])
        is_number = power is not None and power.size == 1 and power.ndim <= self._rank
        return node if is_number and power == 2 else None

    def _absorb_node(self, node: ir.Node) -> None:
        """As the one instruction that it is."""
        name = instruction_of(node)
        if is_standard(node, "BatchNormalization"):
            affine = norm_affine(node)
            self._current()
            self.pending = affine
        elif name is None:
            raise Unsupported("there is no kernel for it")
        else:
            require_tensor(node.outputs[0])
            operands = [self._operand_for(value) for value in node.inputs]
            first, *others = INSTRUCTIONS[name].operators[node.op_type](node, *operands)
            if node.op_type in ("Sum", "Min", "Max"):
                for other in others:
                    first = self._emit(name, first, other)
            else:
                self._emit(name, first, *others)
        self._advance([node])

    def _try_node(self, node: ir.Node) -> bool:
        if self._tensors() + 2 + len(node.inputs) - 1 > MOST_OPERANDS:
            return False
        try:
            self._absorb_node(node)
        except Unsupported:
            return False
        return True

    def _keeps_shape(self, node: ir.Node) -> bool:
        """Whether no other input is known to broadcast the value to a larger shape."""
        own = _graph.static_dims(self.value)[::-1]
        return all(
            other.shape is not None
            and len(other.shape) <= len(own)
            and not any(
                a == 1 != b for a, b in zip(own, _graph.static_dims(other)[::-1], strict=False)
            )
            for other in _graph.present_inputs(node)
        )

    def _absorb_addend(self) -> None:
        node = self._scope.next_node(self.value)
        is_sum = node and is_standard(node, "Add", "Sum") and len(set(node.inputs)) == 2
        if (
            node
            and is_sum
            and len(node.inputs) == 2
            and self._keeps_shape(node)
            and self._try_node(node)
        ):
            # The library looks for the running value in the first place.
            name, operands = self._instructions[-1].name, self._instructions[-1].operands
            ordered = sorted(operands, key=lambda operand: not isinstance(operand, Result))
            self._instructions[-1] = Instruction(name, tuple(ordered))

    def absorb_epilogue(self, axis: int) -> None:
        self.absorb_affines(axis)
        self._absorb_addend()
        if not self._absorb_activation() and (node := self._scope.next_node(self.value)):
            name = instruction_of(node)
            if name and INSTRUCTIONS[name].is_activation and node.inputs[0] is self.value:
                others = _graph.present_inputs(node)[1:]
                if all(map(_graph.is_constant, others)) and self._keeps_shape(node):
                    self._try_node(node)
        self.absorb_affines(axis)
        self._absorb_addend()

    def absorb_chain(self, first: ir.Node) -> None:
        """From `first`, which others may share the value with."""
        if not self._absorb_by_algebra(first, first):
            if len(set(first.inputs)) > MOST_OPERANDS or len(first.inputs) > MOST_INSTRUCTIONS:
                raise Unsupported("it has too many inputs")
            self._absorb_node(first)
        instructions, operands = _ROOM
        while len(self._instructions) + instructions + 2 <= MOST_INSTRUCTIONS:
            readers, has_room = self.value.consumers(), self._tensors() + operands <= MOST_OPERANDS
            if has_room and readers and self._absorb_by_algebra(readers[0], None):
                continue
            node = self._scope.next_node(self.value)
            if node is None or is_gating(node) or not self._keeps_shape(node):
                break
            if len(node.inputs) > (instructions if has_room else 1) or not self._try_node(node):
                break

    def _absorb_by_algebra(self, node: ir.Node, first: ir.Node | None) -> bool:
        if node in self._scope.exact or self.value.dtype not in _graph.FLOAT_TYPES:
            return False
        return self._absorb_activation(first) or self.absorb_affines(first=first)

    def _tensors(self) -> int:
        return len({x for each in self._instructions for x in each.operands if isinstance(x, Step)})

    def absorb_float8(self, node: ir.Node | None) -> bool:
        found = rounding_at(node, self._scope.next_node)
        if found is None or first_input(found[0][0]) is not self.value:
            return False
        self._emit("float8", self._current(), found[1])
        self._advance(found[0])
        return True

    def absorb_conversion(self, node: ir.Node | None, may_truncate: bool = False) -> Type | None:
        """The type to which a Cast or a Q brings the value."""
        if node is None or node.inputs[0] is not self.value:
            return None
        to = grid_of(node, "QuantizeLinear")
        if to is not None and to.dtype in _graph.PACKED_TYPES and not self._stays_inside(node):
            return None
        if is_standard(node, "Cast", "CastLike") and (dtype := node.outputs[0].dtype):
            if dtype in _graph.FLOAT_TYPES or (dtype == ir.DataType.BOOL and may_truncate):
                to = Type(dtype)
            elif dtype in RANGES and may_truncate and _is_within(self.value, *RANGES[dtype]):
                self._emit("trunc", self._current())
                to = Type(dtype)
        if to is not None:
            self._current()
            self._layer.nodes += [node] if node not in self._layer.nodes else []
            self.value = node.outputs[0]
        return to

    def _stays_inside(self, quantizer: ir.Node) -> bool:
        """Four bits may not leave a region."""
        y = quantizer.outputs[0]
        return not y.is_graph_output() and all(
            reader.graph is y.graph
            and self._scope.allowed(reader)
            and grid_of(reader, "DequantizeLinear")
            for reader in y.consumers()
        )

    def finish(self, step: Step, to: Type | None = None) -> Step:
        """Give `step` the program and its type, and make it the layer's result."""
        if to is None:
            self.absorb_float8(self._scope.next_node(self.value))
        after = self._scope.next_node(self.value)
        if to is None and after is not None and not _widens_for_statistics(after):
            to = self.absorb_conversion(after, step.kind == "map")
        last = self._current()
        if step.kind == "map" and not self._instructions:
            self._emit("copy", last)
        step.program, step.type = self._instructions, to or Type(require_tensor(self.value))
        step.dims = tuple(_graph.static_dims(self.value))
        floats = {dtype for dtype in self._float_types if dtype in _graph.FLOAT_TYPES}
        if floats == {_HALF} and _computes_in_half(step):
            step.settings["in"] = "f16"
        views = self._views
        self._layer.outputs[self.value] = views.applied(self._layer, step) if views else step
        return step


def _widens_for_statistics(node: ir.Node) -> bool:
    """Whether it casts to fp32 for a norm or a softmax, which can read the narrow tensor."""
    if not is_standard(node, "Cast") or node.outputs[0].dtype != FLOAT:
        return False
    readers = list(node.outputs[0].consumers())
    between = [x for x in readers if is_standard(x, "Reshape", "Transpose", "Pow", "Mul")]
    readers += [reader for x in between for reader in x.outputs[0].consumers()]
    kinds = (reader.op_type for reader in readers)
    return any(x.startswith("Reduce") or x.endswith(("Softmax", "Normalization")) for x in kinds)


def is_gating(node: ir.Node) -> bool:
    """Whether it multiplies an image by one number for each channel, computed from the data."""
    if not is_standard(node, "Mul") or any(known_floats(x) is not None for x in node.inputs):
        return False
    first, second = (set(_graph.static_dims(x)[2:]) for x in _graph.present_inputs(node))
    return (first == {1}) != (second == {1})


def _is_within(value: ir.Value, lowest: int, highest: int) -> bool:
    """Runtimes differ on a Cast to integers that overflows, so it must follow a Clip."""
    node = value.producer()
    while node is not None and is_standard(node, "Round", "Floor", "Ceil"):
        node = first_input(node).producer()
    if node is None or not is_standard(node, "Clip"):
        return False
    low, high = _graph.operand(node, 1, "min"), _graph.operand(node, 2, "max")
    return low is not None and high is not None and lowest <= low.item() <= high.item() <= highest


def _computes_in_half(step: Step) -> bool:
    """Whether the constants that were folded in fp64 still fit the model's own fp16."""
    operands = [x for instruction in step.program for x in instruction.operands]
    numbers = [x for x in operands if isinstance(x, float) and math.isfinite(x)]
    arrays = [x.data for x in (*operands, step.get("bias")) if isinstance(x, Step) and x.data.size]
    if step.get("scale"):
        largest = float(np.abs(step["w"].data).max())
        arrays.append(step["scale"].data * largest)
    return all(fits_half(np.asarray(array, np.float32)) for array in (*numbers, *arrays))


def fits_half(array: Array) -> bool:
    largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    if largest > LARGEST_HALF:
        return False
    return bool(largest >= SMALLEST_HALF or np.array_equal(array.astype(np.float16), array))


def translate_elementwise(layer: Layer, node: ir.Node) -> None:
    computed = [x for x in _graph.present_inputs(node) if known_floats(x) is None]
    if not computed:
        raise Unsupported("it computes a constant")
    x = max(computed, key=lambda value: _graph.rank(value) or 0)
    program = Program(layer, x)
    if require_tensor(x).is_integer():
        require_float(x)
    program.absorb_chain(node)
    program.finish(Step("map", name=layer.name))


def _translate_float8(layer: Layer, node: ir.Node) -> None:
    program = Program(layer, first_input(node))
    if not program.absorb_float8(node):
        raise Unsupported("fp8 needs a saturating Q and then a DQ, with one and the same scale")
    program.finish(Step("map", name=layer.name))


def translate_conversion(layer: Layer, node: ir.Node) -> None:
    """A Cast, a Q or a DQ. One that keeps every value is no step: readers read what it reads."""
    x, y = first_input(node), node.outputs[0]
    if FLOAT8 in (x.dtype, y.dtype):
        _translate_float8(layer, node)
        return
    source, target = require_tensor(x), require_tensor(y)
    if known_floats(y) is not None:
        raise Unsupported("it computes a constant")
    if node.op_type == "DequantizeLinear":
        if (grid := grid_of(node, "DequantizeLinear")) is None:
            raise Unsupported("it has no single, positive fp32 scale")
        layer.outputs[y] = layer.read(x, grid)
        return
    is_cast = node.op_type != "QuantizeLinear"
    widens = target == FLOAT or (target in _graph.HALF_TYPES and source.bitwidth <= 8)
    if is_cast and (source == target or widens):
        layer.outputs[y] = layer.read(x, None if source == target else Type(source))
        return
    program = Program(layer, x, layer.read(x, Type(source)))
    to = program.absorb_conversion(node, may_truncate=True)
    if to is None and is_cast:
        raise Unsupported("runtimes differ on values that do not fit its type")
    if to is None:
        blocked = attribute(node, "block_size") or not grid_of(node, "QuantizeLinear")
        raise Unsupported(
            "it has no single, positive fp32 scale"
            if blocked
            else "four bits cannot leave a region"
        )
    program.finish(Step("map", name=layer.name), to)
