"""Layouts, windows and results: what the functions on batches of images share."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from convpack._arrays.arrays import View
from convpack._arrays.call import NUMBERS, Call, choice, real
from convpack._arrays.fixed import Fixed
from convpack._errors import ArgumentError

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]

LAYOUTS = ("NCHW", "NHWC", "CHWN")
_LARGEST = 2**20


def whole(name: str, value: Any, lowest: int, highest: int = _LARGEST) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(name, f"holds {value!r}, which is no whole number") from None
    if not lowest <= number <= highest:
        raise ArgumentError(name, f"holds {number}, but must be from {lowest} to {highest}")
    return number


def _listed(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ArgumentError(name, f"has {len(given)} values, but needs {count}")
    return given


def per_axis(
    name: str, given: Sizes, count: int, lowest: int = 1, highest: int = _LARGEST
) -> list[int]:
    return [whole(name, value, lowest, highest) for value in _listed(name, given, count)]


class Window:
    def __init__(
        self,
        size: Sequence[int],
        stride: Sizes,
        padding: Padding,
        dilation: Sizes = 1,
        upsampling: Sizes = 1,
    ) -> None:
        axes = len(size)
        self.size, self.strides = size, per_axis("stride", stride, axes)
        self.pads = [per_axis("padding", pair, 2, 0) for pair in _listed("padding", padding, axes)]
        self._dilations = per_axis("dilation", dilation, axes)
        self._spacings = per_axis("upsampling", upsampling, axes)

    def output_size(self, name: str, inputs: Sequence[int]) -> tuple[int, ...]:
        outputs = []
        for axis, count in enumerate(inputs):
            padded = (count - 1) * self._spacings[axis] + 1 + sum(self.pads[axis])
            span = (self.size[axis] - 1) * self._dilations[axis] + 1
            if not span <= padded <= 2**30:
                problem = (
                    "is smaller than the window" if padded < span else "is too large once upsampled"
                )
                raise ArgumentError(name, f"has the size {tuple(inputs)}, which {problem}")
            outputs.append((padded - span) // self.strides[axis] + 1)
        return tuple(outputs)

    def put(self, call: Call) -> None:
        call.words += (1, 1, 1, 0, 0, 1) * (3 - len(self.size))
        for axis, size in enumerate(self.size):
            call.words += (
                size,
                self.strides[axis],
                self._dilations[axis],
                *self.pads[axis],
                self._spacings[axis],
            )


class Images:
    """Gives views whose axes are images, channels and the rest, whatever the caller's layout."""

    def __init__(
        self,
        call: Call,
        layout: str,
        name: str,
        first: Any,
        types: Collection[str] = NUMBERS,
        ranks: Sequence[int] = (3, 4, 5),
    ) -> None:
        self.call, view = call, call.input(name, first, types)
        rank = len(view.shape)
        if rank not in ranks:
            raise ArgumentError(
                name,
                f"has the shape {view.shape}, but must have {' or '.join(map(str, ranks))} axes",
            )
        last = rank - 1
        orders = (range(rank), (0, last, *range(1, last)), (last, *range(last)))
        self._order = orders[choice("layout", layout, LAYOUTS)]
        self._is_first = layout == "NCHW"
        self.first = self._turned(view)
        if 0 in self.first.shape[1:]:
            raise ArgumentError(
                name, f"has the shape {view.shape}, but only its batch may be empty"
            )
        self.types = (view.dtype,)
        self.is_channels_last = self.first.strides[1] == 1 and self.first.shape[1] > 1

    def _turned(self, view: View) -> View:
        return view if self._is_first else view.reordered(self._order)

    def _declared(self, shape: Sequence[int]) -> Sequence[int]:
        return shape if self._is_first else [shape[self._order.index(i)] for i in range(len(shape))]

    def input(self, name: str, given: Any, shape: Sequence[int] | None = None) -> View:
        view = self.call.input(
            name, given, self.types, None if shape is None else self._declared(shape)
        )
        if len(view.shape) != len(self._order):
            raise ArgumentError(
                name, f"has the shape {view.shape}, but must have {len(self._order)} axes"
            )
        return self._turned(view)

    def output(self, given: Any, shape: Sequence[int], may_be: Collection[str] = ()) -> View:
        """A new one is channels-last in memory if the first array is."""
        order = (
            [self._order[0], *self._order[2:], self._order[1]] if self.is_channels_last else None
        )
        return self._turned(
            self.call.output("out", given, self.types, self._declared(shape), order, may_be)
        )

    def result(
        self,
        out: Any,
        shape: Sequence[int],
        alpha: float,
        scale: float,
        beta: float = 0,
        addend: Any = None,
        may_be: Collection[str] = (),
    ) -> Any:
        """Puts `alpha * scale * sum + beta * addend` as the next argument, and gives its array."""
        added = None if addend is None else self.input("addend", addend, shape)
        return put_result(
            self.call, out, self.output(out, shape, ("addend", *may_be)), alpha, scale, beta, added
        )


def array_result(
    call: Call,
    out: Any,
    types: Sequence[str],
    shape: Sequence[int],
    alpha: float,
    scale: float,
    beta: float,
    addend: Any,
    order: Sequence[int] | None = None,
) -> Any:
    """As `Images.result`, for an array that has no layout."""
    added = None if addend is None else call.input("addend", addend, types, shape)
    view = call.output("out", out, types, shape, order, ["addend"])
    return put_result(call, out, view, alpha, scale, beta, added)


def put_result(
    call: Call, out: Any, view: View, alpha: float, scale: float, beta: float, addend: View | None
) -> Any:
    beta = real("beta", beta)
    if beta and addend is None and out is None:
        raise ArgumentError("beta", "needs an addend or an out to scale")
    if addend is not None and not beta:
        raise ArgumentError("addend", "would be ignored, since beta is 0")
    addend = addend or view
    call.put(view, addend)
    peak = None
    if isinstance(out, Fixed) and out.peak is not None:
        peak = call.output("out.peak", out.peak, ("float32",), (1,))
    call.put_dense(peak)
    call.reals += (real("alpha", alpha) * scale, beta * addend.scale, view.scale)
    return view.source if out is None else out
