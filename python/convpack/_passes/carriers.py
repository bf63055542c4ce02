"""Standard operators that work as well on channels-last tensors, and so carry a region on."""

import numpy as np
import onnx_ir as ir

from convpack import _graph
from convpack._operators import is_fused

# Only the first input of these is an image.
UNARY = {
    *("Identity", "Cast", "Clip", "Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "Mish", "Gelu"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Neg", "Abs", "Exp", "Sqrt"),
}
BROADCASTING = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Pow", "PRelu"}


def image_inputs(node: ir.Node) -> list[int] | None:
    """Which inputs change layout with the node's outputs; None if the node cannot change."""
    if node.domain != "" or not node.outputs:
        return None
    rank = _graph.rank(node.outputs[0])
    if rank in (3, 4) and _graph.is_per_tensor(node):
        # ONNX Runtime cannot transpose the narrower integers on CUDA.
        types = {value.dtype for value in (_graph.present_inputs(node)[0], node.outputs[0])}
        return [0] if types & {ir.DataType.INT8, ir.DataType.UINT8} else None
    if rank not in (3, 4, 5) or node.outputs[0].dtype not in _graph.FLOAT_TYPES:
        return None
    if node.op_type in BROADCASTING or node.op_type == "Concat":
        inputs = _graph.present_inputs(node)
        images = [i for i, x in enumerate(inputs) if not _is_number(x) or _graph.rank(x) == rank]
        if all(_graph.rank(inputs[i]) == rank or _graph.is_constant(inputs[i]) for i in images):
            return images
    if node.op_type in UNARY or node.op_type == "Split":
        return [0]
    if node.op_type == "Slice" and _graph.operand(node, 3, "axes") is not None:
        return [0]
    # ONNX Runtime's other modes take only the last two axes on CUDA.
    if node.op_type == "Resize" and _graph.attribute(node, "mode", "nearest") == "nearest":
        crops = _graph.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return None if crops else [0]
    return None


def _is_number(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in _graph.static_dims(value))


def permute_axes(node: ir.Node, order: list[int], editor: _graph.Editor) -> None:
    """Restate whatever names an axis, for images whose axis `i` was `order[i]`."""
    moved = np.argsort(order)
    graph, name = node.graph, node.name or ""
    assert graph is not None
    if node.op_type in ("Concat", "Split"):
        _graph.set_attribute(node, "axis", int(moved[_graph.attribute(node, "axis", 0)]))
    elif "axes" in node.attributes:
        _graph.set_attribute(node, "axes", moved[list(_graph.attribute(node, "axes"))].tolist())
    elif node.op_type == "Slice":
        axes = _graph.constant(node.inputs[3])
        assert axes is not None
        restated = editor.initializer(graph, f"{name}/axes", moved[axes].astype(axes.dtype))
        node.replace_input_with(3, restated)
    elif node.op_type == "Resize":
        _permute_resize(node, order, editor)


def _permute_resize(node: ir.Node, order: list[int], editor: _graph.Editor) -> None:
    assert node.graph is not None
    # The last input is whichever of the scales and the sizes the node uses.
    index, target = [
        (i, value)
        for i, value in enumerate(node.inputs)
        if value is not None and _graph.static_dims(value) != [0]
    ][-1]
    name = f"{node.name}/target"
    if (array := _graph.constant(target)) is not None:
        node.replace_input_with(index, editor.initializer(node.graph, name, array[order]))
        return
    indices = editor.initializer(node.graph, f"{node.name}/order", np.array(order, np.int64))
    gather = editor.node("Gather", [target, indices], editor.name(name), target.dtype, target.shape)
    node.graph.insert_before(node, gather)
    node.replace_input_with(index, gather.outputs[0])


def follows_fused_node(value: ir.Value) -> bool:
    """Whether a convpack node computes `value`, directly or through carriers."""
    pending, seen = [value], {value}
    while pending:
        producer = pending.pop().producer()
        if is_fused(producer):
            return True
        if producer is not None:
            images = {producer.inputs[index] for index in image_inputs(producer) or ()}
            fresh = [image for image in images if image is not None and image not in seen]
            seen.update(fresh)
            pending += fresh
    return False
