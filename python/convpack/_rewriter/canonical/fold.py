"""Folds constants and fixed sizes, in one walk with the inference of shapes.

onnxscript's folder also rewrites nodes by rules that cannot be turned off, some of which change
results. This evaluates only operators that are not random and have kept their meaning in every
opset, and verification compares each constant with the original's.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx.reference
import onnx_ir as ir

from convpack import _graph
from convpack._graph import Array
from convpack._limits import LARGEST_FOLDED_CONSTANT, MOST_GATHERED
from convpack._rewriter.canonical import bodies
from convpack._rewriter.canonical.origins import ORIGIN, origin_of
from convpack._rewriter.canonical.shapes import SAME_SHAPE_AS, Inference
from convpack._rewriter.canonical.sizes import SizeTable
from convpack._rewriter.layers.float8 import FLOAT8
from convpack._rewriter.shifts.movement import MOVES

# A DequantizeLinear of integers is not among them: runtimes fuse it, and its result is larger.
_FOLDED = {
    *(
        "Identity",
        "Slice",
        "Split",
        "Concat",
        "Gather",
        "GatherND",
        "Transpose",
        "Reshape",
        "Flatten",
    ),
    *("Squeeze", "Unsqueeze", "Expand", "Tile", "Pad", "ScatterND", "Trilu", "Where"),
    *("ConstantOfShape", "Range", "Cast", "CastLike", "QuantizeLinear", "MatMul", "Gemm", "Einsum"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Neg", "Abs", "Clip", "Relu"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Floor", "Ceil"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax", "ReduceL2", "CumSum"),
}
_IN_NUMPY = MOVES.keys() - {"Sub", "Mul", "Cast", "Pad", "ScatterND"}
_CONSTANT_ATTRIBUTES = ("value", "value_int", "value_ints", "value_float", "value_floats")


def fold(
    model: ir.Model,
    allowed: Callable[[ir.Node], bool] = lambda node: True,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    expand: Callable[[ir.Node], bool] = lambda node: False,
    widens_float8: bool = False,
) -> SizeTable:
    """Leaves every value with the type and shape that can be inferred, from `input_shapes` too."""
    _graph.remove_unused(model.graph.all_nodes())
    folder = _Folder(model, allowed, expand, widens_float8)
    for value in model.graph.inputs:
        dims = None if value.shape is None else _graph.static_dims(value)
        folder.inference.assign(value, (input_shapes or {}).get(value.name or "", dims))
    folder.visit(model.graph)
    _graph.remove_unused(model.graph.all_nodes())
    _graph.remove_unused_initializers(model)
    return folder.sizes


def shapes_at(
    model: ir.Model, input_shapes: Mapping[str, Sequence[int]]
) -> dict[str, list[int | None]]:
    """Of each value by its name, where they say more than the model's own."""
    if not any(None in _graph.static_dims(x) for x in model.graph.inputs if x.name in input_shapes):
        return {}
    model = model.clone()
    values = {
        value.name or "": value for graph in model.graphs() for value in _graph.values_of(graph)
    }
    for value in values.values():
        if SAME_SHAPE_AS in value.meta:
            value.meta[SAME_SHAPE_AS] = values[value.meta[SAME_SHAPE_AS].name]
    fold(model, input_shapes=input_shapes)
    return {name: _graph.static_dims(value) for name, value in values.items()}


class _Folder:
    def __init__(
        self,
        model: ir.Model,
        allowed: Callable[[ir.Node], bool],
        expand: Callable[[ir.Node], bool],
        widens_float8: bool,
    ) -> None:
        self._opset, self._allowed, self._expand = model.opset_imports[""], allowed, expand
        self._editor, self._widens_float8 = _graph.Editor(model), widens_float8
        self._room_for_tables: float = MOST_GATHERED
        self.sizes = SizeTable()
        self.inference = Inference(model.opset_imports, self.sizes)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type = value.type or ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in graph:  # This also meets the nodes that are inserted further on.
            if list(_graph.subgraphs(node)):
                self._visit_control_flow(graph, node)
            elif (
                _graph.is_standard(node, "Constant")
                and (tensor := _constant_tensor(node)) is not None
            ):
                self._replace(graph, node, [tensor])
            elif not self._expand(node):
                self._make_bounds_scalars(graph, node)
                self.inference.infer(node)
                self.sizes.note(node)
                if self._allowed(node) and (arrays := self._results(node)):
                    self._replace(
                        graph, node, [ir.Tensor(np.array(a, order="C", copy=None)) for a in arrays]
                    )

    def _make_bounds_scalars(self, graph: ir.Graph, node: ir.Node) -> None:
        """ONNX Runtime takes a list of one as a Range's bound only if it is not a constant."""
        for index, value in enumerate(node.inputs if _graph.is_standard(node, "Range") else ()):
            if (array := _graph.constant(value)) is not None and array.shape == (1,):
                scalar = self._editor.initializer(graph, f"{node.name}/bound", array.reshape(()))
                node.replace_input_with(index, scalar)

    def _visit_control_flow(self, graph: ir.Graph, node: ir.Node) -> None:
        condition = _graph.constant(node.inputs[0]) if _graph.is_standard(node, "If") else None
        if condition is not None and condition.size == 1 and self._allowed(node):
            taken = "then_branch" if condition.item() else "else_branch"
            self._inline(graph, node, _graph.attribute(node, taken))
            return
        for first, state, _ in bodies.states(node):
            if bodies.ranks_differ(first, state):  # Runtimes do not check what a body declares.
                state.shape = None
        for inner in _graph.subgraphs(node):
            for value in inner.inputs:
                self.inference.keep_rank(value)
            self.visit(inner)
        self.inference.infer_control_flow(node)

    def _inline(self, graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
        results, nodes = list(branch.outputs), list(branch)
        branch.outputs.clear()
        branch.remove(nodes)
        for value in [branch.initializers.pop(name) for name in list(branch.initializers)]:
            value.name = self._editor.name(value.name or "")
            graph.register_initializer(value)
        for value in (value for inner in nodes for value in inner.outputs if value.name):
            value.name = self._editor.name(value.name or "")
        for old, result in zip(node.outputs, results, strict=True):
            name = self._editor.name(node.name or "")
            nodes.append(ir.node("Identity", [result], outputs=[_graph.twin(old)], name=name))
        graph.insert_after(node, nodes)
        for old, identity in zip(node.outputs, nodes[-len(results) :], strict=True):
            old.replace_all_uses_with(identity.outputs[0], replace_graph_outputs=True)
        _graph.remove_unused([node])

    def _results(self, node: ir.Node) -> list[Array] | None:
        numbers = [self.sizes.numbers(value) for value in node.outputs]
        if all(array is not None for array in numbers):
            return [array for array in numbers if array is not None]
        inputs = _graph.present_inputs(node)
        is_known = _graph.is_standard(node, *_FOLDED) or _standardizes(node)
        if self._widens_float8 and _graph.is_standard(node, "DequantizeLinear"):
            is_known = inputs[0].dtype == FLOAT8
        if not is_known or not all(map(_graph.is_constant, inputs)):
            return None
        if any(value.dtype in (None, ir.DataType.STRING) for value in (*inputs, *node.outputs)):
            return None
        # Some operators make far more than they read.
        written = sum(map(_graph.elements_of, node.outputs))
        read = sum(x.const_value.size for x in inputs if x.const_value is not None)
        if written > max(read, LARGEST_FOLDED_CONSTANT):
            if not node.op_type.startswith("Gather") or written > self._room_for_tables:
                return None
            self._room_for_tables -= written
        return self._evaluated(node)

    def _evaluated(self, node: ir.Node) -> list[Array] | None:
        operands = [_graph.constant(value) for value in node.inputs]
        try:
            if node.op_type in _IN_NUMPY:
                moved = MOVES[node.op_type](node, np.asarray(operands[0]), operands)
                results = moved if isinstance(moved, list) else [moved]
            elif _standardizes(node):
                results = _standardized(node, *map(np.asarray, operands))
            else:
                proto = ir.serde.serialize_node(node)
                feeds = {x.name or "": a for x, a in zip(node.inputs, operands, strict=True) if x}
                if node.op_type == "QuantizeLinear":  # ONNX Runtime divides in fp32.
                    halves = (
                        x.name or "" for x in node.inputs if x and x.dtype in _graph.HALF_TYPES
                    )
                    feeds |= {name: np.asarray(feeds[name], np.float32) for name in halves}
                with np.errstate(all="ignore"):
                    evaluator = onnx.reference.ReferenceEvaluator(proto, {"": self._opset})
                    results = list(map(np.asarray, evaluator.run(None, feeds)))
        except Exception:  # The reference operators raise whatever NumPy does.
            return None
        arrays = [np.asarray(result) for result in results]
        as_inferred = len(arrays) == len(node.outputs) and all(
            y.dtype is not None
            and (array.dtype, list(array.shape)) == (y.dtype.numpy(), _graph.static_dims(y))
            for array, y in zip(arrays, node.outputs, strict=True)
        )
        return arrays if as_inferred else None

    def _replace(
        self, graph: ir.Graph, node: ir.Node, tensors: Sequence[ir.TensorProtocol]
    ) -> None:
        for old, tensor in zip(node.outputs, tensors, strict=True):
            old.type, old.shape = (
                old.type or ir.TensorType(tensor.dtype),
                ir.Shape(tensor.shape.numpy()),
            )
            if old.is_graph_output() or not old.name:
                continue
            new = _graph.twin(old)
            new.const_value = tensor
            old.replace_all_uses_with(new)
            if node.op_type != "Constant":
                sources = (x.meta.get(ORIGIN) for x in _graph.present_inputs(node))
                new.meta[ORIGIN] = origin_of(node, old, sources)
            if len(node.outputs) > 1 and any(y.is_graph_output() for y in node.outputs):
                old.name = self._editor.name(old.name)
            graph.register_initializer(new)
        _graph.remove_unused([node])


def _standardizes(node: ir.Node) -> bool:
    """NFNets and BiT do so to their weights."""
    is_norm = _graph.is_standard(node, "BatchNormalization")
    return is_norm and bool(_graph.attribute(node, "training_mode", 0))


def _standardized(node: ir.Node, x: Array, scale: Array, bias: Array, *old: Array) -> list[Array]:
    """In fp64, since the squares of weights underflow in fp16."""
    wide, axes = x.astype(np.float64), (0, *range(2, x.ndim))
    mean, variance = wide.mean(axes, keepdims=True), wide.var(axes, keepdims=True)
    deviation = np.sqrt(variance + _graph.attribute(node, "epsilon", 1e-5))
    y = (wide - mean) / deviation * scale.reshape(mean.shape) + bias.reshape(mean.shape)
    kept = _graph.attribute(node, "momentum", 0.9)
    running = [
        (kept * before + (1 - kept) * now.ravel()).astype(before.dtype)
        for before, now in zip(old, (mean, variance), strict=True)
    ]
    return [y.astype(x.dtype), *running][: len(node.outputs)]


def _constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    if len(node.attributes) != 1 or next(iter(node.attributes)) not in _CONSTANT_ATTRIBUTES:
        return None
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor
