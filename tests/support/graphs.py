"""Small standard models, and the check that a rewrite computes what they do."""

from collections import Counter

import numpy as np
import onnx
import onnx.inliner
import onnx.reference
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

import convpack
from convpack._rewriter.format.nodes import is_region, regions, steps_of
from convpack._rewriter.format.steps import CORES, VIEWS
from convpack._rewriter.layers import products
from convpack._rewriter.layers.affine import Affine
from support.sessions import library_session, quiet_options, stock_session


class Graph:
    """Builds a model node by node: `g.Relu(g.conv("x", 8, 8))`. Arrays become initializers."""

    def __init__(self, opset=17, dtype=np.float32, seed=0, prefix="", **inputs):
        self.opset, self.dtype, self.prefix = opset, np.dtype(dtype), prefix
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []
        self.inputs = [self.info(name, shape) for name, shape in inputs.items()]

    def info(self, name, shape=None, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, element, shape)

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        name = f"{self.prefix}c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def normal(self, *shape):
        return self.random.standard_normal(shape)

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, outputs=1, **attributes):
            name = attributes.pop("name", f"{self.prefix}{op_type.lower()}{len(self.nodes)}")
            names = [f"{name}.{i}" for i in range(outputs)]
            operands = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, operands, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def conv(self, x, channels, filters, size=3, **attributes):
        depth = channels // attributes.get("group", 1)
        weights = self.normal(filters, depth, size, size) / (depth * size * size) ** 0.5
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2] * 4)
        return self.Conv(x, weights, self.normal(filters), **attributes)

    def norm(self, x, channels):
        gamma, beta, mean = (self.normal(channels) for _ in range(3))
        return self.BatchNormalization(x, gamma, beta, mean, self.random.uniform(0.5, 2, channels))

    def graph(self, *outputs):
        infos = [self.info(name) if isinstance(name, str) else name for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, infos, self.initializers)

    def model(self, *outputs, domains=()):
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(8 if domains else 4, helper.find_min_ir_version_for(opsets))
        opsets += [helper.make_opsetid(domain, 1) for domain in domains]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=version)
        inferred = onnx.shape_inference.infer_shapes(model)
        model.graph.ClearField("output")
        model.graph.output.extend(inferred.graph.output)
        return model


def ints(*values):
    return np.array(values, np.int64)


def small_network(**arguments):
    """A stem, a residual block, squeeze-and-excite and a classifier, with open sizes."""
    g = Graph(x=["batch", 3, "height", "width"], **arguments)
    y = g.Relu(g.norm(g.conv("x", 3, 16, strides=[2, 2], name="stem"), 16))
    y = g.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)
    inner = g.Relu(g.conv(g.Relu(g.conv(y, 16, 96, 1)), 96, 96, group=96))
    y = g.Add(g.conv(inner, 96, 16), y)
    y = g.Mul(y, g.Sigmoid(g.conv(g.GlobalAveragePool(y), 16, 16, 1)))
    return g.model(g.Gemm(g.Flatten(g.GlobalAveragePool(y)), g.normal(16, 10), g.normal(10)))


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def op_counts(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def steps(model, *kinds):
    """Of all regions, in order: those of these kinds, or by default the cores and the views."""
    found = (step for node in regions(ir.from_proto(model)) for step in steps_of(node))
    return [step for step in found if step.kind in (kinds or (*CORES, *VIEWS))]


def outline(model):
    """Each core and view with its instructions, as in "conv add relu", and each standard node."""
    lines = []
    for node in ir.from_proto(model).graph.all_nodes():
        found = [s for s in steps_of(node) if s.kind in (*CORES, *VIEWS)] if is_region(node) else []
        lines += [" ".join([s.kind, *(each.name for each in s.program)]) for s in found]
        lines += [] if is_region(node) else [node.op_type]
    return lines


def is_one_region(model):
    return [node.domain for node in model.graph.node] == ["convpack"]


def reasons(model, **options):
    return [left.reason for left in convpack.rewrite(model, **options)[1].left]


def attributes_of(node):
    values = {found.name: helper.get_attribute_value(found) for found in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def random_feeds(model, seed=0, **given):
    """`given` holds arrays, or tuples to override the declared shapes."""
    generator, feeds = np.random.default_rng(seed), {}
    defaults = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = given.get(value.name, tuple(dim.dim_value for dim in tensor.shape.dim))
        if not isinstance(shape, tuple):
            feeds[value.name] = np.asarray(shape)
        elif value.name in given or value.name not in defaults:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feeds[value.name] = np.asarray(generator.standard_normal(shape), dtype)
    return feeds


def assert_close(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * abs(want).max(initial=0))


def default_session(model):
    """With the runtime's optimizations, and without the library."""
    options, providers = quiet_options(), ["CPUExecutionProvider"]
    # Without VNNI, the runtime's own 8-bit kernels would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


def truly_rounded(model, feeds):
    """ONNX Runtime's CPU provider carries fp32 between fp16 nodes. ONNX's reference does not."""
    with np.errstate(all="ignore"):
        inlined = onnx.inliner.inline_local_functions(model)
        return onnx.reference.ReferenceEvaluator(inlined).run(None, feeds)


def sessions_of(model, device):
    return stock_session(model), default_session(model), library_session(model, device, use_tf32=0)


def assert_same(original, rewritten, tolerance=1e-5, device="cpu", **given):
    """Both on the functions in the model, and on the library's kernels."""
    feeds = random_feeds(original, **given)
    expected = stock_session(original).run(None, feeds)
    for session in sessions_of(rewritten, device):
        assert_close(session.run(None, feeds), expected, tolerance)


def rewritten(model, *feeds, device="cpu", tolerance=1e-5, **options):
    """The rewrite of `model`, once it is seen to be valid and to compute the same."""
    result, _ = convpack.rewrite(model, **options)
    onnx.checker.check_model(result)
    for given in feeds or [{}]:
        assert_same(model, result, tolerance, device, **given)
    return result


def endless_loop():
    """It ends only if its input `steps` is even."""
    shape = [2, 8, 6, 6]
    body = Graph(prefix="body.", state=shape)
    body.inputs[:0] = [body.info("i", [], np.int64), body.info("go", [], bool)]
    more = body.Not(body.Equal(body.Mul(body.Add("i", np.array(1)), np.array(2)), "steps"))
    loop = body.graph(body.info(more, [], bool), body.Tanh(body.conv("state", 8, 8)))
    g = Graph(x=shape)
    g.inputs.append(g.info("steps", [], np.int64))
    return g.model(g.info(g.Loop("", np.array(True), "x", body=loop), shape))


def spoil_biases(monkeypatch, factor):
    """Plants a fault in the translation of every convolution and product."""

    def spoilt(layer, kind, settings, weights, start, product=products._product):
        product(layer, kind, settings, weights, Affine(start.scale, start.bias * factor))

    monkeypatch.setattr(products, "_product", spoilt)
