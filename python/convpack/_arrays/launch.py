"""Hands a checked call to the library, with scratch memory from PyTorch where it can be."""

import array
import ctypes
import functools
import sys
import threading
from typing import Any, TypeAlias

from convpack import _library
from convpack._errors import ConvpackError

# Where the first words of every call are: kernels/calls/entry.cc reads them.
DEVICE, STREAM, SCRATCH, SCRATCH_BYTES = range(4)

Words: TypeAlias = "array.array[int]"
Reals: TypeAlias = "array.array[float]"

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


def launch(name: bytes, words: Words, reals: Reals, allocator: Any = None) -> None:
    """With no allocator, scratch beyond what the words lend comes from a pool of CUDA's."""
    problem = _entry()(name, words.buffer_info()[0], reals.buffer_info()[0], allocator)
    if problem is not None:
        raise ConvpackError(f"{name.decode()}: {problem.decode()}")


def launch_beside(tensor: Any, name: bytes, words: Words, reals: Reals) -> int:
    """Takes scratch from PyTorch, for a tensor on the call's stream, and gives its bytes."""
    state = _running.__dict__
    state.update(tensor=tensor, scratch=[])
    try:
        launch(name, words, reals, _ALLOCATOR)
        return sum(map(len, state["scratch"]))
    except ConvpackError as error:
        raise state.get("error", error) from None
    finally:
        state.clear()
