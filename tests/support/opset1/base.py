import abc
import dataclasses
from typing import Any, ClassVar, Self

import onnx_ir as ir

from support.opset1.body import Body

DOMAIN = "convpack"
DOMAIN_VERSION = 1


def channels_first(rank: int) -> str:
    return {2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}[rank]


def channels_last(rank: int) -> str:
    return {2: "NC", 3: "NWC", 4: "NHWC", 5: "NDHWC"}[rank]


def is_table(input_name: str) -> bool:
    """Tables are fp32, whatever the operator's type."""
    return input_name.endswith("table")


def permutation(source: str, target: str) -> list[int]:
    """The transposition that takes a tensor from one layout to another."""
    return [source.index(axis) for axis in target]


def relayout(body: Body, value: ir.Value, source: str, target: str) -> ir.Value:
    if source == target:
        return value
    return body.op("Transpose", value, perm=permutation(source, target))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operator(abc.ABC):
    """The class's name is the node's type, and its fields are the node's attributes."""

    CONSTANTS: ClassVar[tuple[str, ...]] = ()

    x_layout: str
    y_layout: str

    @classmethod
    def from_node(cls, node: ir.Node) -> Self:
        values: dict[str, Any] = {
            name: tuple(found.value) if found.type == ir.AttributeType.INTS else found.value
            for name, found in node.attributes.items()
        }
        return cls(**values)

    def attributes(self) -> list[ir.Attr]:
        return list(ir.convenience.convert_attributes(dataclasses.asdict(self)))

    def to_node(self, inputs: list[ir.Value], output: ir.Value, name: str | None) -> ir.Node:
        op_type = type(self).__name__
        return ir.Node(DOMAIN, op_type, inputs, self.attributes(), outputs=[output], name=name)

    def input_names(self) -> tuple[str, ...]:
        return ("x", *self.CONSTANTS, *self.side_inputs())

    def side_inputs(self) -> tuple[str, ...]:
        """Further images, in the layout of x."""
        return ()

    def side_shapes(self, x: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Shapes of theirs that go with that of x."""
        return []

    def layout_attributes(self) -> dict[int, str]:
        """For each input that is an image, the attribute that gives its layout."""
        first = 1 + len(self.CONSTANTS)
        return dict.fromkeys((0, *range(first, first + len(self.side_inputs()))), "x_layout")

    def in_floats(self, body: Body, inputs: dict[str, ir.Value]) -> dict[str, ir.Value]:
        """For any type but fp32: the kernels compute in that, and the CPU provider must."""
        return {
            name: x if is_table(name) else body.op("Cast", x, to=ir.DataType.FLOAT)
            for name, x in inputs.items()
        }

    def from_floats(self, body: Body, y: ir.Value, dtype: ir.DataType) -> ir.Value:
        return body.op("Cast", y, to=dtype)

    def define(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        """The result in standard operators. Every image is fp32 by now."""
        images = dict(inputs)
        for index, attribute in self.layout_attributes().items():
            name, layout = self.input_names()[index], getattr(self, attribute)
            images[name] = relayout(body, inputs[name], layout, channels_first(len(layout)))
        y = self.compute(body, images)
        return relayout(body, y, channels_first(len(self.y_layout)), self.y_layout)

    @abc.abstractmethod
    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        """As `define`, with all images channels-first."""
