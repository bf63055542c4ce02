"""Masks and biases that are constants, but which the model repeats for each image at run time."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array, first_input, is_standard
from convpack._rewriter.layers.layer import Scope

_DEEPEST = 4


class Repeated(NamedTuple):
    array: Array
    """It broadcasts to the value."""
    nodes: list[ir.Node]


def find_repeated(scope: Scope, value: ir.Value, room: int = _DEEPEST) -> Repeated | None:
    if (array := _graph.constant(value)) is not None:
        return Repeated(array, [])
    node = value.producer()
    if node is None or not room or not scope.allowed(node):
        return None
    is_repeat = is_standard(node, "Expand") and scope.has_sizes_of(node)
    if not is_repeat and not is_standard(node, "Where", "Not"):
        return None
    inputs = [first_input(node)] if is_repeat else _graph.present_inputs(node)
    parts = list(filter(None, (find_repeated(scope, x, room - 1) for x in inputs)))
    if len(parts) < len(inputs) or sum(part.array.size > 1 for part in parts) > 1:
        return None
    arrays = [part.array for part in parts]
    array = np.where(*arrays) if len(arrays) == 3 else arrays[0] if is_repeat else ~arrays[0]
    return Repeated(array, [*(each for part in parts for each in part.nodes), node])
