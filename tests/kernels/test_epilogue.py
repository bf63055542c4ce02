import itertools
import math

import numpy as np
import onnx_ir as ir
import pytest

from support.cases import check, conv, depthwise, feeds_of, model_of, norm
from support.opset1.epilogue import ACTIVATIONS
from support.sessions import library_session

PARAMETERS = {
    "clip": (-0.5, 1.5),
    "leaky_relu": (0.1, 0.0),
    "hard_sigmoid": (0.2, 0.5),
    "hard_swish": (1 / 6, 0.5),
    "sigmoid": (1.0, 0.0),
    "silu": (1.702, 0.0),
    "gelu": (0.5**0.5, 0.0),
    "gelu_tanh": (0.7978846, 0.0356774),
}


def activation(name):
    alpha, beta = PARAMETERS.get(name, (0.0, 0.0))
    return {"activation": name, "alpha": alpha, "beta": beta}


def carriers(**epilogue):
    """One case for each way in which kernels reach the epilogue."""
    return [
        conv((2, 16, 5, 7), 24, **epilogue),
        conv((2, 16, 5, 7), 19, 3, y_layout="NCHW", **epilogue),
        conv((2, 3, 5, 7), 16, 3, **epilogue),
        depthwise((2, 16, 5, 7), 3, **epilogue),
        norm((2, 16, 5, 7), **epilogue),
    ]


def test_every_combination(device, arithmetic):
    steps = itertools.product(ACTIVATIONS, [("none", 1), ("before", 0), ("after", 1)])
    cases = [
        case
        for name, (residual, post_affine) in steps
        for case in carriers(**activation(name), residual=residual, post_affine=post_affine)
    ]
    check(cases, device, arithmetic)


def test_residual_in_its_own_layout(device, arithmetic):
    layouts = ("NCHW", "NHWC")
    cases = [case for x in layouts for case in carriers(residual="after", residual_layout=x)]
    check(cases, device, arithmetic)


def test_residual_broadcasts_as_add_does(device, arithmetic):
    pairs = [
        ((2, 16, 5, 7), (1, 16, 5, 7)),
        ((2, 16, 5, 7), (2, 16, 1, 1)),
        ((2, 16, 5, 7), (2, 1, 5, 1)),
        ((2, 16, 1, 1), (2, 16, 3, 4)),
        ((1, 16, 5, 1), (3, 16, 1, 2)),
        ((1, 16, 5, 7), (0, 16, 5, 7)),
    ]
    cases = [
        case
        for x, residual in pairs
        for rest in [{"residual": "before", "residual_shape": residual, "activation": "relu"}]
        for case in (conv(x, 16, 3, **rest), depthwise(x, 3, **rest), norm(x, **rest))
    ]
    cases.append(conv((2, 8, 3, 3), 1, residual="after", residual_shape=(2, 5, 3, 3)))
    check(cases, device, arithmetic)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_extreme_values(device, name):
    """A NaN stays one, and a huge value makes none."""
    case = norm((1, 1, 1, 5), **activation(name))
    x = np.array([np.nan, 1e30, -1e30, 100, -100], np.float32).reshape(1, 1, 5, 1)
    feeds = feeds_of([{"x": x, "table": np.array([[1], [0]], np.float32)}])
    (y,) = library_session(model_of([case.operator]), device).run(None, feeds)
    assert np.isnan(y.ravel()).tolist() == [True, False, False, False, False]


def test_gelu_of_every_half(device):
    """A result in 16 bits takes a shorter polynomial on the GPU."""
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.where(np.isfinite(x), x, 0).astype(np.float32).reshape(1, 64, 128, 8)
    case = norm((1, 8, 64, 128), **activation("gelu"))
    feeds = feeds_of([{"x": x, "table": np.repeat([[1], [0]], 8, 1).astype(np.float32)}])
    (y,) = library_session(model_of([case.operator], ir.DataType.FLOAT16), device).run(None, feeds)
    exact = np.vectorize(lambda value: value * math.erfc(-value * 0.5**0.5) / 2)(x.astype(float))
    np.testing.assert_allclose(y, exact, rtol=2**-11, atol=2e-6)
