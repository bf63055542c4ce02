"""Rewrite a model, run it, and compare it with the original. It needs `pip install ".[examples]"`.

    python examples/quickstart.py [MODEL]

Without MODEL it downloads a trained ResNet-18, and shows it a photograph of a cat. With one, it
makes up the input, in which open sizes are a batch of 1, and 224 elsewhere.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import convpack

NUMPY_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def rewrite(source: Path) -> onnxruntime.InferenceSession:
    target = source.with_name(f"{source.stem}.convpack.onnx")
    if status := subprocess.run(["rewrite-onnx", source, "-o", target], check=False).returncode:
        sys.exit(status)
    return convpack.session(target)


def compare(
    source: Path, session: onnxruntime.InferenceSession, feeds: dict[str, Any]
) -> tuple[Any, Any]:
    """The outputs of the original, and of the rewritten model."""
    try:
        original = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        expected = original.run(None, feeds)
    except Exception as error:
        sys.exit(f"The rewritten model is ready, but this example has no input for it: {error}")
    print(f"Running on {session.get_providers()[0]}")
    results = session.run(None, feeds)
    for value, want, got in zip(session.get_outputs(), expected, results, strict=True):
        difference = np.abs(np.subtract(got, want, dtype=float)).max(initial=0)
        print(f"{value.name}: shape {np.shape(got)}, at most {difference:.1e} from the original")
    return expected, results


def run_own_model(source: Path) -> None:
    session, feeds = rewrite(source), {}
    for value in session.get_inputs():
        shape = [
            n if isinstance(n, int) else 224 if axis else 1 for axis, n in enumerate(value.shape)
        ]
        dtype = NUMPY_TYPES.get(value.type, value.type.removeprefix("tensor(").removesuffix(")"))
        feeds[value.name] = np.random.default_rng(0).random(shape).astype(dtype)
    compare(source, session, feeds)


def classify_a_cat() -> None:
    import resnet18
    import skimage.data

    try:
        model, labels = resnet18.fetch_model(), resnet18.fetch_labels()
    except OSError as error:
        sys.exit(
            f"error: cannot download ResNet-18 from huggingface.co: {error}\n"
            "Check the network, or give a model of your own: scripts/quickstart model.onnx"
        )
    source = Path("build/resnet18.onnx")
    source.parent.mkdir(exist_ok=True)
    onnx.save(model, source)
    outputs = compare(source, rewrite(source), {"picture": skimage.data.chelsea()[None]})
    answers = [int(np.argmax(probabilities)) for probabilities in outputs]
    for name, answer, probabilities in zip(
        ("original", "rewritten"), answers, outputs, strict=True
    ):
        print(f"The {name} model sees: {labels[answer]} ({np.max(probabilities):.1%})")
    if answers[0] != answers[1]:
        sys.exit("error: the answers differ")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_own_model(Path(sys.argv[1]))
    else:
        classify_a_cat()
