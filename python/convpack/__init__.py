"""Fused CUDA convolution kernels for ONNX Runtime, and a rewriter that puts them in a model."""

from convpack._errors import ConvpackError
from convpack._library import library_path
from convpack._report import Report
from convpack._rewrite import rewrite
from convpack._runtime import session

__all__ = ["ConvpackError", "Report", "library_path", "rewrite", "session"]
