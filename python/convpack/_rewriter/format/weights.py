"""The five flat tensors in which a region's constants lie."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convpack._graph import PACKED_TYPES, Array
from convpack._rewriter.format.steps import TYPES, Step
from convpack._rewriter.format.text import MalformedSteps

FLAT_TYPES = {name: TYPES[name] for name in ("f32", "f16", "bf16", "i8", "i16")}


def constants_by_flat(steps: Sequence[Step]) -> dict[ir.DataType, list[Step]]:
    found: dict[ir.DataType, list[Step]] = {dtype: [] for dtype in FLAT_TYPES.values()}
    for step in steps:
        if step.kind == "constant":
            dtype = step.type.dtype
            found[ir.DataType.INT8 if dtype in PACKED_TYPES else dtype].append(step)
    return found


def stored_size(constant: Step) -> int:
    size = math.prod(constant["shape"])
    return int((size + 1) // 2 if constant.type.dtype in PACKED_TYPES else size)


def flat_tensor(constants: Sequence[Step], dtype: ir.DataType, name: str) -> ir.TensorProtocol:
    """Joined only when it is written, so that the weights are not in memory twice."""

    def joined() -> ir.TensorProtocol:
        return ir.Tensor(np.concatenate([_stored(step) for step in constants]), dtype)

    return ir.LazyTensor(joined, dtype, ir.Shape([sum(map(stored_size, constants))]), name=name)


def _stored(constant: Step) -> Array:
    if constant.type.dtype not in PACKED_TYPES:
        return constant.data.reshape(-1)
    nibbles = np.zeros(2 * stored_size(constant), np.uint8)
    nibbles[: constant.data.size] = constant.data.astype(np.int8).view(np.uint8).reshape(-1) & 15
    return np.asarray(nibbles[::2] | nibbles[1::2] << 4).view(np.int8)


def fill_constants(steps: Sequence[Step], flats: Mapping[ir.DataType, Array]) -> None:
    for dtype, constants in constants_by_flat(steps).items():
        rest = flats.get(dtype, np.zeros(0)).reshape(-1)
        for step in constants:
            size, shape = stored_size(step), step["shape"]
            if len(rest) < size:
                raise MalformedSteps(f"step {steps.index(step)} needs more weights than there are")
            part, rest = rest[:size], rest[size:]
            if step.type.dtype in PACKED_TYPES:
                raw = part.view(np.uint8)
                nibbles = np.stack([raw & 15, raw >> 4], 1).reshape(-1)[: math.prod(shape)]
                part = nibbles.view(step.type.dtype.numpy())
            step.data, step.dims = part.reshape(shape), shape
