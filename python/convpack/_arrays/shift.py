"""Shift-conv and its two gradients."""

from collections.abc import Sequence
from typing import Any

from convpack._arrays.arrays import View
from convpack._arrays.call import FLOATS, Call, choice
from convpack._arrays.convolution import gradient_types, per_channel, require_output
from convpack._arrays.images import Images, Sizes, per_axis, whole
from convpack._arrays.repeats import Unchanging, repeatable
from convpack._errors import ArgumentError

BORDERS = ("zero", "keep", "wrap", "ring")


class Shift(Unchanging):
    """How far away each channel reads.

    `runs` holds (channels, dt, dy, dx) for one run of channels after another, and dt stays within
    clips of `frames` images. With the `ring` border, nothing moves in space within the largest dy
    and dx of an edge, and output sizes round down. With the others they round up.
    """

    def __init__(
        self,
        runs: Sequence[Sequence[int]],
        *,
        stride: Sizes = 1,
        border: str = "zero",
        frames: int = 1,
    ) -> None:
        choice("border", border, BORDERS)
        if not len(runs) or not all(hasattr(run, "__len__") and len(run) == 4 for run in runs):
            raise ArgumentError("runs", "must hold (channels, dt, dy, dx) for each run")
        numbers = [
            whole("runs", number, -(2**20) if i else 1)
            for run in runs
            for i, number in enumerate(run)
        ]
        self._runs = [tuple(numbers[at : at + 4]) for at in range(0, len(numbers), 4)]
        self._channels, self._frames = sum(numbers[::4]), whole("frames", frames, 1)
        self._strides, self._border = tuple(per_axis("stride", stride, 2)), border
        directions = {run[1:] for run in self._runs}
        reach = [max(map(abs, offsets)) for offsets in zip(*directions, strict=True)]
        if self._channels > 4096 or len(directions) > 256 or max(reach) > 127:
            raise ArgumentError(
                "runs", "has more than 4096 channels or 256 directions, or an offset above 127"
            )
        self._words = (len(numbers), *numbers, self._frames, len(border), *border.encode())
        self._words += (2, *reach[1:], 2, *self._strides, int(border != "ring"))

    def __repr__(self) -> str:
        settings = f"stride={self._strides}, border={self._border!r}, frames={self._frames}"
        return f"Shift({self._runs}, {settings})"


def output_size(size: Sequence[int], strides: Sequence[int], border: str) -> tuple[int, ...]:
    return tuple(
        (n + (step - 1) * (border != "ring")) // step for n, step in zip(size, strides, strict=True)
    )


@repeatable
def shift_conv(
    x: Any,
    weights: Any,
    shift: Shift,
    bias: Any = None,
    *,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """A 1x1 convolution of the shifted x. `weights` is [filters, channels], or a Conv2d's."""
    images = Images(call := Call(stream, tf32), layout, "x", x, FLOATS, [4])
    size = _checked_size(shift, "x", images.first.shape)
    matrix = _weights(images, weights, 1)
    filters = matrix.shape[0]
    call.put(
        images.first, matrix, None if bias is None else per_channel(call, "bias", bias, filters)
    )
    return _finish(
        call, "shift_conv", images.output(out, (images.first.shape[0], filters, *size)), shift
    )


@repeatable
def shift_conv_input_gradient(
    dy: Any,
    weights: Any,
    shift: Shift,
    size: Sizes,
    *,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `shift_conv` for an x whose images have `size`."""
    images = Images(call := Call(stream, tf32), layout, "dy", dy, FLOATS, [4])
    incoming, matrix = images.first, _weights(images, weights, 0)
    shape = (incoming.shape[0], matrix.shape[1], *per_axis("size", size, 2, highest=2**30))
    if incoming.shape[2:] != _checked_size(shift, "weights", shape):
        raise ArgumentError(
            "size", f"is {shape[2:]}, which does not give an output of {incoming.shape[2:]}"
        )
    call.put(incoming, matrix)
    return _finish(call, "shift_conv_input_gradient", images.output(out, shape), shift)


@repeatable
def shift_conv_weight_gradient(
    x: Any,
    dy: Any,
    shift: Shift,
    *,
    layout: str = "NCHW",
    tf32: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The gradient of `shift_conv` for its weights. It repeats bit for bit.

    `out` may be fp32, and may have a Conv2d's shape.
    """
    images = Images(call := Call(stream, tf32), layout, "x", x, FLOATS, [4])
    source, incoming = images.first, images.input("dy", dy)
    shape = (source.shape[0], incoming.shape[1] or 1, *_checked_size(shift, "x", source.shape))
    require_output(incoming, shape)
    call.put(source, incoming)
    taps = (1, 1) if len(getattr(out, "shape", ())) == 4 else ()
    dw = call.output("out", out, gradient_types(source), (shape[1], source.shape[1], *taps))
    return _finish(call, "shift_conv_weight_gradient", dw, shift)


def _checked_size(shift: Shift, name: str, x: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shift, Shift):
        raise ArgumentError("shift", f"is a {type(shift).__name__}, and not a Shift")
    if x[1] != shift._channels:
        raise ArgumentError(name, f"has {x[1]} channels, but the shift has {shift._channels}")
    if x[0] % shift._frames:
        raise ArgumentError(
            "shift", f"has clips of {shift._frames} frames, which do not divide {x[0]} images"
        )
    if 0 in (size := output_size(x[2:], shift._strides, shift._border)):
        raise ArgumentError("shift", f"has a stride that is larger than the size {tuple(x[2:])}")
    return size


def _weights(images: Images, weights: Any, shared_axis: int) -> View:
    view, channels = images.call.input("weights", weights, images.types), images.first.shape[1]
    if view.shape[2:] == (1, 1):
        view = view.restrided(view.shape[:2], view.strides[:2])
    if len(view.shape) != 2 or view.shape[shared_axis] != channels or 0 in view.shape:
        raise ArgumentError(
            "weights",
            f"has the shape {view.shape}, but needs two axes, {channels} on axis {shared_axis}",
        )
    return view


def _finish(call: Call, name: str, result: View, shift: Shift) -> Any:
    call.put(result)
    call.words += shift._words
    call.run(name)
    return result.source
