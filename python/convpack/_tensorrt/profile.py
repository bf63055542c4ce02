"""The range of input shapes that an engine is built for."""

from collections.abc import Mapping

import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._rewriter.verify.feeds import Shapes, check_shapes, required_inputs

Profile = Mapping[str, list[list[int]]]
"""The smallest, the optimal and the largest shape of each input with open sizes."""


def make_profile(model: ir.Model, smallest: Shapes, optimal: Shapes, largest: Shapes) -> Profile:
    """As in trtexec, a range that is given only in part is completed from what is there."""
    for shapes in (smallest, optimal, largest):
        check_shapes(model, shapes)
    profile = {}
    for value in required_inputs(model):
        name = value.name or ""
        if value.shape is not None and None not in _graph.static_dims(value):
            continue
        middle = optimal.get(name) or largest.get(name) or smallest.get(name)
        if middle is None:
            raise ConvpackError(f"input {name!r} has open sizes: give --opt-shapes {name}:1x3x...")
        shapes_of_input = [
            list(smallest.get(name, middle)),
            list(middle),
            list(largest.get(name, middle)),
        ]
        same_rank = len({len(shape) for shape in shapes_of_input}) == 1
        if not same_rank or any(not a <= b <= c for a, b, c in zip(*shapes_of_input, strict=True)):
            raise ConvpackError(
                f"the shapes of input {name!r} must grow from minimum to optimum to maximum"
            )
        profile[name] = shapes_of_input
    return profile
