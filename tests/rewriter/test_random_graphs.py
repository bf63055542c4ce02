"""Random graphs of all that a region takes compute the same: on the functions, and on the kernels.

Each block gives a tensor of the image's own size, at any even size, so that any two can meet.
"""

import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import convpack
from convpack._quantize import quantize
from convpack._rewriter.verify.compare import allowed_drift, relative_error
from convpack._rewriter.verify.widen import with_true_rounding
from support.graphs import Graph, ints, is_one_region, op_counts, random_feeds, sessions_of
from support.quantizer import exact_result, quantized
from support.sessions import library_session, stock_session

END = 2**63 - 1


class Blocks:
    """Each takes a tensor and its channel count, and gives another pair."""

    def __init__(self, g, r, axes):
        self.g, self.r, self.axes = g, r, axes

    def _conv(self, x, channels, filters, kernel, group=1, **attributes):
        weights = self.g.normal(filters, channels // group, *kernel)
        bias = [self.g.normal(filters)] * self.r.randint(0, 1)
        return self.g.Conv(x, weights / weights[0].size ** 0.5, *bias, group=group, **attributes)

    def _each(self, *choices):
        return [self.r.choice(choices) for _ in range(self.axes)]

    def _along_channels(self, channels):
        return self.g.random.uniform(0.5, 1.5, (channels, *[1] * self.axes))

    def _sizes(self, x, *first):
        return self.g.Concat(ints(*first), self._cut(self.g.Shape(x), 0, 2, END), axis=0)

    def _cut(self, x, axis, start, end, step=1):
        return self.g.Slice(x, ints(start), ints(end), ints(axis), ints(step))

    def _resized_like(self, y, x):
        g, mode = (
            self.g,
            self.r.choice(["nearest", "linear", "cubic"][: {1: 1, 2: 3, 3: 2}[self.axes]]),
        )
        parts = self._cut(g.Shape(y), 0, 0, 2), self._cut(g.Shape(x), 0, 2, END)
        coordinates = self.r.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        )
        nearest = self.r.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": nearest}
        return g.Resize(y, "", "", g.Concat(*parts, axis=0), mode=mode, **attributes)

    def conv(self, x, channels):
        filters = self.r.choice([channels, channels, 3, 8, 13, 24])
        group = self.r.choice([n for n in (1, 1, 2, channels) if channels % n == 0 == filters % n])
        kernel = self.r.choice([[1] * self.axes, [3] * self.axes, self._each(1, 2, 3, 5)])
        dilations = self._each(1, 1, 1, 2)
        totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
        before = [self.r.choice([total // 2, total // 2, 0]) for total in totals]
        pads = [*before, *np.subtract(totals, before).tolist()]
        return self._conv(
            x, channels, filters, kernel, group, pads=pads, dilations=dilations
        ), filters

    def padded_conv(self, x, channels):
        mode = self.r.choice(["constant", "reflect", "edge", *["wrap"] * (self.g.opset >= 19)])
        fill = [self.r.choice([0.0, 0.5])] if mode == "constant" else []
        y = self.g.Pad(x, ints(*[0, 0, *[1] * self.axes] * 2), *fill, mode=mode)
        return self._conv(y, channels, 8, [3] * self.axes), 8

    def moved(self, x, channels):
        before = self._each(-1, 0, 1)
        return self.g.Pad(x, ints(0, 0, *before, 0, 0, *np.negative(before))), channels

    def pool(self, x, channels):
        window = {"kernel_shape": [3] * self.axes, "pads": [1] * 2 * self.axes}
        if self.r.random() < 0.5:
            return self.g.MaxPool(x, **window), channels
        return self.g.AveragePool(x, count_include_pad=self.r.randint(0, 1), **window), channels

    def down_and_up(self, x, channels):
        g, twos = self.g, [2] * self.axes
        small = self.r.choice([g.MaxPool, g.AveragePool])(x, kernel_shape=twos, strides=twos)
        if self.r.random() < 0.5:
            mode = self.r.choice(["nearest", "linear"][: self.axes])
            return g.Resize(small, "", np.float32([1, 1, *twos]), mode=mode), channels
        weights = g.normal(channels, 5, *twos) / channels**0.5
        return g.ConvTranspose(small, weights, strides=twos), 5

    def strided(self, x, channels):
        small = self._conv(
            x, channels, 8, [3] * self.axes, strides=self._each(2, 3), pads=[1] * 2 * self.axes
        )
        return self._resized_like(small, x), 8

    def fraction(self, x, channels):
        scales = np.float32([1, 1, *self._each(0.75, 1.5, 2.25)])
        return self._resized_like(self.g.Resize(x, "", scales), x), channels

    def split(self, x, channels):
        cut = self.r.randint(1, channels - 1)
        first, second = self.g.Split(x, ints(cut, channels - cut), axis=1, outputs=2)
        second, width = self.r.choice([self.conv, self.activation])(second, channels - cut)
        return self.g.Concat(second, first, axis=1), cut + width

    def dense(self, x, channels):
        y, filters = self.conv(x, channels)
        return self.g.Concat(x, y, axis=1), channels + filters

    def flipped(self, x, channels):
        return self._cut(x, self.r.randint(1, 1 + self.axes), -1, -END, -1), channels

    def every_other(self, x, channels):
        axis = self.r.randint(1, 1 + self.axes)
        return self.g.Concat(*(self._cut(x, axis, n, END, 2) for n in (1, 0)), axis=axis), channels

    def gathered(self, x, channels):
        indices = [self.r.randrange(-channels, channels) for _ in range(6)]
        return self.g.Gather(x, ints(*indices), axis=1), 6

    def shuffle(self, x, channels):
        g = self.g
        groups = g.Reshape(self._conv(x, channels, 12, [1] * self.axes), self._sizes(x, 0, 3, 4))
        turned = g.Transpose(groups, perm=[0, 2, 1, *range(3, 3 + self.axes)])
        return g.Reshape(turned, self._sizes(x, 0, -1)), 12

    def pixel_shuffle(self, x, channels):
        if self.axes != 2:
            return self.shuffle(x, channels)
        deep = self._conv(self.g.SpaceToDepth(x, blocksize=2), 4 * channels, 20, [1, 1])
        return self.g.DepthToSpace(deep, blocksize=2, mode=self.r.choice(["DCR", "CRD"])), 5

    def tokens(self, x, channels):
        g = self.g
        rows = g.Transpose(g.Reshape(x, ints(0, channels, -1)), perm=[0, 2, 1])
        y = g.Add(g.MatMul(rows, g.normal(channels, 9) / channels**0.5), g.normal(9))
        return g.Reshape(g.Transpose(g.Relu(y), perm=[0, 2, 1]), self._sizes(x, 0, 9)), 9

    def softmax(self, x, channels):
        kind = self.r.choice([self.g.Softmax, self.g.LogSoftmax])
        return kind(x, axis=self.r.randint(1, 1 + self.axes)), channels

    def centred(self, x, channels):
        g, axes = self.g, self.r.sample(range(1, 2 + self.axes), self.r.randint(1, 2))
        reduce = self.r.choice([g.ReduceMean, g.ReduceMax, g.ReduceMin])
        return g.Sub(x, reduce(x, axes=axes) if g.opset < 18 else reduce(x, ints(*axes))), channels

    def gate(self, x, channels):
        g = self.g
        factors = g.Sigmoid(self._conv(g.GlobalAveragePool(x), channels, channels, [1] * self.axes))
        return g.Mul(x, self.r.choice([factors, g.Expand(factors, g.Shape(x))])), channels

    def constant(self, x, channels):
        g = self.g
        operands = [x, self.r.choice([self._along_channels(channels), g.random.uniform(0.5, 2)])]
        if self.r.random() < 0.2:
            return g.Div(*operands), channels
        return self.r.choice([g.Add, g.Sub, g.Mul, g.Max])(*self.r.sample(operands, 2)), channels

    def norm(self, x, channels):
        return self.g.norm(x, channels), channels

    def activation(self, x, channels):
        names = ["Relu", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Neg"]
        names += ["Elu", "Softplus", "Softsign", "Abs", "Erf", "Sin", "Cos"]
        return getattr(self.g, self.r.choice(names))(x), channels

    def formula(self, x, channels):
        g = self.g
        return self.r.choice(
            [
                lambda: g.Mul(x, g.Sigmoid(x)),
                lambda: g.Mul(x, g.Tanh(g.Softplus(x))),
                lambda: g.PRelu(x, self._along_channels(channels) - 1),
                lambda: g.Where(g.Less(x, 0.0), g.Mul(x, 0.3), g.Tanh(x)),
                lambda: g.Div(x, g.Sqrt(g.Add(g.Pow(x, 2.0), 1.0))),
                lambda: g.Log(g.Add(g.Exp(g.Clip(x, -2.0, 2.0)), 1.0)),
                lambda: g.Reciprocal(g.Add(g.Abs(x), 0.5)),
            ]
        )(), channels


KINDS = [name for name in vars(Blocks) if not name.startswith("_")]
KINDS += ["conv"] * 8 + ["activation"] * 3 + ["norm", "formula"]


def random_model(seed, dtype=np.float32, ranks=(1, 2, 2, 2, 3)):
    """With the shapes to run it at."""
    r = random.Random(seed)
    axes, channels = r.choice(ranks), r.choice([3, 8, 16])
    shapes = [(2, channels, *(4, 8, 6)[-axes:]), (1, channels, *(6, 4, 10)[-axes:])]
    is_open = r.random() < 0.5
    declared = ["n", channels, *"dhw"[-axes:]] if is_open else shapes[0]
    g = Graph(r.choice([14, 17, 19, 21]), dtype, seed, x=list(declared))
    blocks = Blocks(g, r, axes)
    values = [blocks.conv("x", channels)]
    for _ in range(r.randint(3, 12)):
        x, channels = values[-1] if r.random() < 0.8 else r.choice(values)
        if r.random() < 0.2:
            other = r.choice([name for name, width in values if width == channels])
            values.append((r.choice([g.Add, g.Add, g.Max])(*r.sample([x, other], 2)), channels))
        else:
            values.append(getattr(blocks, r.choice(KINDS) if channels > 1 else "conv")(x, channels))
    outputs = dict.fromkeys([values[-1][0], r.choice(values)[0]])
    model = g.model(*(g.info(name, [None] * (2 + axes)) for name in outputs))
    return model, shapes[: 1 + is_open]


def rewrite(model, seed, **options):
    """Mostly without the rewriter's own check, so that these stand by themselves."""
    result, _ = convpack.rewrite(model, verify=seed % 4 == 0, rewrite_all=seed % 3 == 0, **options)
    onnx.checker.check_model(result)
    assert result.graph.output == model.graph.output
    return result


@pytest.mark.parametrize("seed", range(120))
def test_in_fp32(device, seed):
    model, shapes = random_model(seed)
    result = rewrite(model, seed)
    assert is_one_region(result)
    for shape in shapes:
        feeds = random_feeds(model, x=shape)
        expected = stock_session(model).run(None, feeds)
        for session in sessions_of(result, device):
            assert max(map(relative_error, expected, session.run(None, feeds))) <= 1e-4


@pytest.mark.parametrize("seed", range(200, 260))
def test_in_half_types(device, seed):
    precision = ["keep", "fp16", "keep", "fp16", "bf16"][seed % 5]
    model, shapes = random_model(seed, np.float16 if precision == "keep" else np.float32)
    result = rewrite(model, seed, precision=precision)
    assert is_one_region(result)
    # The original with every tensor rounded shows how far the network drifts by itself.
    half = onnx.shape_inference.infer_shapes(random_model(seed, np.float16)[0])
    rounding = stock_session(ir.to_proto(with_true_rounding(ir.from_proto(half))))
    for shape in shapes:
        feeds = random_feeds(model, x=shape)
        wide = {"x": feeds["x"].astype(np.float32)}
        expected = exact_result(model, wide)
        bound = allowed_drift(max(map(relative_error, expected, rounding.run(None, wide))))
        for session in sessions_of(result, device):
            errors = map(relative_error, expected, session.run(None, feeds))
            assert max(errors) <= bound * (8 if precision == "bf16" else 1)


@pytest.mark.parametrize("seed", range(300, 340))
def test_quantized(device, seed):
    original, shapes = random_model(seed, ranks=(1, 2, 2, 2))
    form = [{}, {"activations": "QUInt8"}, {"op_types": ["Conv", "MatMul"]}][seed % 3]
    model = quantized(original, [random_feeds(original, n, x=shapes[0]) for n in range(3)], **form)
    assert_same_integers(model, shapes, device, seed)


@pytest.mark.parametrize("seed", range(400, 424))
def test_our_own_quantization(device, tmp_path, seed):
    original, shapes = random_model(seed, ranks=(1, 2, 2, 2))
    feeds = random_feeds(original, x=shapes[0])
    np.savez(tmp_path / "sample.npz", **feeds)
    ours = quantize(ir.from_proto(original), [tmp_path / "sample.npz"], (), lambda step: None)
    model = ir.to_proto(ours.model)
    for want, got in zip(exact_result(original, feeds), exact_result(model, feeds), strict=True):
        assert np.abs(got - want).mean() <= np.abs(want).max() / 30
    assert_same_integers(model, shapes, device, seed)


def assert_same_integers(model, shapes, device, seed):
    result = rewrite(model, seed)
    assert not {"Conv", "ConvTranspose", "MatMul"} & op_counts(result).keys()
    for shape in shapes:
        feeds = random_feeds(model, x=shape)
        expected = exact_result(model, feeds)
        for session in (stock_session(result), library_session(result, device, use_tf32=0)):
            for want, got in zip(expected, session.run(None, feeds), strict=True):
                # A tie that tips moves a few values by a step, and a fault moves most of them.
                assert relative_error(want, got) <= 5e-2
                assert np.abs(got - want).mean() <= np.abs(want).max() / 1000
