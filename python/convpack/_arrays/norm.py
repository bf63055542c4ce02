"""Batch norm in training. Statistics and their gradients are fp32, or fp64 for such an x."""

from typing import Any

from convpack._arrays.arrays import View
from convpack._arrays.call import FLOATS, Call, choice, real
from convpack._arrays.convolution import per_channel
from convpack._arrays.images import Images
from convpack._arrays.repeats import repeatable
from convpack._errors import ArgumentError

ACTIVATIONS = ("identity", "relu", "hard_swish")
_RANKS = (2, 3, 4, 5)


@repeatable
def channel_sums(x: Any, *, layout: str = "NCHW", out: Any = None, stream: Any = None) -> Any:
    """An fp64 array of [2, channels]: the sums of each channel, and those of its squares."""
    source = Images(call := Call(stream), layout, "x", x, FLOATS, _RANKS).first
    sums = call.output("out", out, ["float64"], (2, source.shape[1]))
    call.put(source)
    call.put_dense(sums)
    call.run("channel_sums")
    return sums.source


@repeatable
def batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    *,
    epsilon: float = 1e-5,
    activation: str = "identity",
    sums: Any = None,
    layout: str = "NCHW",
    out: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """y, and the mean and the biased variance of each channel of x.

    `sums` may give the `channel_sums` of x, as a convolution leaves them. `out` is y, or all three.
    """
    images = Images(call := Call(stream), layout, "x", x, FLOATS, _RANKS)
    source = images.first
    affine = _affine(call, source, gamma, beta)
    known = None if sums is None else call.input("sums", sums, ["float64"], (2, source.shape[1]))
    y, mean, variance = _outputs(images, out)
    call.put(source, y, *affine)
    _put_norm(call, mean, variance, activation, epsilon)
    call.put_dense(known)
    call.run("batch_norm")
    return y.source, mean.source, variance.source


@repeatable
def batch_norm_gradient(
    x: Any,
    dy: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    activation: str = "identity",
    layout: str = "NCHW",
    out: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """dx, dgamma and dbeta, from what `batch_norm` took and gave. `out` is dx, or all three."""
    images = Images(call := Call(stream), layout, "x", x, FLOATS, _RANKS)
    source = images.first
    incoming, affine = images.input("dy", dy, source.shape), _affine(call, source, gamma, beta)
    means = call.input("mean", mean, _statistics_type(source), source.shape[1:2])
    variances = call.input("variance", variance, _statistics_type(source), source.shape[1:2])
    dx, dgamma, dbeta = _outputs(images, out)
    call.put(source, incoming, dx, *affine)
    _put_norm(call, means, variances, activation, epsilon)
    call.put_dense(dgamma)
    call.put_dense(dbeta)
    call.run("batch_norm_gradient")
    return dx.source, dgamma.source, dbeta.source


def _statistics_type(x: View) -> list[str]:
    return ["float64" if x.dtype == "float64" else "float32"]


def _affine(call: Call, x: View, gamma: Any, beta: Any) -> tuple[View, View]:
    if not x.shape[0]:
        raise ArgumentError("x", "is empty, and so has no statistics")
    return per_channel(call, "gamma", gamma, x.shape[1]), per_channel(
        call, "beta", beta, x.shape[1]
    )


def _outputs(images: Images, out: Any) -> tuple[View, View, View]:
    given, x = out if isinstance(out, tuple | list) else (out, None, None), images.first
    if len(given) != 3:
        raise ArgumentError("out", f"has {len(given)} arrays, but there are three results")
    image = images.output(given[0], x.shape)
    first, second = (
        images.call.output(f"out[{i}]", given[i], _statistics_type(x), x.shape[1:2]) for i in (1, 2)
    )
    return image, first, second


def _put_norm(call: Call, mean: View, variance: View, activation: str, epsilon: float) -> None:
    if real("epsilon", epsilon) < 0:
        raise ArgumentError("epsilon", f"is {epsilon}, but may not be negative")
    call.put_dense(mean)
    call.put_dense(variance)
    call.words.append(choice("activation", activation, ACTIVATIONS))
    call.reals.append(epsilon)
