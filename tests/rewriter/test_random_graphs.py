"""Random graphs of the operators that the rewriter knows compute the same afterwards."""

import random

import pytest

from support.graphs import Graph, ints, op_counts, rewritten


def pad(g, x, channels, r):
    top, left = r.choice([-1, 0, 1]), r.choice([-1, 0, 1])
    return g.Pad(x, ints(0, 0, top, left, 0, 0, -top, -left)), channels


def conv(g, x, channels, r):
    filters = r.choice([channels, channels, 3, 8, 24])
    group = r.choice([n for n in (1, 1, 2, channels) if channels % n == 0 == filters % n])
    return g.conv(x, channels, filters, r.choice([1, 1, 3, 5]), group=group), filters


def down_and_up(g, x, channels, r):
    small = r.choice([g.MaxPool, g.AveragePool])(x, kernel_shape=[2, 2], strides=[2, 2])
    if r.random() < 0.5:
        return g.Resize(small, "", [1.0, 1, 2, 2], mode=r.choice(["nearest", "linear"])), channels
    return g.ConvTranspose(small, g.normal(channels, 8, 2, 2) / channels, strides=[2, 2]), 8


def split(g, x, channels, r):
    first, second = g.Split(x, ints(1, channels - 1), axis=1, outputs=2)
    return g.Concat(
        pad(g, first, 1, r)[0], r.choice([g.Relu, g.Identity])(second), axis=1
    ), channels


def constant(g, x, channels, r):
    shape = r.choice([(), (channels, 1, 1), (1, channels, 1, 1), (6,), (4, 1)])
    operands = [x, g.random.uniform(0.5, 2, shape)]
    return r.choice([g.Add, g.Sub, g.Mul])(*r.sample(operands, 2)), channels


def activation(g, x, channels, r):
    name = r.choice(["Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Neg"])
    return getattr(g, name)(x), channels


def gate(g, x, channels, r):
    return g.Mul(x, g.Sigmoid(g.conv(g.GlobalAveragePool(x), channels, channels, 1))), channels


def transposed(g, x, channels, r):
    y = g.MatMul(g.Transpose(x, perm=[0, 2, 3, 1]), g.normal(channels, 8) / channels**0.5)
    return g.Transpose(y, perm=[0, 3, 1, 2]), 8


def norm(g, x, channels, r):
    return g.norm(x, channels), channels


STEPS = [conv, conv, conv, activation, activation, constant, norm]
STEPS += [pad, down_and_up, split, gate, transposed]


def random_model(seed):
    r = random.Random(seed)
    g = Graph(r.choice([14, 17, 21]), seed=seed, x=[r.choice([2, "n"]), 8, r.choice([4, "h"]), 6])
    values = [("x", 8)]
    for _ in range(r.randint(4, 18)):
        x, channels = values[-1] if r.random() < 0.8 else r.choice(values)
        if r.random() < 0.2:
            other = r.choice([name for name, width in values if width == channels])
            joined = r.choice([g.Add, g.Add, g.Max])(*r.sample([x, other], 2))
            values.append((joined, channels))
        else:
            values.append(r.choice(STEPS)(g, x, channels, r))
    return g.model(*dict.fromkeys([values[-1][0], r.choice(values[1:])[0]])), r


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(device, seed):
    model, r = random_model(seed)
    everything = r.random() < 0.7
    # Mostly without the rewriter's own check, so that this one stands by itself.
    options = {"rewrite_all": everything, "verify": seed % 3 == 0}
    result = rewritten(model, {"x": (2, 8, 4, 6)}, device=device, tolerance=1e-4, **options)
    if everything and result.functions:
        assert not {"Conv", "ConvTranspose", "BatchNormalization"} & op_counts(result).keys()
    assert result.graph.output == model.graph.output
