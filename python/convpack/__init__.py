"""Fused CUDA convolution kernels for ONNX Runtime and TensorRT, and a rewriter to use them."""

from convpack._applications.sessions import enable
from convpack._errors import ConvpackError
from convpack._library import library_path
from convpack._report import Report
from convpack._rewrite import rewrite
from convpack._runtime import session
from convpack._tensorrt.build import build_engine

__all__ = [
    "ConvpackError",
    "Report",
    "build_engine",
    "enable",
    "library_path",
    "rewrite",
    "session",
]
