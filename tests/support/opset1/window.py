import dataclasses
from typing import Any

from support.opset1.base import Operator


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithWindow(Operator):
    """An operator with a window, whose attributes mean what they do in ONNX's Conv."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str = "NOTSET"

    def standard_window(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"kernel_shape": self.kernel_shape, "strides": self.strides}
        if self.auto_pad == "NOTSET":
            attributes["pads"] = self.pads
        else:
            attributes["auto_pad"] = self.auto_pad
        # Pools had no such attribute in older opsets.
        if set(self.dilations) != {1}:
            attributes["dilations"] = self.dilations
        return attributes
