"""PyTorch modules that train on convpack's kernels. docs/training.md is the reference.

They export to standard ONNX, which `rewrite-onnx` turns into convpack's operators.
"""

from convpack._torch.conv_norm_act import ConvNormAct2d
from convpack._torch.shift_modules import ShiftConv2d, TemporalShiftConv2d

__all__ = ["ConvNormAct2d", "ShiftConv2d", "TemporalShiftConv2d"]
