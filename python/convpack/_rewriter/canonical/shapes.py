"""Infers shapes one node at a time, with ONNX's rules where they can be trusted.

Steps have sizes built in, so a wrong size here would be a wrong result. Stored shapes are ignored,
since they are often stale. Each open size gets a name of its own, since exporters reuse names such
as "?": two sizes with one name are then really equal.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from convpack import _graph
from convpack._graph import attribute
from convpack._rewriter.canonical.extents import extent, extent_of_size, extents_of, total
from convpack._rewriter.canonical.sizes import Dim, Expression, SizeTable, combined, dim_of

SAME_SHAPE_AS = "convpack.same_shape_as"
"""In a value's `meta`: another value, where more is known than inference can find."""

Dims = list[int | str | None]

_LARGEST_OPERAND = 64

# ONNX has no rule for some of these, and ONNX Runtime has others in every opset.
_NORMS = [f"{kind}Normalization" for kind in ("Layer", "Group", "RMS", "SimplifiedLayer")]


def dims_of(value: ir.Value) -> Dims:
    return [size if isinstance(size, int) else size.value for size in value.shape or ()]


class Inference:
    def __init__(self, opsets: Mapping[str, int], sizes: SizeTable) -> None:
        self._opsets, self._sizes, self._counter = opsets, sizes, itertools.count()

    def assign(self, value: ir.Value, dims: Sequence[int | str | None] | None) -> None:
        value.shape = None if dims is None else ir.Shape([self._named(size) for size in dims])

    def _named(self, size: int | str | None) -> int | str:
        if size is None or (isinstance(size, int) and size < 0):
            return f"open{next(self._counter)}"
        return size

    def keep_rank(self, value: ir.Value) -> None:
        self.assign(value, None if value.shape is None else [None] * len(value.shape))

    def infer(self, node: ir.Node) -> None:
        if node.domain != "":
            for value in node.outputs:
                self.keep_rank(value)
            return
        if node.op_type in _NORMS and not any(y.name for y in node.outputs[1:]):
            x, scale = _graph.present_inputs(node)[:2]
            node.outputs[0].type = scale.type if node.op_type in _NORMS[2:] else x.type
            self.assign(node.outputs[0], None if x.shape is None else dims_of(x))
            return
        if _graph.is_standard(node, "Conv", "ConvTranspose"):
            self._complete_from_weights(*_graph.present_inputs(node)[:2])
        found = self._with_onnx(node)
        for value in node.outputs:
            if (kind := found.get(value.name or "")) is not None:
                value.type = ir.serde.deserialize_type_proto_for_type(kind) or value.type
            is_tensor = kind is not None and kind.HasField("tensor_type")
            value.shape = (
                ir.serde.deserialize_type_proto_for_shape(kind) if kind and is_tensor else None
            )
            dims = None if value.shape is None else dims_of(value)
            if (twin := value.meta.get(SAME_SHAPE_AS)) is not None and twin.shape is not None:
                dims = dims_of(twin)
            elif node.inputs and node.inputs[0] is not None:
                dims = self._corrected(node, dims)
            self.assign(value, dims)

    def infer_control_flow(self, node: ir.Node) -> None:
        """After its subgraphs. A loop's state may change its sizes, and even its rank."""
        graphs = list(_graph.subgraphs(node))
        for index, value in enumerate(node.outputs):
            value.shape = None
            if _graph.is_standard(node, "If"):
                first, second = (graph.outputs[index] for graph in graphs)
                value.type = value.type or first.type
                if first.shape is not None and _graph.rank(first) == _graph.rank(second):
                    pairs = zip(dims_of(first), dims_of(second), strict=True)
                    self.assign(value, [a if a == b else None for a, b in pairs])
            elif _graph.is_standard(node, "Loop"):
                last, first_state = graphs[0].outputs[index + 1], _graph.input_at(node, index + 2)
                value.type = value.type or last.type
                if first_state is not None and _graph.rank(first_state) == _graph.rank(last):
                    value.shape = last.shape
                    self.keep_rank(value)

    def _complete_from_weights(self, x: ir.Value, weights: ir.Value) -> None:
        """Past an operator that ONNX does not know, only the weights tell what x is."""
        x.type = x.type or weights.type
        if x.shape is None and weights.shape is not None:
            self.assign(x, [None] * len(weights.shape))

    def _with_onnx(self, node: ir.Node) -> dict[str, onnx.TypeProto]:
        types, data = {}, {}
        for value in _graph.present_inputs(node):
            if value.type is None:
                return {}
            kind = types[value.name or ""] = ir.serde.serialize_type(value.type)
            if value.shape is not None:
                ir.serde.serialize_shape_into(kind, value.shape)
            tensor = value.const_value
            if tensor is not None and tensor.size <= _LARGEST_OPERAND and _graph.is_constant(value):
                data[value.name or ""] = ir.serde.serialize_tensor(tensor)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[""], "")
            proto = ir.serde.serialize_node(node)
            imports = [onnx.helper.make_opsetid("", self._opsets[""])]
            return onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, None, imports
            )
        except Exception:  # It raises many types, and runtimes accept more than it does.
            return {}

    def _corrected(self, node: ir.Node, dims: Dims | None) -> Dims | None:
        x, kind = _graph.first_input(node), node.op_type
        if kind == "ConstantOfShape" and (sizes := self._sizes.of(x)) is not None:
            return list(map(_known, sizes))
        if kind == "Range":
            start, limit, step = map(self._sizes.of, node.inputs)
            if limit and (start, step) == ([0], [1]) and (size := extent_of_size(limit[0])):
                return [size.dim]
        if kind == "Reshape" and (sizes := self._sizes.of(_graph.input_at(node, 1))) is not None:
            return _reshaped(x, sizes, attribute(node, "allowzero", 0))
        if x.shape is None:
            return dims
        if kind == "Flatten" and (extents := extents_of(x)) is not None:
            axis = attribute(node, "axis", 1)
            return [total(extents[:axis]).dim, total(extents[axis:]).dim]
        if kind in ("MaxPool", "AveragePool", "LpPool", "Conv", "ConvTranspose") and dims:
            return _windowed(node, dims_of(x), dims)
        if kind in ("Resize", "Upsample"):
            return self._resized(node, dims_of(x))
        if kind == "Expand" and (sizes := self._sizes.of(_graph.input_at(node, 1))) is not None:
            pairs = itertools.zip_longest(dims_of(x)[::-1], map(_known, sizes[::-1]), fillvalue=1)
            return [_broadcast(a, b) for a, b in pairs][::-1]
        if kind == "Tile" and len(repeats := self._sizes.of(node.inputs[1]) or []) == len(x.shape):
            return [_known(combined("mul", dim_of(x, a), n)) for a, n in enumerate(repeats)]
        if kind in ("Slice", "Pad") and any(self._is_computed(value) for value in node.inputs[1:]):
            return self._with_unmoved_axes(node, dims_of(x))
        return dims

    def _is_computed(self, value: ir.Value | None) -> bool:
        return value is not None and not _graph.is_constant(value)

    def _with_unmoved_axes(self, node: ir.Node, x: Dims) -> Dims:
        amounts = self._sizes.of(node.inputs[1])
        count = len(x) if node.op_type == "Pad" or amounts is None else len(amounts)
        given = _graph.operand(node, 3, "axes", range(count))
        axes = list(range(len(x))) if given is None else [int(axis) % len(x) for axis in given]
        if node.op_type == "Pad" and amounts is not None and len(amounts) == 2 * len(axes):
            axes = [a for i, a in enumerate(axes) if (amounts[i], amounts[i + len(axes)]) != (0, 0)]
        return [None if axis in axes else size for axis, size in enumerate(x)]

    def _resized(self, node: ir.Node, x: Dims) -> Dims:
        axes = [axis % len(x) for axis in attribute(node, "axes", range(len(x)))]
        scales = _graph.constant(_graph.input_at(node, 1 if self._opsets[""] < 11 else 2))
        sizes = self._sizes.of(_graph.input_at(node, 3))
        is_plain = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        is_plain &= attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
        dims = [None if axis in axes else size for axis, size in enumerate(x)]
        if is_plain and sizes and len(sizes) == len(axes):
            for axis, size in zip(axes, sizes, strict=True):
                dims[axis] = _known(size)
        elif is_plain and scales is not None and scales.shape == (len(axes),):
            for axis, scale in zip(axes, scales.astype(np.float32), strict=True):
                if isinstance(own := x[axis], int) and np.isfinite(scale):
                    dims[axis] = int(np.float32(own) * scale)
                elif scale == 1:
                    dims[axis] = own
        return dims


def _known(size: Expression) -> int | str | None:
    if isinstance(size, Dim):
        return dims_of(size.value)[size.axis]
    if isinstance(size, int):
        return size
    known = extent_of_size(size)
    return None if known is None else known.dim


def _broadcast(a: int | str | None, b: int | str | None) -> int | str | None:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    return next((size for size in (a, b) if isinstance(size, int)), None)


def _reshaped(x: ir.Value, sizes: list[Expression], allow_zero: int) -> Dims:
    own, dims = dims_of(x), list(map(_known, sizes))
    for axis, size in enumerate(dims):
        if size == 0 and not allow_zero:
            dims[axis] = own[axis] if axis < len(own) else None
    # One size that is not known has the elements that the others leave.
    known = [extent(n) for n in dims if isinstance(n, str) or (n is not None and n > 0)]
    if 0 in own and dims.count(-1) == 1 and all(isinstance(n, int) and n for n in dims):
        return [0 if n == -1 else n for n in dims]
    before = extents_of(x)
    if before is None or 0 in dims or len(known) != len(dims) - 1:
        return dims
    rest = total(before) / total(known)
    size = rest.dim if rest.powers or rest.fixed else None
    return [n if isinstance(n, str) or (n is not None and n > 0) else size for n in dims]


def _windowed(node: ir.Node, x: Dims, dims: Dims) -> Dims:
    """A size stays open wherever ONNX and the runtimes are known to differ on it."""
    axes = len(dims) - 2
    is_automatic = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    is_dilated = set(attribute(node, "dilations") or [1]) != {1}
    is_disputed = attribute(node, "ceil_mode") or is_dilated or node.op_type == "ConvTranspose"
    if len(x) != len(dims) or (is_automatic and is_disputed):
        return [*dims[:2], *[None] * axes]
    strides, pads = attribute(node, "strides") or [1] * axes, attribute(node, "pads") or [0] * axes
    kernel, dilations = attribute(node, "kernel_shape"), attribute(node, "dilations") or [1] * axes
    taps = kernel or _graph.static_dims(_graph.present_inputs(node)[:2][-1])[2:]
    for axis, width in enumerate(taps if len(taps) == axes and not is_automatic else ()):
        keeps_size = width and sum(pads[axis::axes]) == (width - 1) * dilations[axis]
        if keeps_size and strides[axis] == 1 and node.op_type != "ConvTranspose":
            dims[2 + axis] = x[2 + axis]
    for axis in range(axes if "Pool" in node.op_type else 0):
        size, windows = x[2 + axis], dims[2 + axis]
        if isinstance(size, int) and isinstance(windows, int):
            starts_outside = (windows - 1) * strides[axis] >= size + pads[axis]
            span = (kernel[axis] - 1) * dilations[axis] + 1
            if starts_outside or (not is_automatic and size + sum(pads[axis::axes]) < span):
                dims[2 + axis] = None
    return dims
