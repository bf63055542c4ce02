"""An allocator for ONNX Runtime whose memory is full of NaNs, and is never handed out twice.

The runtime's own arena would hide an unwritten output, and a read beyond an input.
"""

import ctypes
import functools
import os
import threading

# compute-sanitizer sees an overrun only of a whole allocation. Those are slow to make.
_SLAB_BYTES = 0 if "CONVPACK_TEST_SANITIZER" in os.environ else 64 << 20
_GAP = 256


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def _enter_context():
    """ONNX Runtime goes on using this allocator for later sessions' inputs, on any thread."""
    context = ctypes.c_void_p()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver().cuCtxSetCurrent(context)


class _Slab:
    def __init__(self, size):
        _enter_context()
        self.start = ctypes.c_void_p()
        driver().cuMemAlloc_v2(ctypes.byref(self.start), ctypes.c_size_t(size))
        driver().cuMemsetD8_v2(self.start, 0xFF, ctypes.c_size_t(size))
        driver().cuCtxSynchronize()
        self.size, self.used, self.tensors = size, 0, 0

    def release_if_idle(self):
        if self.tensors == 0 and self is not _current[0]:
            _enter_context()
            driver().cuCtxSynchronize()
            driver().cuMemFree_v2(self.start)


_lock, _current, _slab_of = threading.RLock(), [None], {}


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def allocate(size):
    with _lock:
        slab = last = _current[0]
        if slab is None or slab.used + size > slab.size:
            slab = _current[0] = _Slab(max(size, _SLAB_BYTES))
            if last is not None:
                last.release_if_idle()
        pointer = slab.start.value + slab.used
        slab.used += size + -size % _GAP + _GAP
        slab.tensors += 1
        _slab_of[pointer] = slab
        return pointer


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def free(pointer):
    if pointer is None:  # Of an empty tensor.
        return
    with _lock:
        slab = _slab_of.pop(pointer)
        slab.tensors -= 1
        slab.release_if_idle()
