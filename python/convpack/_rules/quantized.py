"""Convolutions of a DequantizeLinear (DQ), with weights from another.

    DQ -> Conv -> integer epilogue            =>   QuantizedConv in 8 bits, or else IntegerConv
    DQ -> Conv -> [activation]                =>   IntegerConvToFloat
    DQ -> ConvTranspose -> integer epilogue   =>   IntegerConvTranspose
    DQ -> Shift -> Conv -> integer epilogue   =>   IntegerShiftConv

Every rounding of the model is kept.
"""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators import is_fused, operator_of
from convpack._operators.base import channels_first
from convpack._operators.integers import RANGES
from convpack._operators.quantized import (
    MOST_DEPTH,
    IntegerConv,
    IntegerConvToFloat,
    IntegerConvTranspose,
    IntegerShiftConv,
    QuantizedConv,
    Requantized,
)
from convpack._operators.shifts import Shift
from convpack._rules.conv import filter_fields, too_many_phases, transposed_fields
from convpack._rules.grids import (
    Grid,
    Tail,
    activation_after,
    can_write,
    integer_epilogue,
    integers_of,
)
from convpack._rules.match import Allowed, Match, Unsupported, image_input, require_rank
from convpack._rules.shift import pointwise_strides, strided


def signed_weights(weights: Array | None, zero: Array | None) -> Array | None:
    """As int8 with no zero point, if they are symmetric."""
    if weights is None or zero is None or weights.dtype not in (np.int8, np.uint8):
        return None
    middle = 128 if weights.dtype == np.uint8 else 0
    return (weights.astype(np.int16) - middle).astype(np.int8) if np.all(zero == middle) else None


@dataclasses.dataclass(frozen=True)
class _Constant:
    """What a DQ of constants reads. Scales and zero points lie along `axis`."""

    node: ir.Node
    dtype: ir.DataType
    centred: Array
    zero: Array
    scale: Array

    @classmethod
    def of(cls, node: ir.Node, axis: int) -> "_Constant":
        values, scale, zero = (
            _graph.constant(node.inputs[0]),
            _graph.constant(node.inputs[1]),
            _graph.operand(node, 2, "", 0),
        )
        if values is None or scale is None or zero is None:
            raise Unsupported("the model computes its quantized weights at run time")
        dtype = ir.DataType.from_numpy(values.dtype)
        if not dtype.is_integer():
            raise Unsupported(f"there is no kernel for weights in {dtype.name.lower()}")
        is_along = (
            values.ndim > axis
            and _graph.attribute(node, "axis", 1) % values.ndim == axis
            and scale.shape == (values.shape[axis],)
        )
        if (scale.size > 1 and not is_along) or zero.size not in (1, scale.size):
            raise Unsupported("its scales are not one for each filter")
        zero = zero.astype(np.int64).reshape(-1)
        centred = values.astype(np.int64) - zero.reshape(-1, *[1] * (values.ndim - 1 - axis))
        return cls(node, dtype, centred, zero, scale.astype(np.float64).reshape(-1))


def _weight_bits(weights: _Constant, x: ir.DataType, may_pack: bool) -> int:
    if weights.dtype.bitwidth == 4 and x.bitwidth < 16 and may_pack:
        return 4
    bits = max(8, x.bitwidth)
    if weights.centred.min() < -(2 ** (bits - 1)) or weights.centred.max() >= 2 ** (bits - 1):
        if weights.dtype.bitwidth > bits:
            raise Unsupported(f"its weights have more than {bits} bits, but its input does not")
        raise Unsupported("its weights are not quantized symmetrically")
    return bits


def _bias(node: ir.Node, unit: Array, nodes: list[ir.Node]) -> Array:
    """In units of one product."""
    value = _graph.input_at(node, 2)
    if value is None:
        return np.zeros(len(unit))
    if (array := _graph.constant(value)) is not None:
        bias, scale = array.astype(np.float64), np.ones(1)
    elif (source := value.producer()) and _graph.is_standard(source, "DequantizeLinear"):
        constant = _Constant.of(source, 0)
        bias, scale = constant.centred, constant.scale
        nodes.append(source)
    else:
        raise Unsupported("the model computes its bias at run time")
    if bias.shape != unit.shape:
        raise Unsupported("its weights, bias and group do not fit together")
    ratio = scale / unit
    return np.asarray(bias * np.where(abs(ratio - 1) < 1e-6, 1, ratio))


def _with_unit_scale(fields: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Moves the output's scale into what comes before it, which saves the kernels a step. Gives the
    size of a step of the table's result too."""
    scale, inner = fields.get("y_scale", 1.0), fields.get("inner_scale", 0.0)
    if fields.get("activation", "identity") not in ("identity", "relu"):
        return fields, inner or 1.0
    earlier = {
        name: fields[name] / scale for name in ("inner_scale", "residual_scale") if name in fields
    }
    return fields | earlier | {"y_scale": 1.0}, inner or scale


def shift_before(node: ir.Node) -> Shift | None:
    """The operator of the Shift that this 1x1 Conv alone reads, with the strides of both."""
    x, filters = _graph.present_inputs(node)[:2]
    source, strides = x.producer(), pointwise_strides(node, _graph.static_dims(filters))
    if source is None or not is_fused(source) or not _graph.sole_consumer(x) or strides is None:
        return None
    shift = operator_of(source)
    if not isinstance(shift, Shift):
        return None
    is_usable = (shift.x_layout, shift.y_layout, shift.ceil_mode) == ("NCHW", "NCHW", 1)
    return strided(shift, strides) if is_usable else None


def match_conv(node: ir.Node, allowed: Allowed) -> Match | None:
    x, given = _graph.present_inputs(node)[:2]
    filters = given.producer()
    if filters is None or not _graph.is_standard(filters, "DequantizeLinear"):
        return None
    is_transposed = node.op_type == "ConvTranspose"
    rank = require_rank(_graph.rank(image_input(filters)), 3, 4)
    weights, nodes = _Constant.of(filters, int(is_transposed)), [filters]
    shift = None if is_transposed else shift_before(node)
    if shift is not None:
        mover, x = integers_of(x)
        nodes.append(mover)
    grid = Grid.before(x)
    if grid is None or (shift is not None and grid.dtype.bitwidth != 8):
        raise Unsupported("its input is not quantized to 4, 8 or 16 bits with one fp32 scale")
    source, x = integers_of(x)
    nodes.insert(0, source)

    fields, layout = filter_fields(node, weights.centred, None), channels_first(rank)
    count, bits = (
        fields["filters"],
        _weight_bits(weights, grid.dtype, not is_transposed and shift is None),
    )
    if not np.all((weights.scale > 2.0**-60) & (weights.scale < 2.0**40)):
        raise Unsupported("its weights' scales are out of range")
    unit = np.resize(grid.scale * weights.scale, count)  # A transposed layer's groups share them.
    bias = _bias(node, unit, nodes)
    depth = weights.centred.size // count
    if (bits < 16 and depth > MOST_DEPTH) or not np.isfinite(bias).all():
        raise Unsupported("its sums could overflow 32 bits")
    # A bias in floats has a fraction, and that of a dead filter can fill 32 bits by itself.
    room = 2.0**52 if bits == 16 else 2**31 - 1 - 255 * depth * int(abs(weights.centred).max())
    whole = np.where(abs(bias) < room, np.rint(bias), 0)

    kind: type[Requantized] = QuantizedConv
    tail = integer_epilogue(node.outputs[0], grid.dtype, rank, allowed)
    tail = tail if tail and can_write(tail.nodes[-1], count, allowed) else None
    dtype = grid.dtype if tail else ir.DataType.FLOAT
    if tail is None and (is_transposed or shift is not None):
        raise Unsupported(
            f"its result is not quantized to {grid.dtype.name.lower()} in whole bytes"
        )
    if shift is not None:
        kind, fields = IntegerShiftConv, dataclasses.asdict(shift) | {"filters": count}
    elif is_transposed:
        kind, fields = IntegerConvTranspose, transposed_fields(node, fields) | {"weight_bits": bits}
    elif tail is None or bits != 8 or grid.dtype.bitwidth != 8:
        kind, fields = IntegerConv if tail else IntegerConvToFloat, fields | {"weight_bits": bits}
    tail = tail or Tail(*activation_after(node.outputs[0], rank, allowed), grid)
    epilogue, step = _with_unit_scale(tail.fields)
    fields |= dict.fromkeys(("x_layout", "y_layout", "residual_layout"), layout)
    operator = kind(x_zero_point=grid.zero, **fields, **epilogue)

    zeros = np.resize(weights.zero - RANGES.get(weights.dtype, (0,))[0], count)
    packed, sums = operator.stored(weights.centred, whole.astype(np.int64), zeros)
    table = np.array([np.ones_like(whole), bias - whole]) * unit / step
    nodes = list(dict.fromkeys([*nodes, node, *tail.nodes]))
    no_gain = too_many_phases(fields) if is_transposed else None
    return Match(
        operator,
        nodes,
        x,
        [packed, table.astype(np.float32), sums],
        tail.residual,
        no_gain,
        dtype=dtype,
    )
