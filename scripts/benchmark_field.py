"""The benchmark's detectors, segmenters, upscalers and decoders, after their published designs."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional


def same(channels: int, filters: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(channels, filters, size, stride, size // 2)


def twice_as_large(x: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(x, scale_factor=2.0)


class Added(nn.Module):
    """The layers' result times `factor`, plus the shortcut's."""

    def __init__(
        self, *layers: nn.Module, shortcut: nn.Module | None = None, factor: float = 1
    ) -> None:
        super().__init__()
        self.body, self.shortcut, self.factor = (
            nn.Sequential(*layers),
            shortcut or nn.Identity(),
            factor,
        )

    def forward(self, x: torch.Tensor) -> Any:
        y = self.body(x)
        return (y if self.factor == 1 else y * self.factor) + self.shortcut(x)


class Field(nn.Module):
    """One entry of a network's dictionary of results."""

    def __init__(self, network: nn.Module, key: str) -> None:
        super().__init__()
        self.network, self.key = network, key

    def forward(self, x: torch.Tensor) -> Any:
        return self.network(x)[self.key]


def yolo_conv(channels: int, filters: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(same(channels, filters, size, stride), nn.BatchNorm2d(filters), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, channels: int, width: int, depth: int = 1, adds: bool = False) -> None:
        super().__init__()
        pairs = ([yolo_conv(width // 2, width // 2) for _ in range(2)] for _ in range(depth))
        self.pairs = nn.ModuleList(Added(*pair) if adds else nn.Sequential(*pair) for pair in pairs)
        self.first, self.last = (
            yolo_conv(channels, width, 1),
            yolo_conv(width + depth * width // 2, width, 1),
        )

    def forward(self, x: torch.Tensor) -> Any:
        kept, x = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, x, *(x := pair(x) for pair in self.pairs)], 1))


class Yolo(nn.Module):
    """YOLOv8s for 640x640, with its boxes decoded."""

    BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)

    def __init__(self) -> None:
        super().__init__()
        self.stem = yolo_conv(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(yolo_conv(width // 2, width, 3, 2), CrossStage(width, width, depth, True))
            for width, depth in ((64, 1), (128, 2), (256, 2), (512, 1))
        )
        self.before_pools, self.after_pools = yolo_conv(512, 256, 1), yolo_conv(1024, 512, 1)
        self.rising = nn.ModuleList(CrossStage(3 * width, width) for width in (256, 128))
        self.halving = nn.ModuleList(yolo_conv(width, width, 3, 2) for width in (128, 256))
        self.falling = nn.ModuleList(CrossStage(3 * width, 2 * width) for width in (128, 256))
        self.heads = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(
                    yolo_conv(width, inner), yolo_conv(inner, inner), same(inner, outputs, 1)
                )
                for inner, outputs in ((64, 4 * self.BINS), (128, self.CLASSES))
            )
            for width in (128, 256, 512)
        )
        self.distance = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.distance.weight.data.view(-1).copy_(torch.arange(self.BINS))
        sides = [torch.arange(640 // stride) + 0.5 for stride in self.STRIDES]
        self.register_buffer(
            "anchors", torch.cat([torch.cartesian_prod(s, s).flip(1) for s in sides]).T.contiguous()
        )
        self.register_buffer(
            "scales", torch.cat([torch.full([len(s) ** 2], 640 / len(s)) for s in sides])
        )

    def forward(self, x: torch.Tensor) -> Any:
        x = self.stem(x)
        _, fine, middle, x = [x := stage(x) for stage in self.stages]
        x = self.before_pools(x)
        coarse = self.after_pools(
            torch.cat([x, *(x := functional.max_pool2d(x, 5, 1, 2) for _ in range(3))], 1)
        )
        middle = self.rising[0](torch.cat([twice_as_large(coarse), middle], 1))
        levels = [self.rising[1](torch.cat([twice_as_large(middle), fine], 1))]
        for halve, stage, side in zip(self.halving, self.falling, (middle, coarse), strict=True):
            levels.append(stage(torch.cat([halve(levels[-1]), side], 1)))
        cells = [
            torch.cat([branch(level) for branch in head], 1).flatten(2)
            for head, level in zip(self.heads, levels, strict=True)
        ]
        bins, classes = torch.cat(cells, 2).split([4 * self.BINS, self.CLASSES], 1)
        shares = bins.view(x.shape[0], 4, self.BINS, -1).transpose(1, 2).softmax(1)
        back, forth = self.distance(shares).flatten(1, 2).chunk(2, 1)
        first, last = self.anchors - back, self.anchors + forth
        boxes = torch.cat([(first + last) / 2, last - first], 1) * self.scales
        return torch.cat([boxes, classes.sigmoid()], 1)


class Growing(nn.Module):
    """ESRGAN's dense block, in which each layer reads all before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(same(channels, 32) for channels in range(64, 192, 32))
        self.last = same(192, 64)

    def forward(self, x: torch.Tensor) -> Any:
        found = [x]
        for layer in self.layers:
            found.append(functional.leaky_relu(layer(torch.cat(found, 1)), 0.2))
        return self.last(torch.cat(found, 1))


def esrgan() -> nn.Module:
    blocks = (
        Added(*(Added(Growing(), factor=0.2) for _ in range(3)), factor=0.2) for _ in range(6)
    )
    network = nn.Sequential(same(3, 64), Added(*blocks, same(64, 64)))
    for enlarges in (True, True, False):
        network.extend(
            [*[nn.Upsample(scale_factor=2.0)] * enlarges, same(64, 64), nn.LeakyReLU(0.2)]
        )
    return network.append(same(64, 3))


def compact_upscaler() -> nn.Module:
    layers = []
    for channels in (3, *[64] * 16):
        layers += [conv := same(channels, 64), nn.PReLU(64)]
        nn.init.kaiming_normal_(conv.weight, 0.25)  # Or the signal would die out.
    return Added(*layers, same(64, 48), nn.PixelShuffle(4), shortcut=nn.Upsample(scale_factor=4.0))


def normed_conv(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU(), same(channels, filters))


class ImageAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.last = nn.GroupNorm(32, width), nn.Linear(width, width)
        self.operands = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")

    def forward(self, x: torch.Tensor) -> Any:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        operands = (linear(tokens).unsqueeze(1) for linear in self.operands)
        attended = functional.scaled_dot_product_attention(*operands).squeeze(1)
        return self.last(attended).transpose(1, 2).reshape(x.shape)


def vae_decoder() -> nn.Module:
    """Stable Diffusion's."""

    def block(channels: int, width: int) -> nn.Module:
        shortcut = same(channels, width, 1) if channels != width else None
        return Added(normed_conv(channels, width), normed_conv(width, width), shortcut=shortcut)

    network = nn.Sequential(same(4, 4, 1), same(4, 512))
    network.extend([block(512, 512), Added(ImageAttention(512)), block(512, 512)])
    for level, (channels, width) in enumerate(((512, 512), (512, 512), (512, 256), (256, 128))):
        if level > 0:
            network.extend([nn.Upsample(scale_factor=2.0), same(channels, channels)])
        network.extend(block(each, width) for each in (channels, width, width))
    return network.append(normed_conv(128, 3))


def cyclegan() -> nn.Module:
    def reflecting(channels: int, filters: int, size: int) -> nn.Module:
        return nn.Conv2d(channels, filters, size, padding=size // 2, padding_mode="reflect")

    def finished(conv: nn.Module) -> nn.Module:
        return nn.Sequential(conv, nn.InstanceNorm2d(conv.out_channels), nn.ReLU())

    return nn.Sequential(
        *map(finished, (reflecting(3, 64, 7), same(64, 128, 3, 2), same(128, 256, 3, 2))),
        *(
            Added(
                finished(reflecting(256, 256, 3)), reflecting(256, 256, 3), nn.InstanceNorm2d(256)
            )
            for _ in range(9)
        ),
        *(finished(nn.ConvTranspose2d(width, width // 2, 3, 2, 1, 1)) for width in (256, 128)),
        reflecting(64, 3, 7),
        nn.Tanh(),
    )


def arcface() -> nn.Module:
    def normed(channels: int, filters: int, size: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(same(channels, filters, size, stride), nn.BatchNorm2d(filters))

    def block(channels: int, width: int, stride: int) -> nn.Module:
        layers = nn.BatchNorm2d(channels), normed(channels, width), nn.PReLU(width)
        shortcut = normed(channels, width, 1, stride) if stride > 1 else None
        return Added(*layers, normed(width, width, 3, stride), shortcut=shortcut)

    network = nn.Sequential(normed(3, 64), nn.PReLU(64))
    for channels, width, depth in ((64, 64, 3), (64, 128, 4), (128, 256, 14), (256, 512, 3)):
        network.extend(
            [block(channels, width, 2), *(block(width, width, 1) for _ in range(1, depth))]
        )
    return network.extend([nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 7 * 7, 512)])


def deeplabv3() -> nn.Module:
    return Field(torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None), "out")


def segformer_b0() -> nn.Module:
    import transformers

    settings = transformers.SegformerConfig(num_labels=19)
    return Field(transformers.SegformerForSemanticSegmentation(settings), "logits")


def from_timm(name: str, **options: float) -> Callable[[], nn.Module]:
    def create() -> nn.Module:
        import timm

        return timm.create_model(name, **options)

    return create


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    **{
        f.__name__: f
        for f in (esrgan, compact_upscaler, vae_decoder, cyclegan, arcface, deeplabv3, segformer_b0)
    },
    "yolov8s": Yolo,
    # At its default of 1e-6, the layer scale would leave the blocks no part in the result.
    "convnext_tiny": from_timm("convnext_tiny", ls_init_value=0.2),
    "vit_base": from_timm("vit_base_patch16_224"),
    "swin_tiny": from_timm("swin_tiny_patch4_window7_224"),
}
