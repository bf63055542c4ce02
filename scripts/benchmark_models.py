"""The benchmark's networks, with seeded random weights. Needs PyTorch and torchvision."""

import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import torchvision
from torch import nn

import benchmark_field
from benchmark_sets import setting_of

FRAMES = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
H100_OPERATIONS_PER_MS, H100_BYTES_PER_MS = 798e9, 3.0e9

Shape = tuple[int, ...]
TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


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


class UNet(nn.Module):
    """With padded convolutions and batch norm, and one output channel."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()

        def twice(channels: int, width: int) -> nn.Module:
            layers = (
                *conv_norm(channels, width, 3),
                nn.ReLU(),
                *conv_norm(width, width, 3),
                nn.ReLU(),
            )
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1]
        )
        self.merge = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "tsm_resnet50": tsm_resnet50,
    "shiftnet": shiftnet,
    "unet": UNet,
    "small_unet": lambda: UNet((32, 64, 128, 256, 512)),
    **benchmark_field.NETWORKS,
}


def build(name: str, precision: str) -> nn.Module:
    """One of NETWORKS, or any of torchvision's, or else of timm's."""
    torch.manual_seed(0)
    if name in NETWORKS:
        network = NETWORKS[name]()
    elif name in torchvision.models.list_models():
        network = torchvision.models.get_model(name)
    else:
        network = benchmark_field.from_timm(name)()
    # Statistics from one random batch keep the activations of order 1.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    setting = setting_of(name)
    with torch.no_grad():
        network.to(DEVICE).train()(
            random_images(min(FRAMES, setting.batches[-1]), setting.shape, "fp32")
        )
    return in_type(network.eval(), TYPES[precision])


def in_type(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Some networks cache a tensor in a plain attribute, which `to` does not reach."""
    for module in network.modules():
        for key, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                setattr(module, key, value.to(dtype))
    return network.to(dtype)


def random_images(batch: int, shape: Shape, precision: str) -> torch.Tensor:
    return torch.randn(batch, *shape).to(DEVICE, TYPES[precision])


def export(
    name: str, batch: int, shape: Shape, precision: str, path: Path, opens_batch: bool = False
) -> None:
    network, x = build(name, precision), random_images(batch, shape, precision)
    axes = {"x": {0: "batch"}} if opens_batch else None
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (x,),
            path,
            input_names=["x"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    del network, x
    torch.cuda.empty_cache()  # Other rows share the GPU.


def compiled(
    name: str, batch: int, shape: Shape, precision: str
) -> tuple[Callable[[], None], float]:
    """A replay of torch.compile's CUDA graph, and its error against strict fp32."""
    torch._inductor.config.freezing = True
    torch._inductor.config.compile_threads = 1  # Other rows compile at the same time.
    layout = torch.channels_last if len(shape) == 3 else torch.channels_last_3d
    network = build(name, precision).to(memory_format=layout)
    x = random_images(batch, shape, precision).contiguous(memory_format=layout)
    with torch.no_grad():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = in_type(copy.deepcopy(network), torch.float32)(x.float())
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        function, graph = torch.compile(network, dynamic=False), torch.cuda.CUDAGraph()
        for _ in range(3):
            function(x)
        torch.cuda.empty_cache()
        with torch.cuda.graph(graph):
            y = function(x)

    def replay(keep_alive: object = (function, x, y)) -> None:
        graph.replay()
        torch.cuda.synchronize()

    for _ in range(10):
        replay()
    return replay, float((y - exact).abs().max() / exact.abs().max())


def layer_floor(name: str, batch: int, shape: Shape, precision: str) -> float:
    """In milliseconds: what an H100 needs for each layer's products, or for its memory traffic."""
    times = []

    def note(layer: nn.Module, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        repeated = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else y
        operations = 2 * repeated.numel() * layer.weight[0].numel()
        moved = inputs[0].nbytes + layer.weight.nbytes + y.nbytes
        times.append(max(operations / H100_OPERATIONS_PER_MS, moved / H100_BYTES_PER_MS))

    network = build(name, precision)
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.Linear):
            module.register_forward_hook(note)
    with torch.no_grad():
        network(random_images(batch, shape, precision))
    torch.cuda.empty_cache()
    return float(sum(times))
