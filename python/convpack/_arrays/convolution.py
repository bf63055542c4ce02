"""Convolution in one to three dimensions, and its two gradients."""

from collections.abc import Sequence
from typing import Any

from convpack._arrays.arrays import View
from convpack._arrays.call import FLOATS, Call
from convpack._arrays.images import Images, Padding, Sizes, Window, array_result, per_axis, whole
from convpack._arrays.repeats import repeatable
from convpack._errors import ArgumentError


@repeatable
def conv(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    upsampling: Sizes = 1,
    groups: int = 1,
    alpha: float = 1,
    beta: float = 0,
    addend: Any = None,
    sums: Any = None,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`alpha * convolution + bias + beta * addend`, where the addend defaults to `out`.

    `weights` is [filters, channels / groups, *kernel]. `upsampling` puts zeros between the inputs.
    `sums`, an fp64 array of [2, filters], gets the sums of the result and of its squares.
    """
    images = Images(call := Call(stream, tf32), layout, "x", x)
    source, kernel = images.first, _weights(images, weights, groups)
    filters = kernel.shape[0]
    if source.shape[1] != kernel.shape[1] * groups:
        raise ArgumentError(
            "weights",
            f"has the shape {kernel.shape}, but x has {source.shape[1]} channels "
            f"in {groups} groups",
        )
    window = Window(kernel.shape[2:], stride, padding, dilation, upsampling)
    call.put(source, kernel, None if bias is None else per_channel(call, "bias", bias, filters))
    shape = (source.shape[0], filters, *window.output_size("x", source.shape[2:]))
    y = images.result(out, shape, alpha, source.scale * kernel.scale, beta, addend)
    _finish(images, "conv", window, groups, sums, filters)
    return y


@repeatable
def conv_input_gradient(
    dy: Any,
    weights: Any,
    size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    upsampling: Sizes = 1,
    groups: int = 1,
    alpha: float = 1,
    beta: float = 0,
    addend: Any = None,
    sums: Any = None,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `conv` for an x whose images have `size`. The rest is as for `conv`."""
    images = Images(call := Call(stream, tf32), layout, "dy", dy)
    source, kernel = images.first, _weights(images, weights, groups)
    window = Window(kernel.shape[2:], stride, padding, dilation, upsampling)
    inputs = per_axis("size", size, len(window.size), highest=2**30)
    require_output(source, (source.shape[0], kernel.shape[0], *window.output_size("size", inputs)))
    call.put(source, kernel)
    shape = (source.shape[0], kernel.shape[1] * groups, *inputs)
    dx = images.result(out, shape, alpha, source.scale * kernel.scale, beta, addend)
    _finish(images, "conv_input_gradient", window, groups, sums, shape[1])
    return dx


@repeatable
def conv_weight_gradient(
    x: Any,
    dy: Any,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    upsampling: Sizes = 1,
    groups: int = 1,
    alpha: float = 1,
    beta: float = 0,
    addend: Any = None,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `conv` for its weights. It repeats bit for bit. `out` may also be fp32."""
    images = Images(call := Call(stream, tf32), layout, "x", x)
    source, incoming = images.first, images.input("dy", dy)
    (batch, channels, *inputs), filters = source.shape, incoming.shape[1]
    if channels % whole("groups", groups, 1) or filters % groups or not filters:
        raise ArgumentError(
            "groups",
            f"is {groups}, which does not divide {channels} channels and {filters} filters",
        )
    window = Window(
        per_axis("kernel_size", kernel_size, len(inputs)), stride, padding, dilation, upsampling
    )
    require_output(incoming, (batch, filters, *window.output_size("x", inputs)))
    call.put(source, incoming)
    shape, types = (filters, channels // groups, *window.size), gradient_types(source)
    order = [0, *range(2, len(shape)), 1] if images.is_channels_last else None
    scale = source.scale * incoming.scale
    dw = array_result(call, out, types, shape, alpha, scale, beta, addend, order)
    window.put(call)
    call.words.append(groups)
    call.run("conv_weight_gradient")
    return dw


def gradient_types(x: View) -> tuple[str, ...]:
    """Weights are often kept in more digits than the images have."""
    return (x.dtype, "float32") if x.dtype in ("float16", "bfloat16") else (x.dtype,)


def per_channel(call: Call, name: str, given: Any, channels: int) -> View:
    view = call.input(name, given, FLOATS, (channels,))
    return view.restrided((1, channels), (0, *view.strides))


def _weights(images: Images, weights: Any, groups: int) -> View:
    view, rank = images.call.input("weights", weights, images.types), len(images.first.shape)
    if len(view.shape) != rank or 0 in view.shape:
        raise ArgumentError(
            "weights", f"has the shape {view.shape}, but must have {rank} axes, none empty"
        )
    if view.shape[0] % whole("groups", groups, 1):
        raise ArgumentError("groups", f"is {groups}, which does not divide {view.shape[0]} filters")
    return view


def require_output(dy: View, shape: Sequence[int]) -> None:
    if dy.shape != shape:
        raise ArgumentError(
            "dy", f"has the images, channels and size {dy.shape}, but the output has {shape}"
        )


def _finish(
    images: Images, name: str, window: Window, groups: int, sums: Any, channels: int
) -> None:
    call = images.call
    if sums is not None and images.first.dtype == "int16":
        raise ArgumentError("sums", "is not computed in fixed point")
    window.put(call)
    call.words.append(groups)
    call.put_dense(None if sums is None else call.output("sums", sums, ["float64"], (2, channels)))
    call.run(name)
