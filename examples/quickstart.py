"""Rewrite a model, run it, and compare it with the original.

    python examples/quickstart.py [MODEL]

Without MODEL it makes a small network. Open input sizes are run as a batch of 1, and 224 elsewhere.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import convpack

SMALL_NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
small (float[batch, 3, 224, 224] image) => (float[batch, 32, 1, 1] features) {
    a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem)
    b = Relu(a)
    c = Conv(b, expand)
    d = HardSwish(c)
    e = Conv<group = 128, pads = [1, 1, 1, 1]>(d, depthwise)
    f = HardSwish(e)
    g = Conv(f, project)
    h = Add(g, b)
    features = GlobalAveragePool(h)
}
"""
WEIGHT_SHAPES = {
    "stem": (32, 3, 3, 3),
    "expand": (128, 32, 1, 1),
    "depthwise": (128, 1, 3, 3),
    "project": (32, 128, 1, 1),
}
NUMPY_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def save_small_network(path: Path) -> Path:
    model, generator = onnx.parser.parse_model(SMALL_NETWORK), np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():
        weights = generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weights.astype("float32"), name)
        )
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path


def main() -> None:
    source = Path(sys.argv[1]) if sys.argv[1:] else save_small_network(Path("build/small.onnx"))
    target = source.with_name(f"{source.stem}.convpack.onnx")
    if status := subprocess.run(["rewrite-onnx", source, "-o", target], check=False).returncode:
        sys.exit(status)

    session = convpack.session(target)
    feeds = {}
    for value in session.get_inputs():
        shape = [
            n if isinstance(n, int) else 224 if axis else 1 for axis, n in enumerate(value.shape)
        ]
        dtype = NUMPY_TYPES.get(value.type, value.type.removeprefix("tensor(").removesuffix(")"))
        feeds[value.name] = np.random.default_rng(0).random(shape).astype(dtype)
    try:
        original = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        expected = original.run(None, feeds)
    except Exception as error:
        sys.exit(f"{target} is ready, but this example cannot make up input for it: {error}")

    print(f"Running on {session.get_providers()[0]}")
    for value, want, got in zip(
        session.get_outputs(), expected, session.run(None, feeds), strict=True
    ):
        difference = np.abs(np.subtract(got, want, dtype=float)).max(initial=0)
        print(f"{value.name}: shape {np.shape(got)}, at most {difference:.1e} from the original")


if __name__ == "__main__":
    main()
