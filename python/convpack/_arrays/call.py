"""One call of the library: checks its arrays, and writes its arguments for kernels/calls/reader.h.

The library trusts what it gets, so every check is here or in the function that makes the call.
"""

import array
import math
import numbers
import sys
from collections.abc import Collection, Sequence
from typing import Any

from convpack._arrays import arrays, repeats
from convpack._arrays.arrays import CPU, LEGACY_STREAM, TYPES, View
from convpack._arrays.fixed import LARGEST_SCALE, SMALLEST_SCALE, Fixed
from convpack._arrays.launch import launch, launch_beside
from convpack._errors import ArgumentError

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = (*FLOATS, "int16")

_MOST_ELEMENTS = 2**31 - 1 - 2**24
_ABSENT = (0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for name in ("cuda_stream", "ptr", "handle"):  # PyTorch's, CuPy's and PyCUDA's.
        stream = getattr(stream, name, stream)
    if not isinstance(stream, int) or not 0 <= stream < 2**63:
        raise ArgumentError("stream", "is neither a CUDA stream nor the handle of one")
    return stream or LEGACY_STREAM


def _place(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"


def real(name: str, value: Any) -> float:
    if not isinstance(value, float | int | numbers.Real) or not math.isfinite(value):
        raise ArgumentError(name, f"is {value!r}, but must be a finite number")
    return float(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ArgumentError(name, f"is {value!r}, but must be one of {', '.join(choices)}")
    return choices.index(value)


class Call:
    def __init__(self, stream: Any, tf32: bool = False) -> None:
        self._stream = None if stream is None else _handle_of(stream)
        self._given_stream = stream
        self._tf32 = tf32
        self._views: list[View] = []
        self._spans: list[tuple[int, int, View]] = []
        self._placed: View | None = None
        self._addresses: list[tuple[int, View]] = []
        self._outputs: list[View] = []
        self.words: list[int] = []
        self.reals: list[float] = []

    def input(
        self, name: str, given: Any, types: Collection[str], shape: Sequence[int] | None = None
    ) -> View:
        view = self._checked(name, given, types, shape)
        self._spans.append((view.data, view.data + view.reach() * TYPES[view.dtype][1], view))
        return view

    def output(
        self,
        name: str,
        given: Any,
        types: Sequence[str],
        shape: Sequence[int],
        order: Sequence[int] | None = None,
        may_be: Collection[str] = (),
    ) -> View:
        """`given`, or else a new array of the first type. It may be the inputs in `may_be`."""
        if given is None:
            if types[0] == "int16":
                raise ArgumentError(name, "must be a Fixed, whose scale the result takes")
            given = arrays.empty_like(self._views[0], shape, order or range(len(shape)), types[0])
            if given is None:
                raise ArgumentError(
                    name,
                    f"is needed: convpack cannot make arrays like {self._views[0].name!r}",
                )
            self._outputs.append(self._checked(name, given, types, None, is_output=True))
            return self._outputs[-1]
        self._outputs.append(view := self._checked(name, given, types, shape, is_output=True))
        if not view.writable:
            raise ArgumentError(name, "is read-only")
        reach = 1
        for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
            if size > 1 and stride < reach and 0 not in view.shape:
                raise ArgumentError(
                    name, f"has the strides {view.strides}, at which its elements overlap"
                )
            reach += (size - 1) * stride
        end = view.data + view.reach() * TYPES[view.dtype][1]
        for first, last, other in self._spans:
            if max(first, view.data) < min(last, end) and not (
                other.name in may_be
                and (first, other.strides, other.dtype) == (view.data, view.strides, view.dtype)
            ):
                raise ArgumentError(name, f"overlaps {other.name!r} in memory")
        self._spans.append((view.data, end, view))
        return view

    def _checked(
        self,
        name: str,
        given: Any,
        types: Collection[str],
        shape: Sequence[int] | None,
        is_output: bool = False,
    ) -> View:
        is_fixed = isinstance(given, Fixed)
        view = arrays.view_of(name, given.values if is_fixed else given, self._stream, is_output)
        if view.dtype not in types:
            raise ArgumentError(name, f"is {view.dtype}, but must be {' or '.join(types)}")
        if is_fixed != (view.dtype == "int16"):
            raise ArgumentError(name, "must be a Fixed if it is int16, and only then")
        if is_fixed:
            view.scale = real(name + ".scale", given.scale)
            if not SMALLEST_SCALE <= view.scale <= LARGEST_SCALE:
                raise ArgumentError(name, f"has the scale {view.scale}, outside 2**-40 to 2**40")
        if shape is not None and view.shape != tuple(shape):
            raise ArgumentError(name, f"has the shape {view.shape}, but must have {tuple(shape)}")
        if min(view.strides, default=0) < 0 and any(
            s < 0 and n > 1 for n, s in zip(view.shape, view.strides, strict=True)
        ):
            raise ArgumentError(name, f"has the strides {view.strides}, but none may be negative")
        if (
            max(view.reach(), math.prod(view.shape) or math.prod(filter(None, view.shape)))
            > _MOST_ELEMENTS
        ):
            raise ArgumentError(name, f"spans more than the limit of {_MOST_ELEMENTS} elements")
        if view.data % TYPES[view.dtype][1]:
            raise ArgumentError(name, "is not aligned to its elements")
        if view.device is not None:
            placed = self._placed = self._placed or view
            if placed.device is not None and view.device != placed.device:
                raise ArgumentError(
                    name,
                    f"is on {_place(view.device)}, "
                    f"but {placed.name!r} is on {_place(placed.device)}",
                )
        self._stream = self._stream or view.stream
        self._views.append(view)
        return view

    def put(self, *volumes: View | None) -> None:
        """Each has images, channels, and up to three more axes."""
        for view in volumes:
            if view is None:
                self.words += _ABSENT
                continue
            missing = 5 - len(view.shape)
            self._put_address(view)
            self.words += (
                TYPES[view.dtype][0],
                *view.shape[:2],
                *(1,) * missing,
                *view.shape[2:],
            )
            self.words += (*view.strides[:2], *(0,) * missing, *view.strides[2:])

    def put_dense(self, view: View | None) -> None:
        """One that the library takes by its address alone."""
        if view is not None and any(
            size > 1 and stride != dense
            for size, stride, dense in zip(
                view.shape, view.strides, arrays.dense_strides(view.shape), strict=True
            )
        ):
            raise ArgumentError(
                view.name, f"has the strides {view.strides}, but must be contiguous"
            )
        self._put_address(view)

    def _put_address(self, view: View | None) -> None:
        if view is not None:
            self._addresses.append((len(self.words), view))
        self.words.append(0 if view is None else view.data)

    def run(self, name: str) -> None:
        if self._placed is None:
            return  # Every array is empty.
        first, stream = self._views[0], self._stream or LEGACY_STREAM
        others = {view.stream for view in self._views} - {None, stream}
        head: list[Any] = [
            self._placed.device,
            stream,
            0,
            0,
            bool(self._tf32),
            len(others),
            *others,
        ]
        call = name.encode(), array.array("q", head + self.words), array.array("d", self.reals)
        scratch_bytes = 0
        if first.stream == stream and arrays.is_tensor(first.source):
            scratch_bytes = launch_beside(first.source, *call)
        else:
            launch(*call)
        for view in self._outputs:
            if arrays.is_tensor(view.source):
                arrays.mark_written(view.source)
        if others:
            self._hold_memory(head[0], stream)
        addresses = [(len(head) + word, view) for word, view in self._addresses]
        repeats.note(repeats.Finished(*call, addresses, self._outputs, scratch_bytes))

    def _hold_memory(self, device: int, stream: int) -> None:
        """An array's library reuses its memory in the order of its own stream, and not of ours."""
        torch, followers = sys.modules.get("torch"), set()
        # PyTorch never destroys its own streams, so its allocator may remember one.
        is_lasting = torch is not None and type(self._given_stream) is torch.cuda.Stream
        for view in self._views:
            if view.stream is None or view.stream == stream:
                continue
            if is_lasting and arrays.is_tensor(view.source):
                view.source.record_stream(self._given_stream)
            else:
                followers.add(view.stream)
        for follower in followers:
            launch(
                b"wait", array.array("q", [device, follower, 0, 0, 0, 1, stream]), array.array("d")
            )
