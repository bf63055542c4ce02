"""Hands a checked call to the library, with scratch memory from PyTorch where it can be."""

import array
import ctypes
import functools
import sys
import threading
from typing import Any

from convpack import _library
from convpack._errors import ConvpackError

# Where the first words of every call are: kernels/calls/entry.cc reads them.
DEVICE, STREAM, SCRATCH, SCRATCH_BYTES = range(4)

_running = threading.local()


def new_scratch(tensor: Any, size: int) -> Any:
    """PyTorch's cache serves a training loop faster than CUDA's pool, and counts in its budget."""
    return tensor.new_empty(size, dtype=sys.modules["torch"].uint8)


def _allocate(size: int) -> int | None:
    try:
        _running.scratch.append(new_scratch(_running.tensor, size))
    except Exception as error:
        _running.error = error
        return None
    return int(_running.scratch[-1].data_ptr())


_ALLOCATOR = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(_allocate)


@functools.cache
def _entry() -> Any:
    return _library.function("call", ctypes.c_char_p, ctypes.c_char_p, *[ctypes.c_void_p] * 3)


def launch(name: bytes, words: "array.array[int]", reals: "array.array[float]", tensor: Any) -> int:
    """`tensor`, if there is one, is on the call's stream. Gives the bytes of its scratch."""
    state = _running.__dict__
    state.update(tensor=tensor, scratch=[])
    try:
        problem = _entry()(
            name,
            words.buffer_info()[0],
            reals.buffer_info()[0],
            None if tensor is None else _ALLOCATOR,
        )
        if problem is not None:
            raise state.get("error") or ConvpackError(f"{name.decode()}: {problem.decode()}")
        return sum(map(len, state["scratch"]))
    finally:
        state.clear()
