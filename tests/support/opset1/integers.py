"""What the operators on integers share. Their functions compute in fp32, as a QDQ model does."""

import dataclasses

import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import Body

RANGES = {
    ir.DataType.INT4: (-8, 7),
    ir.DataType.UINT4: (0, 15),
    ir.DataType.INT8: (-128, 127),
    ir.DataType.UINT8: (0, 255),
    ir.DataType.INT16: (-32768, 32767),
    ir.DataType.UINT16: (0, 65535),
}


def clamped(body: Body, x: ir.Value, lowest: int, highest: int) -> ir.Value:
    return body.op("Min", body.op("Max", x, lowest), highest)


def dequantized(body: Body, x: ir.Value, scale: float, zero: int) -> ir.Value:
    return body.scaled(body.op("Sub", x, zero), scale)


def quantized(body: Body, x: ir.Value, scale: float, zero: int) -> ir.Value:
    """Not yet clamped, which takes the type."""
    return body.op("Add", body.op("Round", body.op("Div", x, scale)), zero)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantized(Operator):
    def in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> dict[str, ir.Value]:
        return inputs | super().in_floats(
            body, {name: x for name, x in inputs.items() if name != "bias"}
        )

    def from_floats(self, body: Body, y: ir.Value, dtype: ir.DataType) -> ir.Value:
        return body.op("Cast", clamped(body, y, *RANGES[dtype]), to=dtype) if dtype in RANGES else y
