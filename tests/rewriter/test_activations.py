import numpy as np
import pytest

from support.graphs import Graph, is_one_region, outline, rewritten, steps


def relu6(g, x):
    return g.Clip(x, min=0.0, max=6.0) if g.opset < 11 else g.Clip(x, 0.0, 6.0)


def gelu_tanh(g, x, cube):
    inner = g.Mul(0.7978845608, g.Add(x, g.Mul(0.044715, cube)))
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


# The activation, the opset, and a spelling.
SPELLINGS = [
    ("relu", 7, lambda g, x: g.Relu(x)),
    ("relu", 13, lambda g, x: g.Max(0.0, x)),
    ("relu", 13, lambda g, x: g.Clip(x, 0.0)),
    ("clip", 7, relu6),
    ("clip", 11, relu6),
    ("clip", 11, lambda g, x: g.Clip(x, "", 1.0)),
    ("clip", 13, lambda g, x: g.Min(g.Relu(x), 2.0)),
    ("leaky_relu", 9, lambda g, x: g.LeakyRelu(x)),
    ("leaky_relu", 16, lambda g, x: g.PRelu(x, [0.25])),
    ("leaky_relu", 13, lambda g, x: g.Max(g.Mul(x, 0.1), x)),
    ("leaky_relu", 13, lambda g, x: g.Max(x, g.Mul(x, 0.1))),
    ("hard_sigmoid", 9, lambda g, x: g.HardSigmoid(x)),
    ("hard_swish", 14, lambda g, x: g.HardSwish(x)),
    ("hard_swish", 11, lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6))),
    ("hard_swish", 11, lambda g, x: g.Mul(g.HardSigmoid(x), x)),
    ("hard_swish", 8, lambda g, x: g.Div(g.Mul(x, relu6(g, g.Add(x, 3.0))), 6.0)),
    ("hard_swish", 12, lambda g, x: g.Mul(x, g.Div(relu6(g, g.Add([3.0], x)), 6.0))),
    ("hard_swish", 12, lambda g, x: g.Mul(g.Mul(x, 1 / 6), relu6(g, g.Add(x, 3.0)))),
    ("sigmoid", 9, lambda g, x: g.Sigmoid(x)),
    ("silu", 9, lambda g, x: g.Mul(g.Sigmoid(x), x)),
    ("silu", 13, lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702)))),
    ("silu", 24, lambda g, x: g.Swish(x)),
    ("gelu", 20, lambda g, x: g.Gelu(x)),
    ("gelu", 9, lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)),
    ("gelu_tanh", 20, lambda g, x: g.Gelu(x, approximate="tanh")),
    ("gelu_tanh", 13, lambda g, x: gelu_tanh(g, x, g.Pow(x, 3.0))),
    ("gelu_tanh", 13, lambda g, x: gelu_tanh(g, x, g.Mul(x, g.Mul(x, x)))),
    ("mish", 18, lambda g, x: g.Mish(x)),
    ("mish", 9, lambda g, x: g.Mul(g.Tanh(g.Softplus(x)), x)),
    ("relu mul", 13, lambda g, x: g.Pow(g.Relu(x), 2.0)),
    ("relu mul", 13, lambda g, x: g.Mul(*[g.Relu(x)] * 2)),
    ("elu", 9, lambda g, x: g.Elu(x, alpha=0.7)),
    ("tanh", 9, lambda g, x: g.Tanh(x)),
    ("softplus", 9, lambda g, x: g.Softplus(x)),
    ("leaky_relu", 9, lambda g, x: g.PRelu(x, g.normal(8, 1, 1))),
]


def wide_conv(g):
    """Its results reach well past both bends of a hard-swish."""
    return g.Conv("x", 1.5 * g.normal(8, 8, 1, 1))


@pytest.mark.parametrize(("name", "opset", "spelling"), SPELLINGS)
def test_spellings(device, name, opset, spelling):
    g = Graph(opset, x=[2, 8, 9, 11])
    result = rewritten(
        g.model(spelling(g, wide_conv(g)), spelling(g, "x")), device=device, rewrite_all=True
    )
    assert outline(result) == [f"conv {name}", f"map {name}"]


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda g, x: g.Div(g.Mul(x, relu6(g, g.Add(x, 2.0))), 5.0),
        lambda g, x: g.Mul(x, g.Clip(g.Add(x, 3.0), 1.0, 6.0)),
        lambda g, x: g.Mul(x, g.Relu(x)),
        lambda g, x: g.Mul(x, g.Sigmoid(g.Add(x, 1.0))),
        lambda g, x: g.Mul(x, g.Sigmoid("x")),
        lambda g, x: g.Mul(x, g.Add(g.Erf(x), 2.0)),
        lambda g, x: g.Mul(x, g.Tanh(x)),
        lambda g, x: g.Add(x, g.Sigmoid(x)),
        lambda g, x: g.Div(6.0, g.Add(g.Relu(x), 1.0)),
        lambda g, x: g.Clip(x, 2.0, 1.0),
        lambda g, x: g.Min(g.Relu(x), -1.0),
        lambda g, x: g.Max(x, g.Neg(x)),
        lambda g, x: g.Max(x, g.Add(x, 1.0)),
        lambda g, x: g.LeakyRelu(x, alpha=1.0),
        lambda g, x: g.LeakyRelu(g.LeakyRelu(x, alpha=-2.0), alpha=3.0),
        lambda g, x: g.Mul(x, g.Tanh(g.Softplus(g.Mul(x, 2.0)))),
        lambda g, x: g.Mul(x, g.Add(g.Softplus(x), 1.0)),
        lambda g, x: g.Mul(g.Relu(x), 0.0),
        lambda g, x: g.Pow(g.Relu(x), 3.0),
        lambda g, x: g.Pow(2.0, g.Relu(x)),
        lambda g, x: g.Pow(g.Add(g.Relu(x), 1.0), 2.0),
        lambda g, x: g.Pow(g.Relu(x), np.full((1, 1, 1, 1, 1), 2, np.float32)),
    ],
)
def test_near_misses_compute_the_same(near_miss):
    g = Graph(x=[2, 8, 9, 11])
    assert is_one_region(rewritten(g.model(near_miss(g, wide_conv(g))), verify=False))


def test_a_gate_that_others_read_stays():
    g = Graph(x=[2, 8, 9, 11])
    y = wide_conv(g)
    gate = g.Sigmoid(y)
    assert outline(rewritten(g.model(g.Mul(y, gate), gate))) == ["conv", "map sigmoid", "map mul"]


def test_a_gate_a_residual_and_an_activation_are_one_map():
    g = Graph(x=[2, 8, 9, 11], gate=[2, 8, 1, 1], other=[2, 8, 9, 11])
    y = g.Relu(g.Add(g.Mul("x", "gate"), "other"))
    assert outline(rewritten(g.model(g.Conv(y, g.normal(8, 8, 1, 1))))) == [
        "map mul add relu",
        "conv",
    ]


def test_a_bound_from_an_input_is_an_operand():
    g = Graph(x=[2, 8, 9, 11], top=[])
    assert outline(rewritten(g.model(g.Clip(wide_conv(g), "", "top")))) == ["conv", "map clip"]


def test_affine_after_the_activation():
    g = Graph(x=[2, 8, 9, 11])
    y = g.norm(g.Add(g.Mul(g.HardSwish(wide_conv(g)), -1.3), 0.4), 8)
    assert outline(rewritten(g.model(g.Add(y, "x")))) == ["conv hard_swish affine add"]


def test_constants_rounded_to_fp16_are_kept_as_they_are():
    g = Graph(dtype=np.float16, x=[2, 8, 9, 11])
    y = wide_conv(g)
    y = g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5)
    (step,) = steps(rewritten(g.model(y), tolerance=2e-3))
    assert step.program[0].operands[1] == np.float32(1 / float(np.float16(2**0.5)))


@pytest.mark.parametrize("bound", [1e3, 65504.0, 1e9])
@pytest.mark.parametrize("low", [-1, 0])
def test_a_wide_clip_keeps_the_digits_of_small_values(device, low, bound):
    g = Graph(x=[2, 8, 9, 11])
    y = g.Clip(g.Mul(g.Add(wide_conv(g), "x"), 0.7071), low * bound, bound)
    small = g.normal(2, 8, 9, 11).astype(np.float32) / 100
    assert is_one_region(rewritten(g.model(y), {"x": small}, device=device, verify=False))
