"""What a node's time is held against: the least that this GPU could need, and cuDNN's time."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._bench.survey import NodeTiming
from convpack._graph import Array
from convpack._operators.base import Operator
from convpack._operators.chains import Chain
from convpack._operators.conv import ConvBiasAct, WithFilters
from convpack._operators.conv_transpose import ConvTransposeBiasAct
from convpack._operators.pointwise import Pointwise, WithParts
from convpack._operators.pools import GlobalPool
from convpack._operators.quantized import IntegerConvTranspose, IntegerShiftConv, QuantizedConv
from convpack._operators.shifts import ShiftConv, WithShift

# A replay of one small node would time the host. So a graph holds this many, less one of one.
_COPIES = 9


@dataclass(frozen=True)
class PlainConv:
    """A convolution within a node, without what is fused with it."""

    operator: WithFilters
    batch: int
    size: tuple[int, ...]

    def result_size(self) -> tuple[int, ...]:
        conv = self.operator
        axes = zip(self.size, conv.total_pads(), conv.spans(), conv.strides, strict=True)
        same = conv.auto_pad != "NOTSET"
        return tuple(
            (n - 1 if same else n + pads - span) // step + 1 for n, pads, span, step in axes
        )

    def operations(self) -> int:
        conv = self.operator
        pixels = self.size if isinstance(conv, ConvTransposeBiasAct) else self.result_size()
        weights = math.prod(conv.kernel_shape) * conv.filters * conv.channels // conv.group
        return 2 * self.batch * math.prod(pixels) * weights


def plain_convs(operator: Operator, x_shape: list[int]) -> list[PlainConv]:
    sizes = dict(zip(operator.x_layout, x_shape, strict=True))
    size = tuple(sizes[axis] for axis in "DHW" if axis in sizes) or (1, 1)
    layers = (
        [layer for _, layer in operator.layers()] if isinstance(operator, Chain) else [operator]
    )
    found = []
    for layer in (
        each.plain() if isinstance(each, QuantizedConv | IntegerConvTranspose) else each
        for each in layers
    ):
        if isinstance(layer, GlobalPool):
            size = (1, 1)
        elif isinstance(layer, Pointwise | ShiftConv | IntegerShiftConv):
            channels = sum(layer.parts) if isinstance(layer, WithParts) else sizes["C"]
            strides = layer.strides if isinstance(layer, WithShift) else (1, 1)
            found.append(PlainConv(_pointwise(channels, layer.filters, strides), sizes["N"], size))
        elif isinstance(layer, WithFilters):
            found.append(PlainConv(layer, sizes["N"], size))
            size = found[-1].result_size()
    return found


def _pointwise(channels: int, filters: int, strides: tuple[int, ...]) -> ConvBiasAct:
    return ConvBiasAct(
        x_layout="NCHW",
        y_layout="NCHW",
        channels=channels,
        filters=filters,
        kernel_shape=(1, 1),
        strides=strides,
        dilations=(1, 1),
        pads=(0, 0, 0, 0),
    )


def floor_microseconds(node: NodeTiming) -> float:
    """To do the products at the rate of a large one, or to move each tensor once."""
    moved = sum(
        math.prod(shape) * dtype.itemsize
        for dtype, shape in zip(node.types, node.shapes, strict=True)
    )
    operations = sum(conv.operations() for conv in plain_convs(node.operator, node.shapes[0]))
    speed_up = 2 if node.types[0].itemsize <= 1 else 1  # Of tensor cores on bytes.
    return max(
        operations / speed_up / operations_per_microsecond(_timed_type(node)),
        moved / bytes_per_microsecond(),
    )


def cudnn_microseconds(node: NodeTiming) -> float | None:
    """Of the node's convolutions alone, each in its better layout. None if it has none."""
    convs = plain_convs(node.operator, node.shapes[0])
    times = [min(_cudnn(conv, _timed_type(node), last) for last in (True, False)) for conv in convs]
    return sum(times) if times else None


def _timed_type(node: NodeTiming) -> ir.DataType:
    """ONNX Runtime has no bf16 or integer convolution on CUDA, so those are timed in fp16."""
    return ir.DataType.FLOAT if node.types[0] == ir.DataType.FLOAT else ir.DataType.FLOAT16


@functools.cache
def operations_per_microsecond(dtype: ir.DataType) -> float:
    side = 4096
    x = _random((side, side), dtype)
    return 2 * side**3 / _microseconds_each("MatMul", x, x.shape, {}, {})


@functools.cache
def bytes_per_microsecond() -> float:
    x = _random((2**25,), ir.DataType.FLOAT)
    return 2 * x.nbytes / _microseconds_each("Mul", x, (1,), {}, {})


@functools.cache
def _cudnn(conv: PlainConv, dtype: ir.DataType, channels_last: bool) -> float:
    operator = conv.operator
    assert isinstance(operator, ConvBiasAct | ConvTransposeBiasAct)
    op_type = "Conv" if isinstance(operator, ConvBiasAct) else "ConvTranspose"
    attributes = operator.standard_window() | {"group": operator.group}
    shape = (*conv.size, operator.channels) if channels_last else (operator.channels, *conv.size)
    x, settings = (
        _random((conv.batch, *shape), dtype),
        {"prefer_nhwc": "1"} if channels_last else {},
    )
    return _microseconds_each(op_type, x, operator.standard_weights_shape(), attributes, settings)


def _random(shape: tuple[int, ...], dtype: ir.DataType, seed: int = 0) -> Array:
    """Zeros would run faster than real data does."""
    values = np.random.default_rng(seed).standard_normal(min(math.prod(shape), 100_003), np.float32)
    return np.resize(values.astype(dtype.numpy()), shape)


def _microseconds_each(
    op_type: str,
    x: Array,
    weights: tuple[int, ...],
    attributes: dict[str, Any],
    settings: dict[str, str],
) -> float:
    def milliseconds(copies: int) -> float:
        model = _repeated(op_type, x, weights, attributes, copies, transposes=bool(settings))
        return DeviceRun(model, {"x": x}, GRAPH | settings, warm_up_runs=3).median_milliseconds(
            seconds=0
        )

    return 1000 * (milliseconds(_COPIES) - milliseconds(1)) / (_COPIES - 1)


def _repeated(
    op_type: str,
    x: Array,
    weights: tuple[int, ...],
    attributes: dict[str, Any],
    copies: int,
    transposes: bool,
) -> ir.Model:
    """With `prefer_nhwc`, the runtime's own transpositions cancel those around each node."""
    dtype, tape = ir.DataType.from_numpy(x.dtype), ir.tape.Tape()
    source = operand = ir.val("x", dtype, list(x.shape))
    if transposes:
        operand = tape.op("Transpose", [source], {"perm": [0, x.ndim - 1, *range(1, x.ndim - 1)]})
    outputs = []
    for copy in range(copies):
        # The runtime would merge nodes with equal inputs.
        constant = tape.initializer(ir.tensor(_random(weights, dtype, copy), name=f"weights{copy}"))
        y = tape.op(op_type, [operand, constant], attributes)
        if transposes:
            y = tape.op("Transpose", [y], {"perm": [0, *range(2, x.ndim), 1]})
        y.dtype = dtype
        outputs.append(y)
    graph = ir.Graph(
        [source],
        outputs,
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": 17},
        name="repeated",
    )
    return ir.Model(graph, ir_version=10)
