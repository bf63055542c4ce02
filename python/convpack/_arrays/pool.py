"""Pooling in one to three dimensions, and its gradient."""

from typing import Any

from convpack._arrays.call import FLOATS, Call, choice
from convpack._arrays.images import Images, Padding, Sizes, Window, per_axis
from convpack._arrays.repeats import repeatable
from convpack._errors import ArgumentError


@repeatable
def pool(
    x: Any,
    size: Sizes,
    *,
    reduction: str = "max",
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_padding: bool = True,
    layout: str = "NCHW",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The `max` or the `average` of each window. The stride defaults to the window's size."""
    images = Images(call := Call(stream), layout, "x", x)
    window, shape = _window(images, size, stride, padding)
    call.put(images.first)
    y = images.result(out, shape, 1, images.first.scale)
    _finish(call, "pool", window, reduction, count_padding)
    return y


@repeatable
def pool_gradient(
    x: Any,
    dy: Any,
    size: Sizes,
    *,
    reduction: str = "max",
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_padding: bool = True,
    layout: str = "NCHW",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `pool`. Of equal maxima, the first gets it."""
    images = Images(call := Call(stream), layout, "x", x, FLOATS)
    window, shape = _window(images, size, stride, padding)
    call.put(
        images.first, images.input("dy", dy, shape), dx := images.output(out, images.first.shape)
    )
    _finish(call, "pool_gradient", window, reduction, count_padding)
    return dx.source


def _window(
    images: Images, size: Sizes, stride: Sizes | None, padding: Padding
) -> tuple[Window, tuple[int, ...]]:
    """With the shape of the result."""
    shape = images.first.shape
    window = Window(
        per_axis("size", size, len(shape) - 2), size if stride is None else stride, padding
    )
    if any(max(pads) >= taps for pads, taps in zip(window.pads, window.size, strict=True)):
        raise ArgumentError("padding", "must be narrower than the window")
    return window, (*shape[:2], *window.output_size("x", shape[2:]))


def _finish(call: Call, name: str, window: Window, reduction: str, count_padding: bool) -> None:
    window.put(call)
    call.words += (choice("reduction", reduction, ("max", "average")), bool(count_padding))
    call.run(name)
