"""Reads the window of a Conv or a pool."""

from typing import Any

import onnx_ir as ir

from convpack._graph import attribute
from convpack._rewriter.format.steps import LARGEST_SETTING
from convpack._rewriter.layers.layer import Unsupported


def read_window(node: ir.Node, kernel_shape: tuple[int, ...]) -> dict[str, Any]:
    """The settings `strides`, `dilations`, `pads` and `same`."""
    axes = len(kernel_shape)
    strides = tuple(attribute(node, "strides") or (1,) * axes)
    dilations = tuple(attribute(node, "dilations") or (1,) * axes)
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    pads = tuple(attribute(node, "pads") or (0,) * 2 * axes)
    sizes = (*kernel_shape, *strides, *dilations)
    if (
        (len(strides), len(dilations), len(pads)) != (axes, axes, 2 * axes)
        or min(sizes) < 1
        or min(pads) < 0
        or max(*sizes, *pads) > LARGEST_SETTING
        or auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        or (auto_pad != "NOTSET" and any(pads))
    ):
        raise Unsupported("its window's attributes are out of range or contradict each other")
    if auto_pad.startswith("SAME"):
        slack = node.op_type == "Conv"  # Its padding of -1 is split into 0 before and -1 after.
        skips_pixels = any(s > k + slack for s, k in zip(strides, kernel_shape, strict=True))
        if skips_pixels or set(dilations) != {1}:
            raise Unsupported("runtimes disagree on SAME padding at its stride or dilation")
    return {
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "same": auto_pad.removeprefix("SAME_").lower() if auto_pad.startswith("SAME") else None,
    }
