"""Models that a release wrote keep working. Never regenerate or edit the files in released/."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import convpack
from support.graphs import assert_close, op_counts
from support.opset1 import OPERATORS
from support.sessions import library_session, stock_session

MODELS = sorted(Path(__file__).with_name("released").glob("*.onnx"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_stored_model_gives_its_stored_result(device, path):
    stored = np.load(path.with_suffix(".npz"))
    model = onnx.load(path)
    lowered, _ = convpack.rewrite(path, precision="fp16")
    # Of the narrowest type that the model holds.
    types = {tensor.data_type for tensor in model.graph.initializer}
    tolerances = {
        onnx.TensorProto.INT8: 2.5 / 255,
        onnx.TensorProto.FLOAT16: 5e-3,
        onnx.TensorProto.INT16: 16 / 65535,
    }
    own = max(tolerances.get(kind, 1e-5) for kind in types)
    for session, tolerance in [
        (stock_session(model), own),
        (library_session(model, device, use_tf32=0), own),
        (library_session(lowered, device), max(own, 5e-3)),
    ]:
        assert_close(session.run(None, {"x": stored["x"]}), [stored["y"]], tolerance)


def test_every_operator_is_in_a_stored_model():
    assert OPERATORS.keys() <= {name for path in MODELS for name in op_counts(onnx.load(path))}
