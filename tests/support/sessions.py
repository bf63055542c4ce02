"""ONNX Runtime sessions with the library, and without it."""

import ctypes
import functools

import onnxruntime

import convpack


def quiet_options():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return options


def stock_session(model):
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def library_session(model, device, options=None, **cuda_options):
    """Runs convpack's own kernels, on the CPU too."""
    options = options or quiet_options()
    options.register_custom_ops_library(convpack.library_path())
    cuda = [("CUDAExecutionProvider", cuda_options)] if device == "cuda" else []
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [*cuda, "CPUExecutionProvider"], enable_fallback=False
    )
    assert ("CUDAExecutionProvider" in session.get_providers()) == (device == "cuda")
    return session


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


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def _allocate_poisoned(size):
    _enter_context()
    pointer = ctypes.c_void_p()
    driver().cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
    driver().cuMemsetD8_v2(pointer, 0xFF, ctypes.c_size_t(size))
    driver().cuCtxSynchronize()
    return pointer.value


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _free(pointer):
    _enter_context()
    driver().cuCtxSynchronize()
    driver().cuMemFree_v2(ctypes.c_void_p(pointer))


def exposed_session(model, device, **cuda_options):
    """Gives each tensor an allocation of its own, full of NaNs.

    ONNX Runtime's arena would hide an unwritten output, and an overrun from compute-sanitizer.
    """
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    for name, function in (
        ("gpu_external_alloc", _allocate_poisoned),
        ("gpu_external_free", _free),
    ):
        cuda_options[name] = str(ctypes.cast(function, ctypes.c_void_p).value)
    return library_session(model, device, options, **cuda_options)
