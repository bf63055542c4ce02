"""Operators that are several layers in a row, and are defined by those layers' own operators."""

import abc
import dataclasses
from typing import Any

import onnx_ir as ir

from support.opset1.base import Operator
from support.opset1.body import Body
from support.opset1.conv import ConvBiasAct
from support.opset1.epilogue import WithEpilogue
from support.opset1.pools import GlobalPool, WindowPool
from support.opset1.window import WithWindow

_FIRST: dict[str, Any] = {"x_layout": "NCHW", "y_layout": "NCHW"}
_POINTWISE = {"kernel_shape": (1, 1), "strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)}
ACTIVATION_FIELDS = ("activation", "alpha", "beta")


def fields_of(operator: Operator, kind: type) -> dict[str, Any]:
    """Those that `kind` declares, besides the layouts of x and y."""
    names = {field.name for field in dataclasses.fields(kind)} - _FIRST.keys()
    return {name: getattr(operator, name) for name in sorted(names)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chain(Operator):
    channels: int

    @abc.abstractmethod
    def layers(self) -> list[tuple[str, Operator]]:
        """Each with the prefix of its inputs' names."""

    def compute(self, body: Body, inputs: dict[str, ir.Value]) -> ir.Value:
        x = inputs["x"]
        for prefix, layer in self.layers():
            own = {name: inputs[prefix + name] for name in layer.input_names()[1:]}
            x = layer.compute(body, own | {"x": x})
        return x

    def _conv(
        self, prefix: str, channels: int, filters: int, **window: Any
    ) -> tuple[str, Operator]:
        if not prefix and isinstance(self, WithEpilogue):
            fields = fields_of(self, WithEpilogue)
        else:
            fields = {name: getattr(self, prefix + name) for name in ACTIVATION_FIELDS}
        fields |= _FIRST | _POINTWISE | window
        return prefix, ConvBiasAct(channels=channels, filters=filters, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SqueezeExcite(Chain):
    """Gives the gate, and does not apply it."""

    CONSTANTS = ("squeeze_weights", "squeeze_table", "weights", "table")

    hidden: int
    squeeze_activation: str
    squeeze_alpha: float = 0.0
    squeeze_beta: float = 0.0
    activation: str
    alpha: float = 0.0
    beta: float = 0.0

    def layers(self) -> list[tuple[str, Operator]]:
        return [
            ("", GlobalPool(reduction="average", **_FIRST)),
            self._conv("squeeze_", self.channels, self.hidden),
            self._conv("", self.hidden, self.channels),
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowChain(Chain, WithWindow, WithEpilogue):
    filters: int

    def _depthwise(self, prefix: str, channels: int) -> tuple[str, Operator]:
        return self._conv(prefix, channels, channels, group=channels, **fields_of(self, WithWindow))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvMaxPool(WindowChain):
    CONSTANTS = ("weights", "table")

    pool_shape: tuple[int, ...]
    pool_strides: tuple[int, ...]
    pool_pads: tuple[int, ...]

    def layers(self) -> list[tuple[str, Operator]]:
        pool = WindowPool(
            reduction="max",
            kernel_shape=self.pool_shape,
            strides=self.pool_strides,
            dilations=(1, 1),
            pads=self.pool_pads,
            **_FIRST,
        )
        return [
            self._conv("", self.channels, self.filters, **fields_of(self, WithWindow)),
            ("", pool),
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithExpansion(WindowChain):
    expansion_activation: str
    expansion_alpha: float = 0.0
    expansion_beta: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithProjection(WindowChain):
    depthwise_activation: str
    depthwise_alpha: float = 0.0
    depthwise_beta: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpandedDepthwise(WithExpansion):
    CONSTANTS = ("expansion_weights", "expansion_table", "weights", "table")

    def layers(self) -> list[tuple[str, Operator]]:
        return [
            self._conv("expansion_", self.channels, self.filters),
            self._depthwise("", self.filters),
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeparableConv(WithProjection):
    CONSTANTS = ("depthwise_weights", "depthwise_table", "weights", "table")

    def layers(self) -> list[tuple[str, Operator]]:
        return [
            self._depthwise("depthwise_", self.channels),
            self._conv("", self.channels, self.filters),
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InvertedResidual(WithExpansion, WithProjection):
    CONSTANTS = (*ExpandedDepthwise.CONSTANTS[:2], *SeparableConv.CONSTANTS)

    hidden: int

    def layers(self) -> list[tuple[str, Operator]]:
        return [
            self._conv("expansion_", self.channels, self.hidden),
            self._depthwise("depthwise_", self.hidden),
            self._conv("", self.hidden, self.filters),
        ]
