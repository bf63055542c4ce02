"""Random inputs for a model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._errors import ConvpackError
from convpack._graph import Array
from convpack._rewriter.verify.evaluate import CannotRun

Shapes = Mapping[str, Sequence[int]]

_MOST_ELEMENTS = 2**31


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def check_shapes(model: ir.Model, shapes: Shapes) -> None:
    inputs = {value.name: value for value in required_inputs(model)}
    for name, shape in shapes.items():
        if name not in inputs:
            known = ", ".join(map(repr, inputs))
            raise ConvpackError(f"the model has no input {name!r}: its inputs are {known}")
        declared = inputs[name].shape
        sizes = _graph.static_dims(inputs[name]) if declared is not None else [None] * len(shape)
        fits = len(sizes) == len(shape) and all(
            given > 0 and size in (None, given) for size, given in zip(sizes, shape, strict=True)
        )
        if not fits:
            raise ConvpackError(f"input {name!r} has shape {declared}, which {list(shape)} is not")


def open_inputs(model: ir.Model, shapes: Shapes) -> list[str]:
    """The inputs with sizes beyond the batch that neither the model nor `shapes` gives."""
    return [
        value.name or ""
        for value in required_inputs(model)
        if value.name not in shapes
        and (value.shape is None or None in _graph.static_dims(value)[1:])
    ]


def random_feeds(
    model: ir.Model,
    shapes: Shapes,
    open_sizes: Sequence[int],
    open_batch: int = 1,
    flags: bool = True,
) -> dict[str, Array]:
    """Normal random floats, integers of 1 and booleans of `flags`.

    An open first axis gets `open_batch`, and the others take turns at `open_sizes`, unless
    `shapes` sets an axis of the same name.
    """
    inputs = required_inputs(model)
    named = {
        dim.value: size
        for value in inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name or "", ()), strict=False)
        if isinstance(dim, ir.SymbolicDim) and dim.value
    }
    generator = np.random.default_rng(0)
    feeds = {}
    for value in inputs:
        name, dtype = value.name or "", value.dtype
        if not isinstance(value.type, ir.TensorType) or dtype in (None, ir.DataType.STRING):
            raise CannotRun(f"input {name!r} is not a tensor of numbers")
        if name not in shapes and value.shape is None:
            raise CannotRun(f"input {name!r} has no shape")
        assert dtype is not None
        shape = shapes.get(name) or [
            named.get(
                getattr(dim, "value", ""),
                open_sizes[axis % len(open_sizes)] if axis else open_batch,
            )
            if size is None
            else size
            for axis, (dim, size) in enumerate(
                zip(value.shape or (), _graph.static_dims(value), strict=True)
            )
        ]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise CannotRun(f"input {name!r} has more than {_MOST_ELEMENTS:,} elements")
        if dtype.is_floating_point():
            feeds[name] = np.asarray(generator.standard_normal(shape, np.float32), dtype.numpy())
        elif dtype == ir.DataType.UINT8:
            feeds[name] = generator.integers(0, 256, shape, np.uint8)
        else:
            feeds[name] = np.full(shape, flags if dtype == ir.DataType.BOOL else 1, dtype.numpy())
    return feeds
