"""A trained ResNet-18 as an ONNX model, made from its published weights without PyTorch.

The weights are timm's, under the Apache 2.0 licence. They come from huggingface.co, in 47 MB.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
LABELS = "microsoft/resnet-50", "config.json"
MEAN, SPREAD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def fetch_labels() -> list[str]:
    names = json.loads(Path(hf_hub_download(*LABELS)).read_bytes())["id2label"]
    return [names[str(index)] for index in range(len(names))]


def fetch_model() -> onnx.ModelProto:
    """From pictures of any size, as uint8 in NHWC, to a probability for each label."""
    weights = safetensors.numpy.load_file(hf_hub_download(*WEIGHTS))
    for name, values in (("mean", MEAN), ("spread", SPREAD)):
        weights[name] = 255 * np.array(values, np.float32).reshape(3, 1, 1)
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{kind.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def layer(x: str, conv: str, norm: str, stride: int = 1) -> str:
        pads = [weights[f"{conv}.weight"].shape[-1] // 2] * 4
        y = op("Conv", x, f"{conv}.weight", name=conv, strides=[stride] * 2, pads=pads)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return op("BatchNormalization", y, *parts, name=norm)

    x = op("Cast", op("Transpose", "picture", perm=[0, 3, 1, 2]), to=onnx.TensorProto.FLOAT)
    x = op("Relu", layer(op("Div", op("Sub", x, "mean"), "spread"), "conv1", "bn1", stride=2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = op("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = layer(y, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = op("Relu", op("Add", y, x))
    x = op("Gemm", op("Flatten", op("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    op("Softmax", x, name="probabilities")

    used = {name for node in nodes for name in node.input}
    sizes: list[str | int] = ["batch", "height", "width", 3]
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("picture", onnx.TensorProto.UINT8, sizes)],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
