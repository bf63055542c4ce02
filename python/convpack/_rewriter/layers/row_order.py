"""PyTorch's MultiheadAttention swaps tokens and images before its first product.

A linear layer treats each row by itself, so it can take the rows in the order in which they lie.
"""

import dataclasses

from convpack import _graph
from convpack._rewriter.format.steps import in_order
from convpack._rewriter.layers.layer import Layer


def read_rows_as_stored(layer: Layer) -> None:
    """Moves such a Transpose from before a plain linear layer to after it."""
    for step in in_order(layer.outputs.values()):
        x = layer.inputs.get(step["x"]) if step.kind == "matmul" and not step.program else None
        swap = x.producer() if x and len(layer.inputs) == 1 else None
        if not swap or not _graph.transposes(swap, [1, 0, 2]) or not layer.scope.is_free(swap):
            continue
        if swap.graph is not layer.anchor.graph or layer.scope.grids or len(step.dims) != 3:
            continue
        settings = step.settings | {"x": layer.read(swap.inputs[0])}
        dims = (step.dims[1], step.dims[0], step.dims[2])
        product = dataclasses.replace(step, settings=settings, dims=dims)
        product.result = step.result or "+".join(y.name or "" for y in layer.outputs) + "/swapped"
        step.kind, step.settings, step.result = "transpose", {"x": product, "perm": (1, 0, 2)}, ""
        layer.borrow([swap])
        layer.drop_unread_inputs()
