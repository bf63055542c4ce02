"""ONNX Runtime sessions with the library, and without it."""

import ctypes

import onnxruntime

import convpack
from support import poison


def quiet_options():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # The tests themselves run side by side.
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


def exposed_session(model, device, **cuda_options):
    """Gives each tensor fresh memory, full of NaNs."""
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    for name, function in (
        ("gpu_external_alloc", poison.allocate),
        ("gpu_external_free", poison.free),
    ):
        cuda_options[name] = str(ctypes.cast(function, ctypes.c_void_p).value)
    return library_session(model, device, options, **cuda_options)
