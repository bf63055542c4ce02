"""Single convpack nodes, and the check of a kernel against its function."""

import dataclasses
import functools
import itertools
import math
import os
import zlib

import numpy as np
import onnx_ir as ir

from support.opset1 import (
    BatchNormAct,
    ConvBiasAct,
    ConvTransposeBiasAct,
    FullyConnected,
    GlobalPool,
    Magnify,
    Shift,
    ShiftConv,
    TrainingBatchNorm,
    VolumeConv,
    WindowPool,
)
from support.opset1.base import Operator, channels_first, channels_last, is_table, permutation
from support.opset1.chains import Chain, fields_of
from support.opset1.epilogue import WithEpilogue
from support.opset1.functions import embed_functions
from support.opset1.pointwise import Pointwise, WithParts
from support.opset1.shifts import encode_runs
from support.sessions import exposed_session, stock_session

# The type, the type whose values the operands take, and the rounding of a result. TF32 has the
# digits of fp16, so it multiplies such operands exactly, and is held as tightly as the others.
ARITHMETIC = {
    "fp16": (ir.DataType.FLOAT16, ir.DataType.FLOAT16, 2.0**-11),
    "bf16": (ir.DataType.BFLOAT16, ir.DataType.BFLOAT16, 2.0**-8),
    "tf32": (ir.DataType.FLOAT, ir.DataType.FLOAT16, 2.0**-24),
    "fp32": (ir.DataType.FLOAT, ir.DataType.FLOAT, 2.0**-24),
}

# Of fp32 sums, relative to the sum of the terms' magnitudes. It is 32 roundings: tensor cores cut
# each partial sum off rather than round it.
SUM_ERROR = 2.0**-19

LAYOUTS = [{"x_layout": x, "y_layout": y} for x, y in itertools.product(("NCHW", "NHWC"), repeat=2)]
FULL_EPILOGUE = {"activation": "relu", "residual": "before", "post_affine": 1}


@dataclasses.dataclass
class Case:
    """Shapes are channels-first, whatever the operator's layouts."""

    operator: Operator
    x: tuple
    residual: tuple | None = None
    whole_numbers: bool = False
    """Before the last layer. A kernel that rounds between its layers then loses nothing."""


def per_axis(value, axes):
    return (value,) * axes if isinstance(value, int) else tuple(value)


def window(x, size, stride=1, dilation=1, pads=None, **rest):
    axes = len(x) - 2
    sizes, dilations = per_axis(size, axes), per_axis(dilation, axes)
    if pads is None:
        pads = [
            k // 2 * d * ("auto_pad" not in rest) for k, d in zip(sizes, dilations, strict=True)
        ] * 2
    shape = {"kernel_shape": sizes, "strides": per_axis(stride, axes), "dilations": dilations}
    return layouts(x, **rest) | shape | {"pads": per_axis(pads, 2 * axes)}


def layouts(x, **rest):
    last = channels_last(len(x))
    return {"x_layout": last, "y_layout": last} | rest


def with_epilogue(kind, x, residual_shape=None, **fields):
    fields.setdefault("residual_layout", fields["y_layout"])
    return Case(kind(channels=x[1], **fields), x, residual_shape)


def conv(x, filters, size=1, **rest):
    return with_epilogue(
        VolumeConv if len(x) == 5 else ConvBiasAct, x, filters=filters, **window(x, size, **rest)
    )


def fully_connected(x, filters, **rest):
    return with_epilogue(FullyConnected, x, filters=filters, **layouts(x, **rest))


def depthwise(x, size, multiplier=1, **rest):
    return conv(x, x[1] * multiplier, size, group=x[1], **rest)


def conv_transpose(x, filters, size, output_padding=0, **rest):
    extra = per_axis(output_padding, len(x) - 2)
    fields = window(x, size, **({"pads": 0} | rest))
    return with_epilogue(ConvTransposeBiasAct, x, filters=filters, output_padding=extra, **fields)


def shift(x, directions, **rest):
    """`directions` gives each channel's."""
    return Case(Shift(shifts=encode_runs(map(directions, range(x[1]))), **layouts(x, **rest)), x)


def shift_conv(x, filters, directions, **rest):
    fields = layouts(x, **rest)
    fields.setdefault("residual_layout", fields["y_layout"])
    shifts = encode_runs(map(directions, range(x[1])))
    return Case(ShiftConv(filters=filters, shifts=shifts, **fields), x)


def magnify(x, factors, sampling, **rest):
    return Case(Magnify(factors=factors, sampling=sampling, **layouts(x, **rest)), x)


def norm(x, **rest):
    return with_epilogue(BatchNormAct, x, **layouts(x, **rest))


def training_norm(x, **rest):
    return with_epilogue(TrainingBatchNorm, x, epsilon=1e-3, **layouts(x, **rest))


def pool(x, reduction, size, **rest):
    return Case(WindowPool(reduction=reduction, **window(x, size, **rest)), x)


def global_pool(x, reduction, **rest):
    return Case(GlobalPool(reduction=reduction, **layouts(x, **rest)), x)


def make_operands(case, generator, digits=ir.DataType.FLOAT):
    """The node's inputs by name, in fp32 and in the node's layouts."""
    operator = case.operator

    def normal(shape, scale=1.0):
        values = generator.standard_normal(shape) * scale
        return values.astype(digits.numpy()).astype(np.float32)

    def whole(shape, largest):
        return generator.integers(-largest, largest + 1, shape).astype(np.float32)

    def image(shape, layout, values=normal):
        order = permutation(channels_first(len(layout)), layout)
        return np.ascontiguousarray(values(shape).transpose(order))

    def constants(layer, is_whole=False):
        found = {}
        if hasattr(layer, "pack"):
            shape = layer.standard_weights_shape()
            scale = (layer.filters / math.prod(shape)) ** 0.5
            found["weights"] = layer.pack(whole(shape, 1) if is_whole else normal(shape, scale))
        elif isinstance(layer, Pointwise):
            channels = sum(layer.parts) if isinstance(layer, WithParts) else layer.channels
            found |= {"weights": normal((layer.filters, channels), channels**-0.5)}
            found |= {"norm_table": whole((2, channels), 3)}
        if isinstance(layer, WithEpilogue):
            shape = (2 + 2 * layer.post_affine, getattr(layer, "filters", layer.channels))
            found["table"] = (
                whole(shape, 2) if is_whole else generator.standard_normal(shape, np.float32)
            )
        return found

    values = functools.partial(whole, largest=3) if case.whole_numbers else normal
    operands = {"x": image(case.x, operator.x_layout, values)}
    sides = operator.side_shapes(operands["x"].shape)
    operands |= zip(operator.side_inputs(), map(values, sides), strict=True)
    for prefix, layer in operator.layers() if isinstance(operator, Chain) else [("", operator)]:
        found = constants(layer, case.whole_numbers and bool(prefix))
        operands |= {prefix + name: array for name, array in found.items()}
    if "residual" in operator.input_names():
        operands["residual"] = image(case.residual or result_shape(case), operator.residual_layout)
    return {name: operands[name] for name in operator.input_names()}


def result_shape(case):
    first = channels_first(len(case.x))
    plain = dataclasses.replace(case.operator, residual="none", y_layout=first)
    operands = make_operands(Case(plain, case.x), np.random.default_rng(0))
    return stock_session(model_of([plain])).run(None, feeds_of([operands]))[0].shape


def model_of(operators, dtype=ir.DataType.FLOAT, opset=19):
    """Independent nodes. Every operand is an fp32 input, named `{index}.{operand}`."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="cases")

    def cast(value, to):
        if value.dtype == to:
            return value
        graph.append(
            ir.node("Cast", [value], {"to": to}, outputs=[ir.val(f"{value.name}.cast", to)])
        )
        return graph[-1].outputs[0]

    for index, operator in enumerate(operators):
        inputs = [ir.val(f"{index}.{name}", ir.DataType.FLOAT) for name in operator.input_names()]
        graph.inputs.extend(inputs)
        inputs = [x if is_table(x.name) else cast(x, dtype) for x in inputs]
        output = ir.val(f"{index}.y", dtype)
        graph.append(operator.to_node(inputs, output, f"node{index}"))
        graph.outputs.append(cast(output, ir.DataType.FLOAT))
    model = ir.Model(graph, ir_version=10)
    embed_functions(model)
    return ir.to_proto(model)


def feeds_of(all_operands):
    return {
        f"{index}.{name}": np.ascontiguousarray(array)
        for index, operands in enumerate(all_operands)
        for name, array in operands.items()
    }


@functools.lru_cache(maxsize=8)
def oracle(*operators):
    return stock_session(model_of(operators))


class Expectation:
    """Random operands for some cases, and what the functions make of them."""

    def __init__(self, cases, arithmetic):
        _, digits, self.rounding = ARITHMETIC[arithmetic]
        generator = np.random.default_rng(zlib.crc32(os.environ["PYTEST_CURRENT_TEST"].encode()))
        self.cases, self.operators = cases, [case.operator for case in cases]
        self.operands = [make_operands(case, generator, digits) for case in cases]
        self.feeds = feeds_of(self.operands)
        self.results = oracle(*self.operators).run(None, self.feeds)
        linear = [
            dataclasses.replace(o, activation="identity") if hasattr(o, "activation") else o
            for o in self.operators
        ]
        # A norm's centring could cancel the magnitudes, which are of order 1 with it or without.
        linear = [
            BatchNormAct(**fields_of(o, BatchNormAct), x_layout=o.x_layout, y_layout=o.y_layout)
            if isinstance(o, TrainingBatchNorm)
            else o
            for o in linear
        ]
        self.magnitudes = oracle(*linear).run(None, {k: abs(v) for k, v in self.feeds.items()})

    def mismatch(self, index, got):
        """What is wrong with a kernel's result, element by element; None if nothing is."""
        want, case = self.results[index], self.cases[index]
        assert got.shape == want.shape, case
        # The 1 stands for the activations, which are accurate relative to 1 and not to 0.
        allowed = self.rounding * abs(want) + SUM_ERROR * (self.magnitudes[index] + 1)
        wrong = ~(abs(got - want) <= allowed)
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"{wrong.sum()} wrong, first {at}: {got[at]} for {want[at]} in {case}"


def check(cases, device, arithmetic):
    """Hold each kernel to its function."""
    expectation = Expectation(cases, arithmetic)
    model = model_of(expectation.operators, ARITHMETIC[arithmetic][0])
    del model.functions[:]  # So that nothing but a kernel can run the nodes.
    session = exposed_session(model, device, use_tf32=int(arithmetic != "fp32"))
    errors = [
        expectation.mismatch(*result) for result in enumerate(session.run(None, expectation.feeds))
    ]
    assert not any(errors), "\n".join(filter(None, errors))
