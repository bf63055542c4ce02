"""Enlarging by whole factors, inside a region.

Resize or Upsample, nearest or linear   =>   Magnify
"""

import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute
from convpack._operators.magnify import Magnify
from convpack._passes.carriers import follows_fused_node
from convpack._rules.match import Allowed, Match, image_input

_LARGEST_FACTOR = 1024

# The ways to say, at a whole factor, that each pixel repeats.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (centre, f"round_prefer_{tie}")
        for centre in ("half_pixel", "pytorch_half_pixel")
        for tie in ("floor", "ceil")
    ),
}
_LINEAR = {
    "half_pixel": "half_pixel",
    "pytorch_half_pixel": "half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
}


def match_resize(node: ir.Node, allowed: Allowed) -> Match | None:
    x = image_input(node)
    if _graph.rank(x) != 4 or x.dtype not in _graph.FLOAT_TYPES or not follows_fused_node(x):
        return None
    factors, sampling = _factors(node), _sampling(node)
    if factors is None or sampling is None:
        return None
    magnify = Magnify(x_layout="NCHW", y_layout="NCHW", factors=factors, sampling=sampling)
    # Output sizes, unlike scales, mean these factors only at the model's own input sizes.
    sizes = tuple(size or 3 for size in _graph.static_dims(x))
    return Match(magnify, [node], x, shapes={x: sizes} if _graph.input_at(node, 3) else None)


def _is_before_opset_11(node: ir.Node) -> bool:
    return len(node.inputs) == 2


def _factors(node: ir.Node) -> tuple[int, ...] | None:
    factors = [1.0] * 4
    axes = attribute(node, "axes", range(4))
    if (sizes := _graph.constant(_graph.input_at(node, 3))) is not None and sizes.size:
        known = _graph.static_dims(image_input(node))
        given = [
            int(size) / (known[axis] or float("inf"))
            for axis, size in zip(axes, sizes, strict=False)
        ]
    else:
        scales = _graph.constant(_graph.input_at(node, 1 if _is_before_opset_11(node) else 2))
        given = [] if scales is None else scales.tolist()
    if (
        len(given) != len(axes)
        or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        return None
    for axis, factor in zip(axes, given, strict=True):
        factors[axis] = factor
    is_whole = all(1 <= factor <= _LARGEST_FACTOR and factor.is_integer() for factor in factors)
    return tuple(map(int, factors[2:])) if is_whole and factors[:2] == [1, 1] else None


def _sampling(node: ir.Node) -> str | None:
    defaults = (
        ("asymmetric", "floor")
        if _is_before_opset_11(node)
        else ("half_pixel", "round_prefer_floor")
    )
    coordinates = attribute(node, "coordinate_transformation_mode", defaults[0])
    mode = attribute(node, "mode", "nearest")
    if mode == "nearest":
        return (
            mode
            if (coordinates, attribute(node, "nearest_mode", defaults[1])) in _REPEATING
            else None
        )
    is_plain = mode == "linear" and not attribute(node, "antialias", 0)
    return _LINEAR.get(coordinates) if is_plain else None
