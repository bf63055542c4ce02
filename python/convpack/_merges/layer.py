import dataclasses
from typing import Any, Self

import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._operators import is_fused, operator_of
from convpack._operators.base import Operator
from convpack._operators.chains import ACTIVATION_FIELDS, fields_of
from convpack._operators.conv import FILTER_ALIGNMENT, ConvBiasAct
from convpack._operators.epilogue import WithEpilogue
from convpack._rules.match import Allowed


def in_runs(*channels: int | None) -> bool:
    """Whether so many channels fill whole loads of 16 bytes."""
    return all(count and count % FILTER_ALIGNMENT == 0 for count in channels)


def own_producer(value: ir.Value, allowed: Allowed) -> ir.Node | None:
    """The node that computes `value`, if nothing is lost when its one reader absorbs it."""
    node = value.producer()
    return node if node is not None and _graph.sole_consumer(value) and allowed(node) else None


@dataclasses.dataclass(frozen=True)
class Layer:
    """A new node that works on images."""

    node: ir.Node
    operator: Operator

    @classmethod
    def of(cls, node: ir.Node | None, allowed: Allowed) -> Self | None:
        if node is None or not is_fused(node) or not allowed(node):
            return None
        operator = operator_of(node)
        return (
            cls(node, operator) if len(operator.x_layout) == len(operator.y_layout) == 4 else None
        )

    def before(self, allowed: Allowed, value: ir.Value | None = None) -> Self | None:
        """The layer that computes x, or `value`, for this one alone."""
        return self.of(own_producer(value or self.x, allowed), allowed)

    @property
    def x(self) -> ir.Value:
        return _graph.present_inputs(self.node)[0]

    @property
    def residual(self) -> ir.Value | None:
        return self.node.inputs[-1] if "residual" in self.operator.input_names() else None

    def constants(self) -> list[Array]:
        arrays = map(_graph.constant, self.node.inputs[1 : 1 + len(self.operator.CONSTANTS)])
        return [array for array in arrays if array is not None]

    def pointwise(self, strided: bool = False) -> ConvBiasAct | None:
        """The operator, if it is a dense 1x1 convolution."""
        conv = self.operator
        if not isinstance(conv, ConvBiasAct) or conv.group > 1 or conv.kernel_shape != (1, 1):
            return None
        return conv if not any(conv.pads) and (strided or conv.strides == (1, 1)) else None

    def reads_runs(self) -> bool:
        return self.operator.x_layout == "NHWC" and in_runs(
            getattr(self.operator, "channels", None)
        )

    def writes_runs(self) -> bool:
        filters = getattr(self.operator, "filters", None)
        if self.residual is not None:
            is_last = getattr(self.operator, "residual_layout", None) == "NHWC"
            if not is_last or _graph.static_dims(self.residual)[3:] != [filters]:
                return False
        return self.operator.y_layout == "NHWC" and in_runs(filters)

    def is_plain(self) -> bool:
        """Whether its epilogue is no more than a scale, a bias and an activation."""
        return self.residual is None and not getattr(self.operator, "post_affine", 0)

    def as_inner(self, prefix: str) -> dict[str, Any]:
        return {prefix + name: getattr(self.operator, name) for name in ACTIVATION_FIELDS}

    def as_last(self) -> dict[str, Any]:
        assert isinstance(self.operator, ConvBiasAct)
        own = {"y_layout": self.operator.y_layout, "filters": self.operator.filters}
        return own | fields_of(self.operator, WithEpilogue)
