"""Cases of the 8-bit operators, and their oracle in NumPy's 64-bit integers."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from convpack._operators import QuantizedConv, QuantizedMaxPool
from convpack._operators.base import channels_first, permutation
from convpack._operators.functions import embed_functions
from convpack._operators.quantized import RANGES
from support.cases import feeds_of, window
from support.sessions import exposed_session, stock_session

BYTE_TYPES = {"int8": ir.DataType.INT8, "uint8": ir.DataType.UINT8}

# Scales that are powers of two leave floats nothing to round, so that results must be equal.
EPILOGUE = {"inner_scale": 0.25, "inner_min": -100, "inner_max": 155, "residual": "before"}
EPILOGUE |= {
    "residual_scale": 0.125,
    "residual_zero_point": 77,
    "activation": "relu",
    "y_scale": 0.5,
    "y_zero_point": 3,
}


@dataclasses.dataclass
class ByteCase:
    """Shapes are channels-first. `fill` gives the one value of all of x, and of all weights."""

    operator: object
    x: tuple
    fill: tuple | None = None


def quantized_conv(x, filters, size=1, fill=None, **rest):
    fields = window(x, size, **rest)
    fields.setdefault("residual_layout", fields["y_layout"])
    return ByteCase(QuantizedConv(channels=x[1], filters=filters, **fields), x, fill)


def quantized_pool(x, size, **rest):
    return ByteCase(QuantizedMaxPool(**window(x, size, **rest)), x)


def _laid_out(array, layout):
    return np.ascontiguousarray(array.transpose(permutation(channels_first(len(layout)), layout)))


def _windows(operator, x, fill):
    axes = len(operator.kernel_shape)
    pads = [(0, 0), (0, 0), *zip(operator.pads[:axes], operator.pads[axes:], strict=True)]
    padded = np.pad(x.astype(np.int64), pads, constant_values=fill)
    all_windows = sliding_window_view(padded, operator.spans(), tuple(range(2, 2 + axes)))
    return all_windows[
        (..., *(slice(None, None, n) for n in (*operator.strides, *operator.dilations)))
    ]


def exact_sums(conv, x, weights):
    """Of (x - zero point) times the weights. Doubles hold these exactly, and multiply faster."""
    windows = np.moveaxis(
        _windows(conv, x, conv.x_zero_point) - conv.x_zero_point, 1, len(x.shape) - 1
    )
    pixels, depth = windows.shape[: x.ndim - 1], weights[0].size
    rows = windows.reshape(-1, conv.group, depth).swapaxes(0, 1).astype(np.float64)
    sums = rows @ weights.reshape(conv.group, -1, depth).swapaxes(1, 2).astype(np.float64)
    return np.moveaxis(sums.swapaxes(0, 1).reshape(*pixels, conv.filters), -1, 1).astype(np.int64)


def expectation(case, dtype, generator):
    """The node's inputs by name, and its result.

    Half of the filters have a scale of 1, and a bias that brings the first pixel's sum into range.
    That holds the sum itself to the oracle's, to the last bit.
    """
    operator, (lowest, highest) = case.operator, RANGES[dtype]

    def random(shape, kind=dtype):
        return generator.integers(*RANGES[kind], shape, endpoint=True).astype(kind.numpy())

    x = np.full(case.x, case.fill[0], dtype.numpy()) if case.fill else random(case.x)
    operands = {"x": _laid_out(x, operator.x_layout)}
    if isinstance(operator, QuantizedMaxPool):
        y = _windows(operator, x, lowest).max(tuple(range(x.ndim, 2 * x.ndim - 2)))
        return operands, _laid_out(y.astype(dtype.numpy()), operator.y_layout)

    shape = operator.plain().standard_weights_shape()
    weights = (
        np.full(shape, case.fill[1], np.int8) if case.fill else random(shape, ir.DataType.INT8)
    )
    sums, per_filter = exact_sums(operator, x, weights), (-1, *[1] * (x.ndim - 2))
    by_filter = np.moveaxis(sums, 1, 0).reshape(operator.filters, -1)
    first = by_filter[:, 0] if by_filter.size else np.zeros(operator.filters, np.int64)
    bias = generator.integers(0, 60, operator.filters) - first
    spread = 2.0 ** -math.ceil(math.log2(200 * math.sqrt(weights[0].size)))
    table = np.where(np.arange(operator.filters) % 2, spread, 1).astype(np.float32)
    offset = generator.integers(-3, 3, operator.filters).astype(np.float32)
    folded = bias - operator.x_zero_point * weights.reshape(len(weights), -1).sum(1, dtype=np.int64)
    operands |= {
        "weights": operator.pack(weights),
        "table": np.stack([table, offset]),
        "bias": folded[None].astype(np.int32),
    }

    y = ((sums + bias.reshape(per_filter)).astype(np.float32) * table.reshape(per_filter)).astype(
        np.float64
    )
    y += offset.reshape(per_filter)
    if operator.inner_scale:
        y = np.clip(np.rint(y), operator.inner_min, operator.inner_max) * operator.inner_scale
    if operator.residual != "none":
        residual = random(y.shape)
        operands["residual"] = _laid_out(residual, operator.residual_layout)
        y += (residual.astype(np.int64) - operator.residual_zero_point) * operator.residual_scale
    y = {"identity": y, "relu": np.maximum(y, 0)}[operator.activation]
    y = np.clip(np.rint(y / operator.y_scale) + operator.y_zero_point, lowest, highest)
    return operands, _laid_out(y.astype(dtype.numpy()), operator.y_layout)


def model_of_bytes(operators, all_operands):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 19}, name="cases")
    for index, (operator, operands) in enumerate(zip(operators, all_operands, strict=True)):
        inputs = [
            ir.val(f"{index}.{name}", ir.DataType.from_numpy(array.dtype))
            for name, array in operands.items()
        ]
        graph.inputs.extend(inputs)
        graph.append(
            operator.to_node(inputs, ir.val(f"{index}.y", inputs[0].dtype), f"node{index}")
        )
        graph.outputs.append(graph[-1].outputs[0])
    model = ir.Model(graph, ir_version=10)
    embed_functions(model)
    return ir.to_proto(model)


def check_bytes(cases, device, arithmetic):
    """`device` may be "function"."""
    generator = np.random.default_rng(0)
    operands, results = zip(
        *(expectation(case, BYTE_TYPES[arithmetic], generator) for case in cases), strict=True
    )
    model = model_of_bytes([case.operator for case in cases], operands)
    if device != "function":
        del model.functions[:]
    session = stock_session(model) if device == "function" else exposed_session(model, device)
    for case, want, got in zip(cases, results, session.run(None, feeds_of(operands)), strict=True):
        np.testing.assert_array_equal(got, want, str(case), strict=True)
