"""Checks each folded constant against the tensor that the original computes."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._rewriter.canonical.compact import broadcasts_to
from convpack._rewriter.canonical.origins import HALF_TOLERANCE, ORIGIN
from convpack._rewriter.verify.advice import Mismatch
from convpack._rewriter.verify.compare import relative_error

Folded = Mapping[str, ir.Value]
"""By the names of the original's tensors."""


def verify_constants(folded: Folded, results: Sequence[Array]) -> None:
    for (name, value), expected in zip(folded.items(), results, strict=True):
        origin, actual = value.meta[ORIGIN], _graph.constant(value)
        assert actual is not None and value.dtype is not None
        if origin.is_repeated and broadcasts_to(actual, expected.shape):
            actual = np.broadcast_to(actual, expected.shape)
        if value.dtype.is_floating_point():
            is_right = relative_error(expected, actual) <= origin.tolerance
        elif value.dtype.bitwidth <= 16:
            is_right = relative_error(expected, actual) <= HALF_TOLERANCE
        else:
            is_right = np.array_equal(expected, actual)
        if not is_right:
            raise Mismatch(
                f"verification failed at node {origin.node.name!r}: the constant {name!r} was "
                "folded wrongly",
                origin.node,
            )


def with_rounded_constants(original: ir.Model, folded: Folded) -> ir.Model:
    """Once widened, the original would no longer round the half constants that it computes.

    So their readers get the folded ones. The nodes that compute them stay, to verify those.
    """
    rounded = {name: x for name, x in folded.items() if x.meta[ORIGIN].was_rounded}
    if not rounded:
        return original
    model = original.clone()
    editor = _graph.Editor(model)
    for node, value in [(n, y) for n in model.graph for y in n.outputs if y.name in rounded]:
        constant, uses = rounded[value.name or ""], list(value.uses())
        given = ir.Value(
            name=editor.name(f"{value.name}/rounded"),
            type=constant.type,
            shape=constant.shape,
            const_value=constant.const_value,
        )
        model.graph.register_initializer(given)
        if constant.meta[ORIGIN].is_repeated:
            sizes = editor.node("Shape", [value], editor.name(f"{given.name}/sizes"), None, None)
            name = editor.name(f"{given.name}/repeated")
            repeat = editor.node("Expand", [given, *sizes.outputs], name, None, None)
            model.graph.insert_after(node, [sizes, repeat])
            given = repeat.outputs[0]
        for reader, index in uses:
            reader.replace_input_with(index, given)
    return model
