"""Random regions, with awkward channel counts and every kind of step."""

import itertools
import math

from support.regions import Region

CHANNELS = (1, 3, 4, 8, 12, 16, 19, 24, 32, 58, 64)
ACTIVATIONS = (
    *("relu {}", "clip {} 0 6", "leaky_relu {} 0.1", "silu {} 1", "sigmoid {} 1", "mish {}"),
    *("hard_swish {} 0.16666667 0.5", "gelu {} 0.70710677", "elu {} 1", "tanh {}", "abs {}"),
)


class Grower:
    def __init__(self, seed, dtype):
        self.region = Region(dtype, seed)
        self.random = self.region.random
        sizes = [self.pick(1, 2, 5, 8, 11) for _ in range(self.pick(1, 2, 2, 2, 2, 2, 3))]
        self.tensors = [self.region.input(self.pick(1, 2, 3), self.pick(*CHANNELS), *sizes)]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def like(self, shape, but_axis=None):
        def key(sizes):
            return [size for axis, size in enumerate(sizes) if axis != but_axis]

        return [x for x in self.tensors if key(x.shape) == key(shape)]

    def program(self, shape, first="%0", at_least=0):
        instructions = []
        for _ in range(max(at_least, self.pick(0, 1, 1, 2, 3))):
            last = f"%{len(instructions)}" if instructions else first
            per_channel = (shape[1], *[1] * (len(shape) - 2))
            kind = self.pick("activation", "activation", "residual", "residual", "channel", "any")
            if kind == "residual" and (others := self.like(shape)):
                instructions.append(f"{self.pick('add', 'add', 'max')} {last} {self.pick(*others)}")
            elif kind == "channel":
                a, b = (self.region.constant(*per_channel, scale=0.7) for _ in "ab")
                instructions.append(self.pick(f"affine {last} {a} {b}", f"leaky_relu {last} {a}"))
            elif kind == "any":
                other = self.region.constant(*(self.pick(1, size) for size in shape), scale=0.7)
                instructions.append(self.pick(f"sub {other} {last}", f"mul {last} 0.2"))
            else:
                instructions.append(self.pick(*ACTIVATIONS).format(last))
        return " | ".join(instructions)

    def conv(self, x):
        group = self.pick(1, 1, 1, x.shape[1], math.gcd(x.shape[1], self.pick(2, 3, 4)))
        filters = self.pick(x.shape[1], group * max(1, self.pick(*CHANNELS) // group))
        kernel, stride = self.pick(1, 1, 3, 3, 5), self.pick(1, 1, 1, 2)
        shape = (x.shape[0], filters, *(-(-size // stride) for size in x.shape[2:]))
        program, dilation = self.program(shape), self.pick(1, 1, 1, 2)
        return self.region.conv(x, filters, kernel, program, stride, group, dilation)

    def block(self, x):
        region, wide = self.region, self.pick(16, 24, 58, 96)
        y = region.depthwise(region.conv(x, wide, 1, "relu %0"), self.pick(3, 5), "silu %0 1")
        if self.pick(0, 1):
            mean = region.reduce(y, "mean", range(2, len(y.shape)))
            gate = region.conv(region.conv(mean, 6, 1, "relu %0"), wide, 1, "sigmoid %0 1")
            y = region.map(f"mul {y} {gate}", y.shape)
        return region.conv(y, x.shape[1], 1, self.program(x.shape))

    def normed_first(self, x):
        """A layer norm or a batch norm, and the 1x1 layers and products that read it."""
        region, rank = self.region, len(x.shape)
        x = region.conv(x, self.pick(19, 32, 40, 72), self.pick(1, 3), self.pick("", "relu %0"))
        x = self.pick(x, x, region.slice(x, rank - 1, 0, 4), region.concat(x, x))
        numbers = " ".join(str(region.constant(x.shape[1], *[1] * (rank - 2))) for _ in "ab")
        if self.pick(0, 1):
            y = region.norm(x, [1], f"affine %0 {numbers}", epsilon=0.5)
        else:
            y = region.map(f"affine {x} {numbers}", x.shape)
        rows = region.matmul(region.transpose(y, 0, *range(2, rank), 1), self.pick(8, 19))
        image = region.conv(y, x.shape[1], 1, self.program(x.shape))
        return region.concat(image, region.transpose(rows, 0, rank - 1, *range(1, rank - 1)))

    def summed(self, x):
        region, group = self.region, self.pick(1, x.shape[1])
        wide = region.conv(x, x.shape[1], self.pick(1, 3, 5), group=group)
        y = region.conv(x, x.shape[1], 1, f"add %0 {wide}", group=group)
        y = region.map(self.pick(f"copy {y}", f"sub {y} {x}"), x.shape)
        return self.pick(lambda: y, lambda: self.map(y))()

    def conv_transpose(self, x):
        stride, group = self.pick(1, 2), self.pick(1, 1, x.shape[1])
        filters = x.shape[1] if group > 1 else self.pick(*CHANNELS)
        return self.region.conv_transpose(x, filters, self.pick(1, 2, 3), stride, "relu %0", group)

    def matmul(self, x):
        last = self.region.transpose(x, 0, *range(2, len(x.shape)), 1)
        y = self.region.matmul(last, self.pick(*CHANNELS), self.pick("", "gelu %0 0.70710677"))
        return self.region.transpose(y, 0, len(x.shape) - 1, *range(1, len(x.shape) - 1))

    def map(self, x):
        return self.region.map(self.program(x.shape, x, at_least=1), x.shape)

    def pool(self, x):
        stride = self.pick(1, 2)
        program = self.program(x.shape) if stride == 1 else ""
        return self.region.pool(x, self.pick("max", "average"), self.pick(3, 5), stride, program)

    def reduce(self, x):
        axes = self.pick([1], range(2, len(x.shape)), [len(x.shape) - 1])
        y = self.region.reduce(x, self.pick("mean", "max", "min"), axes)
        return self.region.map(f"sub {x} {y}", x.shape)

    def softmax(self, x):
        return self.region.core("softmax", x.shape, x=x, axes=[self.random.integers(len(x.shape))])

    def norm(self, x):
        image = list(range(2, len(x.shape)))
        axes = self.pick([1], image, image, [1, *image], image[-1:])
        groups = {"groups": math.gcd(x.shape[1], 4)} if 1 not in axes and self.pick(0, 1) else {}
        measure = self.pick("deviation", "deviation", "rms", "l2")
        # A small epsilon would magnify the roundings of a nearly constant x.
        return self.region.norm(x, axes, self.program(x.shape), measure, epsilon=0.5, **groups)

    def attention(self, x):
        k, v = (self.pick(*self.like(x.shape)) for _ in "kv")
        return self.region.attention(x, k, v, self.program(x.shape), scale=0.03)

    def resize(self, x):
        sizes = [self.pick(2 * size, 2 * size, size + 1) for size in x.shape[2:]]
        mode = self.pick(("nearest", "asymmetric"), ("linear", "half_pixel"))
        return self.region.resize(x, sizes, *mode, self.program((*x.shape[:2], *sizes)))

    def pad(self, x):
        pads = [self.pick(0, 0, 1) for _ in range(2 * len(x.shape))]
        return self.region.pad(x, pads, self.pick("constant", "edge"))

    def shift(self, x):
        if len(x.shape) != 4:
            return x
        interleaved, count = self.pick(0, 1), x.shape[1]
        groups = [c % 9 if interleaved else c * 9 // count for c in range(count)]
        y = self.region.shift(
            x, [(g // 3 - 1, g % 3 - 1) for g in groups], self.pick("zero", "wrap")
        )
        return self.region.conv(y, self.pick(*CHANNELS)) if self.pick(0, 1, 1) else y

    def concat(self, x):
        axis = self.pick(1, 1, 1, 0, len(x.shape) - 1)
        others = [self.pick(*self.like(x.shape, axis)) for _ in range(self.pick(1, 2))]
        return self.region.concat(*others, x, axis=axis)

    def slice(self, x):
        axis = self.pick(1, 1, 1, *range(len(x.shape)))
        size = x.shape[axis]
        half = (size + 1) // 2
        ends = self.pick((0, half, 1), (size - half, size, 1), (0, size, 2), (-1, -size - 1, -1))
        return self.region.slice(x, axis, *ends)

    def rearrange(self, x):
        if len(x.shape) != 4 or x.shape[1] % 4 or not self.pick(0, 1, 1, 1):
            return self.region.transpose(x, 0, *self.random.permutation(range(1, len(x.shape))))
        return self.pick(self.region.shuffle, self.region.pixel_shuffle)(x, 2)

    # Whole blocks, which single steps would seldom add up to.

    def branch(self, x):
        kernel = self.pick(1, 3, 3)
        return self.pick(
            lambda: x,
            lambda: self.map(x),
            lambda: self.region.pool(x, self.pick("max", "average")),
            lambda: self.region.depthwise(x, kernel, self.pick("", "", "relu %0")),
            lambda: self.region.conv(x, x.shape[1], kernel, self.pick("", "", "sigmoid %0 1")),
            lambda: self.region.conv(x, self.pick(*CHANNELS), kernel),
        )()

    def branches(self, x):
        widths = [self.pick(8, 12, 13, 26, 26, 44) for _ in range(self.pick(2, 3, 4))]
        wide = self.region.conv(x, sum(widths), 1, self.pick("", *ACTIVATIONS).format("%0"))
        ends = itertools.pairwise([0, *itertools.accumulate(widths)])
        parts = [self.branch(self.region.slice(wide, 1, *each)) for each in ends]
        self.tensors.append(self.pick(*parts))
        y = self.region.concat(*parts[self.pick(0, 0, 0, 1) :])
        y = self.map(y) if self.pick(0, 0, 1) else y
        return self.pick(self.conv, self.conv, self.conv, self.conv_transpose, self.pool)(y)

    def mixed_kernels(self, x):
        filters = [self.pick(*CHANNELS) for _ in range(self.pick(2, 3))]
        parts = [self.region.conv(x, count, self.pick(1, 3)) for count in filters]
        return self.map(self.region.concat(*parts))

    def upscale(self, x):
        if len(x.shape) != 4:
            return x
        factor, channels = self.pick(2, 2, 3, 4), self.pick(3, 8, 8, 16, 24)
        shape = (x.shape[0], channels * factor**2, *x.shape[2:])
        y = self.region.conv(x, shape[1], self.pick(1, 3), self.program(shape))
        return self.region.pixel_shuffle(y, factor, self.pick("CRD", "DCR"))

    def split_attention(self, x):
        count = self.pick(2, 3, 4, 9)
        wide = self.region.conv(x, count * x.shape[1], 1, "relu %0")
        stacked = self.region.reshape(wide, x.shape[0], count, *x.shape[1:])
        y = self.region.reduce(stacked, self.pick("sum", "mean", "max", "min"), [1])
        return self.region.reshape(y, *x.shape)

    def heads(self, x):
        region, count, depth = self.region, self.pick(1, 2, 3), self.pick(8, 10, 12, 30, 36)
        images, channels = x.shape[:2]
        tokens = region.transpose(region.reshape(x, images, channels, -1), 0, 2, 1)
        wide = region.matmul(tokens, 3 * count * depth)
        if self.pick(0, 1):
            whole = region.reshape(wide, images, -1, 3 * count, depth)
            parts = [region.slice(whole, 2, i * count, (i + 1) * count) for i in range(3)]
        else:
            cut = (
                region.slice(wide, 2, i * count * depth, (i + 1) * count * depth) for i in range(3)
            )
            parts = [region.reshape(each, images, -1, count, depth) for each in cut]
        q, k, v = (region.transpose(each, 0, 2, 1, 3) for each in parts)
        q = region.norm(q, [3], epsilon=0.5) if self.pick(0, 0, 1) else q
        if self.pick(0, 1, 1):
            y = region.attention(q, k, v, scale=0.03)
        else:
            scores = region.product(q, region.transpose(k, 0, 1, 3, 2), "mul %0 0.03")
            y = region.product(region.core("softmax", scores.shape, x=scores, axes=[3]), v)
        y = region.reshape(region.transpose(y, 0, 2, 1, 3), images, -1, count * depth)
        y = region.matmul(y, channels)
        scale, bias = (region.constant(channels, scale=0.7) for _ in "ab")
        y = region.map(f"affine {y} {scale} {bias} | add %1 {tokens}", y.shape)
        return region.reshape(region.transpose(y, 0, 2, 1), *x.shape)


def random_region(seed, dtype, most_elements=40_000, has_blocks=False):
    grower = Grower(seed, dtype)
    kinds = ["conv"] * 7 + ["concat"] * 3 + ["slice", "rearrange", "map"] * 2 + ["block", "shift"]
    kinds += ["conv_transpose", "matmul", "pool", "reduce", "softmax", "resize", "pad"]
    kinds += ["norm", "norm", "attention"]
    if has_blocks:
        kinds += ["branches", "mixed_kernels", "upscale", "split_attention", "heads", "summed"] * 4
        kinds += ["normed_first"] * 4
    for _ in range(grower.pick(2, 5, 9, 14)):
        x = grower.pick(*grower.tensors[-1:] * 5, *grower.tensors[-3:])
        y = getattr(grower, grower.pick(*kinds))(x)
        if math.prod(y.shape) <= most_elements:
            grower.tensors.append(y)
    others = [grower.pick(*grower.tensors) for _ in range(grower.pick(0, 0, 1, 2))]
    return grower.region.output(grower.tensors[-1], *others)
