"""The benchmark's networks, with seeded random weights. Needs PyTorch and torchvision."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

FRAMES = 8


class TemporalShift(nn.Module):
    """Moves an eighth of the channels one frame each way, as TSM does, before `layer`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> Any:
        clips = x.view(-1, FRAMES, *x.shape[1:])
        fold = x.shape[1] // 8
        shifted = torch.zeros_like(clips)
        shifted[:, :-1, :fold] = clips[:, 1:, :fold]
        shifted[:, 1:, fold : 2 * fold] = clips[:, :-1, fold : 2 * fold]
        shifted[:, :, 2 * fold :] = clips[:, :, 2 * fold :]
        return self.layer(shifted.view(x.shape))


def tsm_resnet50() -> nn.Module:
    network = torchvision.models.resnet50()
    for module in list(network.modules()):
        if isinstance(module, torchvision.models.resnet.Bottleneck):
            module.conv1 = TemporalShift(module.conv1)
    return network


class GridShift(nn.Module):
    """Moves nine groups of channels to the nine places of a 3x3 window."""

    def forward(self, x: torch.Tensor) -> Any:
        channels, height, width = x.shape[1:]
        padded = nn.functional.pad(x, (1, 1, 1, 1))
        edges = [channels * group // 9 for group in range(10)]
        parts = [
            padded[:, edges[i] : edges[i + 1], i // 3 : i // 3 + height, i % 3 : i % 3 + width]
            for i in range(9)
        ]
        return torch.cat(parts, 1)


def conv_norm(channels: int, filters: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    return [conv, nn.BatchNorm2d(filters)]


class ShiftBlock(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        expand, project = conv_norm(channels, 3 * width), conv_norm(3 * width, width, 1, stride)
        self.body = nn.Sequential(*expand, nn.ReLU(), GridShift(), *project, nn.ReLU())
        self.shortcut = nn.Sequential(
            *(conv_norm(channels, width, 1, stride) if stride > 1 else ())
        )

    def forward(self, x: torch.Tensor) -> Any:
        return self.body(x) + self.shortcut(x)


def shiftnet() -> nn.Module:
    layers, channels = [*conv_norm(3, 32, 7, 2), nn.ReLU()], 32
    for width, blocks in ((64, 4), (128, 5), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(ShiftBlock(channels, width, 1 if block else 2))
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


NETWORKS: dict[str, Callable[[], nn.Module]] = {"tsm_resnet50": tsm_resnet50, "shiftnet": shiftnet}


def build(name: str) -> nn.Module:
    """One of NETWORKS, or any of torchvision's classifiers."""
    torch.manual_seed(0)
    network = NETWORKS[name]() if name in NETWORKS else torchvision.models.get_model(name)
    # Statistics from one random batch keep the activations of order 1.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(FRAMES, 3, 224, 224))
    return network.eval()


def export(name: str, batch: int, half: bool, path: Path) -> None:
    dtype = torch.float16 if half else torch.float32
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network, x = build(name).to(device, dtype), torch.randn(batch, 3, 224, 224).to(device, dtype)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (x,), path, input_names=["x"], opset_version=17, dynamo=False)
