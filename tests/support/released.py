"""The models that a release wrote, each with an input and its result. Never change those files."""

from pathlib import Path

import numpy as np
import onnx

MODELS = sorted((Path(__file__).parents[1] / "released").glob("*.onnx"))

_TOLERANCES = {
    onnx.TensorProto.INT8: 2.5 / 255,
    onnx.TensorProto.FLOAT16: 5e-3,
    onnx.TensorProto.INT16: 16 / 65535,
}


def stored(path):
    arrays = np.load(path.with_suffix(".npz"))
    return arrays["x"], arrays["y"]


def tolerance_of(path):
    """Of the narrowest type that the model holds."""
    weights = onnx.load(path).graph.initializer
    return max(_TOLERANCES.get(tensor.data_type, 1e-5) for tensor in weights)
