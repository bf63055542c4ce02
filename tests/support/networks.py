"""Small networks that between them give every merged operator."""

from support.graphs import Graph, ints


def relu6(g, x):
    return g.Clip(x, 0.0, 6.0)


def inverted_residual(g, x, channels, hidden, filters, size=3, stride=1):
    y = x if hidden == channels else relu6(g, g.conv(x, channels, hidden, 1))
    y = relu6(g, g.conv(y, hidden, hidden, size, group=hidden, strides=[stride] * 2))
    y = g.conv(y, hidden, filters, 1)
    return g.Add(y, x) if (channels, stride) == (filters, 1) else y


def squeeze_excite(g, x, channels, hidden):
    gate = g.conv(g.Relu(g.conv(g.GlobalAveragePool(x), channels, hidden, 1)), hidden, channels, 1)
    return g.Mul(g.HardSigmoid(gate), x)


def every_merge(shape, **arguments):
    g = Graph(x=shape, **arguments)
    y = g.Relu(g.conv("x", 3, 16, 5, strides=[2, 2]))
    y = g.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = inverted_residual(g, inverted_residual(g, y, 16, 16, 24), 24, 72, 24)
    wide = g.HardSwish(g.conv(g.HardSwish(g.conv(y, 24, 48, 1)), 48, 48, 5, group=48))
    gated = g.conv(squeeze_excite(g, wide, 48, 12), 48, 16, 1)
    dense = g.conv(g.Relu(g.norm(g.Concat(y, gated, axis=1), 40)), 40, 8, 1)
    y = g.Relu(g.conv(g.Concat(dense, gated, y, axis=1), 48, 32, 1))
    return g.model(g.Gemm(g.Flatten(g.GlobalAveragePool(y)), g.normal(32, 10) / 6, g.normal(10)))


def video_network(shape):
    """Its images become volumes of one channel, and it has a norm in training."""
    g = Graph(x=shape)
    statistics = g.normal(3), g.normal(3) ** 2
    y = g.BatchNormalization("x", g.normal(3), g.normal(3), *statistics, training_mode=1, outputs=3)
    y = g.Relu(g.Conv(g.Unsqueeze(y[0], ints(1)), g.normal(8, 1, 2, 3, 3) / 4, g.normal(8)))
    return g.model(g.Conv(y, g.normal(8, 8, 3, 3, 3) / 15, pads=[1] * 6, strides=[1, 2, 2]))
