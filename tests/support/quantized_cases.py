"""Cases of the operators on integers, and their oracle in fp64, where all sums are exact."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from support import opset1 as operators
from support.cases import feeds_of, layouts, per_axis, window
from support.direct import reference_conv, reference_shift
from support.opset1.base import channels_first, permutation
from support.opset1.functions import embed_functions
from support.opset1.integers import RANGES
from support.opset1.quantized import Requantized
from support.opset1.shifts import encode_runs
from support.sessions import exposed_session, stock_session

INTEGER_TYPES = {dtype.name.lower(): dtype for dtype in RANGES}
BYTE_TYPES = {name: INTEGER_TYPES[name] for name in ("int8", "uint8")}

# Scales that are powers of two leave floats nothing to round, so that results must be equal.
EPILOGUE = {"inner_scale": 0.25, "inner_min": -100, "inner_max": 155, "residual": "before"}
EPILOGUE |= {
    "residual_scale": 0.125,
    "residual_zero_point": 7,
    "activation": "relu",
    "y_scale": 0.5,
    "y_zero_point": 3,
}
GRIDS = {"x_scale": 0.25, "x_zero_point": 5, "y_scale": 0.5, "y_zero_point": 3}


@dataclasses.dataclass
class IntegerCase:
    """Shapes are channels-first. `fill` gives the one value of all of x, and of all weights."""

    operator: object
    x: tuple
    fill: tuple | None = None
    residual: tuple | None = None


def _with_residual(kind, x, fields, fill=None, residual_shape=None, **rest):
    fields.setdefault("residual_layout", fields["y_layout"])
    return IntegerCase(kind(**fields, **rest), x, fill, residual_shape)


def quantized_conv(x, filters, size=1, fill=None, to_float=False, **rest):
    """With `weight_bits`, it is an IntegerConv."""
    kind = operators.IntegerConv if "weight_bits" in rest else operators.QuantizedConv
    return _with_residual(
        operators.IntegerConvToFloat if to_float else kind,
        x,
        window(x, size, **rest),
        fill,
        channels=x[1],
        filters=filters,
    )


def integer_transpose(x, filters, size, output_padding=0, fill=None, **rest):
    fields, extra = window(x, size, **({"pads": 0} | rest)), per_axis(output_padding, len(x) - 2)
    return _with_residual(
        operators.IntegerConvTranspose,
        x,
        fields,
        fill,
        channels=x[1],
        filters=filters,
        output_padding=extra,
    )


def integer_shift_conv(x, filters, directions, **rest):
    shifts = encode_runs(map(directions, range(x[1])))
    return _with_residual(
        operators.IntegerShiftConv, x, layouts(x, **rest), filters=filters, shifts=shifts
    )


def quantized_pool(x, size, **rest):
    return IntegerCase(operators.QuantizedMaxPool(**window(x, size, **rest)), x)


def integer_pool(x, reduction, size=None, **rest):
    if size is None:
        return IntegerCase(
            operators.IntegerGlobalPool(reduction=reduction, **layouts(x, **GRIDS, **rest)), x
        )
    return IntegerCase(
        operators.IntegerPool(reduction=reduction, **window(x, size, **GRIDS, **rest)), x
    )


def elementwise(x, operation, residual_shape=None, **rest):
    fields = layouts(
        x, operation=operation, residual_scale=0.125, residual_zero_point=2, **GRIDS, **rest
    )
    return _with_residual(operators.IntegerElementwise, x, fields, residual_shape=residual_shape)


def quantize(x, **rest):
    return IntegerCase(operators.Quantize(**layouts(x, y_scale=0.5, y_zero_point=3, **rest)), x)


def dequantize(x, **rest):
    return IntegerCase(operators.Dequantize(**layouts(x, x_scale=0.25, x_zero_point=5, **rest)), x)


def one_of_each(x):
    """In 8 bits."""
    return [
        quantized_conv(x, 16, 3, **EPILOGUE),
        quantized_conv(x, 16, 3, weight_bits=4, **EPILOGUE),
        quantized_conv(x, 8, 3, weight_bits=8, to_float=True, residual="before"),
        integer_transpose(x, 16, 3, stride=2, weight_bits=8, x_zero_point=4, **EPILOGUE),
        integer_shift_conv(x, 16, lambda c: (0, c // 16, -1), x_zero_point=4, **EPILOGUE),
        quantized_pool(x, 3, stride=2),
        integer_pool(x, "average", 2, pads=0),
        integer_pool(x, "max"),
        elementwise(x, "add"),
        quantize(x, extra_channels=1),
        dequantize(x),
    ]


def _laid_out(array, layout):
    return np.ascontiguousarray(array.transpose(permutation(channels_first(len(layout)), layout)))


def exact_sums(operator, x, weights):
    x, weights = (torch.from_numpy(a.astype(np.float64)) for a in (x, weights))
    if isinstance(operator, operators.IntegerShiftConv):
        runs = np.reshape(operator.shifts, (-1, 4)).tolist()
        sums = functional.conv2d(
            reference_shift(x, runs, operator.strides, operator.border, operator.frames),
            weights[..., None, None],
        )
        return sums.numpy().astype(np.int64)
    axes = len(operator.strides)
    pads = list(zip(operator.pads[:axes], operator.pads[axes:], strict=True))
    if isinstance(operator, operators.IntegerConvTranspose):
        transpose = getattr(functional, f"conv_transpose{axes}d")
        whole = transpose(
            x,
            weights,
            None,
            operator.strides,
            0,
            operator.output_padding,
            operator.group,
            operator.dilations,
        )
        sums = functional.pad(whole, [-side for pair in reversed(pads) for side in pair])
    else:
        sums = reference_conv(
            x, weights, operator.strides, pads, operator.dilations, groups=operator.group
        )
    return sums.numpy().astype(np.int64)


def _convolved(case, x, generator):
    """The constants, and the result before the residual.

    Half of the filters have a scale of 1, and a bias that brings the first pixel's sum into range.
    That holds the sum itself to the oracle's, to the last bit.
    """
    operator, per_filter = case.operator, (-1, *[1] * (x.ndim - 2))
    is_shift = isinstance(operator, operators.IntegerShiftConv)
    shape = (
        (operator.filters, operator.channels)
        if is_shift
        else operator.plain().standard_weights_shape()
    )
    half, zeros = 2 ** (operator.bits - 1), generator.integers(0, 16, operator.filters)
    weights = np.full(shape, case.fill[1]) if case.fill else generator.integers(-half, half, shape)
    if operator.bits == 4:
        weights = weights + 8 - zeros.reshape(-1, *[1] * (len(shape) - 1))
    sums = exact_sums(operator, x - operator.x_zero_point, weights)
    by_filter = np.moveaxis(sums, 1, 0).reshape(operator.filters, sums.size // operator.filters)
    bias = generator.integers(0, 4, operator.filters) - (by_filter[:, 0] if sums.size else 0)
    spread = 2.0 ** -math.ceil(math.log2(1.5 * half * math.sqrt(weights.size / operator.filters)))
    table = np.where(np.arange(operator.filters) % 2, spread, 1).astype(np.float32)
    offset = generator.integers(-3, 3, operator.filters).astype(np.float32)
    packed, folded = operator.stored(weights, bias, zeros)

    y = (sums + bias.reshape(per_filter)).astype(np.float32) * table.reshape(
        per_filter
    ) + offset.reshape(per_filter)
    if operator.inner_scale:
        y = np.clip(np.rint(y), operator.inner_min, operator.inner_max) * operator.inner_scale
    return {"weights": packed, "table": np.stack([table, offset]), "bias": folded}, y


def _pooled(operator, x):
    x, reduction = torch.from_numpy(x.astype(np.float32)), getattr(operator, "reduction", "max")
    if not hasattr(operator, "strides"):
        return (x.amax if reduction == "max" else x.mean)(
            tuple(range(2, x.dim())), keepdim=True
        ).numpy()
    arguments = x, operator.kernel_shape, operator.strides, operator.pads[:2]
    if reduction == "max":
        return functional.max_pool2d(*arguments, ceil_mode=bool(operator.ceil_mode)).numpy()
    return functional.avg_pool2d(
        *arguments, bool(operator.ceil_mode), bool(operator.count_include_pad)
    ).numpy()


def expectation(case, dtype, generator):
    """The node's inputs by name, and its result."""
    operator = case.operator

    def field(name, default):
        return getattr(operator, name, default)

    def random(shape):
        return generator.integers(*RANGES[dtype], shape, endpoint=True)

    x = np.full(case.x, case.fill[0]) if case.fill else random(case.x)
    operands = {"x": _laid_out(x, operator.x_layout).astype(dtype.numpy())}
    if isinstance(operator, Requantized):
        constants, y = _convolved(case, x, generator)
        operands |= constants
    elif isinstance(operator, operators.Quantize):
        y = (x * 0.75).astype(np.float32)
        operands = {"x": _laid_out(y, operator.x_layout), "sample": np.zeros((1, 2), dtype.numpy())}
        y = np.pad(y, [(0, 0), (0, operator.extra_channels), *[(0, 0)] * (x.ndim - 2)])
    else:
        y = (x - field("x_zero_point", 0)) * field("x_scale", 1)
        y = _pooled(operator, y) if "Pool" in type(operator).__name__ else y
    y = y.astype(np.float32)
    if "residual" in operator.input_names():
        residual = random(case.residual or y.shape)
        operands["residual"] = _laid_out(residual, operator.residual_layout).astype(dtype.numpy())
        other = ((residual - operator.residual_zero_point) * operator.residual_scale).astype(
            np.float32
        )
        y = y * other if field("operation", "add") == "multiply" else y + other
    y = {"identity": y, "relu": np.maximum(y, 0)}[field("activation", "identity")]
    if not isinstance(operator, operators.Dequantize | operators.IntegerConvToFloat):
        y = np.rint(y / field("y_scale", 1)) + field("y_zero_point", 0)
        y = np.clip(y, *RANGES[dtype]).astype(np.int32).astype(dtype.numpy())
    return operands, _laid_out(y, operator.y_layout)


def carried(array):
    """ONNX Runtime takes and gives no arrays of four bits."""
    return array.astype(np.float32) if ir.DataType.from_numpy(array.dtype).bitwidth == 4 else array


def integer_model(cases, all_operands, results):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="cases")

    def cast(value, array):
        dtype = ir.DataType.from_numpy(array.dtype)
        if value.dtype == dtype:
            return value
        # Unlike a Cast, these run on the GPU, to which no such tensor can be copied.
        narrow = dtype if dtype.bitwidth == 4 else value.dtype
        grid = [
            ir.val(f"{value.name}.{name}", const_value=ir.tensor(number))
            for name, number in [
                ("scale", np.ones((), np.float32)),
                ("zero", np.zeros((), narrow.numpy())),
            ]
        ]
        for constant in grid:
            graph.register_initializer(constant)
        op_type = "QuantizeLinear" if dtype == narrow else "DequantizeLinear"
        graph.append(
            ir.node(op_type, [value, *grid], outputs=[ir.val(f"{value.name}.cast", dtype)])
        )
        return graph[-1].outputs[0]

    for index, (case, operands, y) in enumerate(zip(cases, all_operands, results, strict=True)):
        inputs = []
        for name, array in operands.items():
            graph.inputs.append(
                ir.val(f"{index}.{name}", ir.DataType.from_numpy(carried(array).dtype))
            )
            inputs.append(cast(graph.inputs[-1], array))
        output = ir.val(f"{index}.y", ir.DataType.from_numpy(y.dtype))
        graph.append(case.operator.to_node(inputs, output, f"node{index}"))
        graph.outputs.append(cast(output, carried(y)))
    model = ir.Model(graph, ir_version=10)
    embed_functions(model)
    return ir.to_proto(model)


def check_integers(cases, device, arithmetic):
    """`device` may be "function"."""
    generator, dtype = np.random.default_rng(0), INTEGER_TYPES[arithmetic]
    operands, results = zip(*(expectation(case, dtype, generator) for case in cases), strict=True)
    model = integer_model(cases, operands, results)
    if device != "function":
        del model.functions[:]
    session = stock_session(model) if device == "function" else exposed_session(model, device)
    feeds = {name: carried(array) for name, array in feeds_of(operands).items()}
    for case, want, got in zip(cases, results, session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(got, carried(want), str(case), strict=True)
