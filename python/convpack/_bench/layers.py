"""What a layer's time is held against: the least that this GPU could need, and cuDNN's time."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack._bench.device_run import GRAPH, DeviceRun
from convpack._bench.survey import LayerTiming
from convpack._graph import Array
from convpack._rewriter.format.steps import PRODUCTS, Step

# A replay of one small node would time the host. So a graph holds this many, less one of one.
_COPIES = 9


@dataclass(frozen=True)
class PlainProduct:
    """A convolution or a matrix product within a layer, without what is fused with it."""

    op_type: str
    attributes: tuple[tuple[str, Any], ...]
    x: tuple[int, ...]
    weights: tuple[int, ...]
    y: tuple[int, ...]
    dtype: ir.DataType
    """Of the weights."""

    def operations(self) -> int:
        if self.op_type == "MatMul":
            return 2 * math.prod(self.x) * self.y[-1]
        rows = self.x if self.op_type == "ConvTranspose" else self.y
        return 2 * math.prod(rows) * math.prod(self.weights[1:])

    def timed_type(self) -> ir.DataType:
        """ONNX Runtime has no bf16 or integer convolution on CUDA, so those are timed in fp16."""
        return ir.DataType.FLOAT if self.dtype == ir.DataType.FLOAT else ir.DataType.FLOAT16


def plain_products(layer: LayerTiming) -> list[PlainProduct]:
    return [_plain_product(step, layer) for step in layer.steps if step.kind in PRODUCTS]


def _plain_product(step: Step, layer: LayerTiming) -> PlainProduct:
    x, weights, y = (layer.shapes[each] for each in (step["x"], step["w"], step))
    dtype = step["w"].type.dtype
    if step.kind == "matmul":
        return PlainProduct("MatMul", (), x, (x[-1], y[-1]), y, dtype)
    names = ("group", "strides", "dilations", "pads", "output_padding")
    attributes = {name: step[name] for name in names if name in step.settings}
    if same := step.get("same"):
        del attributes["pads"]
        attributes["auto_pad"] = f"SAME_{same.upper()}"
    op_type = "Conv" if step.kind == "conv" else "ConvTranspose"
    return PlainProduct(op_type, tuple(attributes.items()), x, weights, y, dtype)


def moved_bytes(layer: LayerTiming) -> float:
    """Of what the layer reads from others, and of its result."""
    reads = {x for step in layer.steps for x in step.reads()} - set(layer.steps)
    return sum(
        math.prod(layer.shapes[step]) * step.type.dtype.itemsize
        for step in (*reads, layer.steps[-1])
    )


def floor_microseconds(layer: LayerTiming) -> float:
    """To do the products at the rate of a large one, or to move each tensor once."""
    arithmetic = sum(
        product.operations()
        / (2 if product.dtype.itemsize <= 1 else 1)  # Tensor cores are twice as fast on bytes.
        / operations_per_microsecond(product.timed_type())
        for product in plain_products(layer)
    )
    return max(arithmetic, moved_bytes(layer) / bytes_per_microsecond())


def cudnn_microseconds(layer: LayerTiming) -> float | None:
    """Of the layer's products alone, each in its better layout. None if it has none."""
    times = [
        min(_stock(product, last) for last in {False, product.op_type != "MatMul"})
        for product in plain_products(layer)
    ]
    return sum(times) if times else None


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
def _stock(product: PlainProduct, channels_last: bool) -> float:
    shape = (product.x[0], *product.x[2:], product.x[1]) if channels_last else product.x
    return _microseconds_each(
        product.op_type,
        _random(shape, product.timed_type()),
        product.weights,
        dict(product.attributes),
        {"prefer_nhwc": "1"} if channels_last else {},
    )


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

    many, one = milliseconds(_COPIES), milliseconds(1)
    # Another user of the GPU can hold up the shorter run. The longer one's mean is still a bound.
    return 1000 * ((many - one) / (_COPIES - 1) if many > one else many / _COPIES)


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
