"""Regions of unrelated random layers, spread widely over what networks hold."""

import math
import random

import numpy as np
import onnx

from convpack._graph import Array
from convpack._rewriter.format.nodes import model_of_steps

POOL = 2**26
"""The elements of a region's one input. Each layer reads views of its start."""

_LAYERS_IN_A_REGION = 25
_WIDTHS = [16, 24, 32, 40, 48, 56, 64, 64, 64, 80, 96, 112, 128, 128, 128, 144, 160, 192, 224, 256]
_WIDTHS += [256, 256, 288, 320, 384, 480, 512, 512, 576, 640, 768, 960, 1024, 1536, 2048, 3072]
_WIDTHS += [120, 232, 440, 728]  # Their rows split sectors.
_SIDES = (7, 8, 12, 14, 14, 16, 20, 24, 28, 28, 32, 40, 48, 56, 56, 64, 80, 96, 112, 128, 256, 512)
_ACTIVATIONS = ("", "relu {}", "relu {}", "silu {} 1", "gelu {} 0.7071")
_KINDS = {"pointwise": 9, "window": 8, "narrow": 3, "depthwise": 3, "block": 5}
_KINDS |= {"gated": 2, "normed": 2, "standardized": 2, "chained": 2}
_BYTE_KINDS = {"pointwise": 10, "window": 8, "narrow": 3, "depthwise": 2, "chained": 4}
_LIGHTNESS = {"depthwise": 30, "block": 15, "narrow": 3, "chained": 12}
_TYPES = ("f16", "u8:0.05:0", "f16", "f32", "f16", "i8:0.05:-115")
_NARROW_WIDTHS = (8, 16, 16, 24, 24, 32, 32, 32, 40, 48, 64)

Shape = tuple[int, int, int, int]


class _Region:
    def __init__(self, seed: int) -> None:
        self.random, self.dtype = random.Random(seed), _TYPES[seed % len(_TYPES)]
        self.has_bytes = ":" in self.dtype
        self.lines: list[str] = []
        self.constants: list[Array] = []
        self._noise = np.random.default_rng(seed).standard_normal(2**16).astype(np.float32)
        self._pool = self.step(f"input {self.dtype} rank=1")

    def step(self, text: str) -> str:
        self.lines.append(f"t{len(self.lines)} {text}\n")
        return f"t{len(self.lines) - 1}"

    def constant(self, dtype: str, *shape: int) -> str:
        scale = 30 if dtype == "i8" else math.prod(shape[1:]) ** -0.5
        self.constants.append(np.resize(self._noise * scale, shape))
        return self.step(f"constant {dtype} shape={','.join(map(str, shape))}")

    def image(self, shape: Shape, start: int = 0) -> str:
        n, c, h, w = shape
        end = start + math.prod(shape)
        flat = self.step(f"slice x={self._pool} axis=0 start={start} end={end} step=1")
        pixels = self.step(f"reshape x={flat} shape={n},{h},{w},{c}")
        return self.step(f"transpose x={pixels} perm=0,3,1,2")

    def conv(
        self,
        x: str,
        channels: int,
        filters: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        residual: str = "",
        activations: tuple[str, ...] = _ACTIVATIONS,
    ) -> str:
        weights = "i8" if self.has_bytes else self.dtype
        w = self.constant(weights, filters, channels // groups, size, size)
        program = [f"add %0 {residual}"] * bool(residual)
        if activation := self.random.choice(activations[:2] if residual else activations):
            program.append(activation.format(f"%{len(program)}"))
        window = f"strides={stride},{stride} dilations=1,1 pads={','.join([str(size // 2)] * 4)}"
        head = f"conv {self.dtype} x={x} w={w} group={groups} {window}"
        if self.has_bytes and program and self.random.random() < 0.6:
            # As quantizers write it, with a rounding before the program too.
            rounded = self.step(head)
            return self.step(" | ".join([f"map {self.dtype}", *program]).replace("%0", rounded))
        return self.step(" | ".join([head, *program]))

    def sizes(self, kind: str) -> tuple[Shape, int, int, int]:
        """Of the input, the filters, the window and the stride. Their work is log-uniform."""
        pick = self.random.choice
        work = 10 ** self.random.uniform(7.3 + 0.7 * self.has_bytes, 10.8) / _LIGHTNESS.get(kind, 1)
        while True:
            n, side = pick((1, 1, 1, 2, 4, 8, 16, 32, 64, 64)), pick(_SIDES)
            channels, filters, size, stride = pick(_WIDTHS), pick(_WIDTHS), 1, 1
            if kind == "narrow" or (kind == "block" and pick((True, False))):
                channels, filters = pick(_NARROW_WIDTHS), pick((*_NARROW_WIDTHS, 96, 128))
            if kind == "chained":
                channels, filters = pick((16, 32, 64, 64, 128)), pick((64, 96, 128, 256, 256, 512))
            if kind in ("window", "narrow", "depthwise", "block"):
                size, stride = pick((3,) * 6 + (5, 7)), pick((1, 1, 1, 1, 2))
                filters = pick((filters, filters, channels, pick((8, 32, 64))))
            if kind in ("depthwise", "block"):
                size = pick((3, 5, 7 if kind == "depthwise" else 3))
                filters = channels * (pick((1, 3, 4, 6, 6)) if kind == "block" else 1)
            depth = {"depthwise": size**2, "block": channels}.get(kind, channels * size**2)
            pixels = n * side**2
            if (
                0.5 < pixels / stride**2 * depth * filters / work < 2
                and pixels * max(channels, filters) <= POOL // 2
                and depth * filters <= 2**22
                and depth <= 2**16
                and (kind != "block" or channels <= 192)
            ):
                return (n, channels, side, side), filters, size, stride

    def add_layer(self) -> None:
        kinds = _BYTE_KINDS if self.has_bytes else _KINDS
        (kind,) = self.random.choices(list(kinds), list(kinds.values()))
        shape, filters, size, stride = self.sizes(kind)
        n, channels, side, _ = shape
        x = self.image(shape)
        if kind == "gated":
            x = self.step(f"map {self.dtype} | mul {x} {self.image((n, channels, 1, 1))}")
        if kind == "normed":
            scale = self.constant("f32", channels, 1, 1)
            x = self.step(f"map {self.dtype} | affine {x} {scale} {scale} | relu %1")
        if kind == "standardized":
            x = self.step(f"norm {self.dtype} x={x} axes=1 measure=deviation epsilon=1e-5")
        if kind in ("depthwise", "block"):
            x = self.conv(x, channels, filters) if filters > channels else x
            y = self.conv(x, filters, filters, size, stride, groups=filters)
            if kind == "block" and channels <= 32 and self.random.random() < 0.7:
                y = self.conv(y, filters, channels)
        else:
            adds = (
                stride == 1
                and kind != "standardized"
                and self.random.random() < (0.7 if kind == "chained" else 0.3)
            )
            residual = self.image((n, filters, side, side), POOL // 2) if adds else ""
            if adds and kind == "chained" and self.random.random() < 0.6:
                residual = self.conv(x, channels, filters, activations=("",))
            y = self.conv(x, channels, filters, size, stride, residual=residual)
            if kind == "chained" and self.random.random() < 0.7:
                y = self.conv(y, filters, channels)
        self.step(f"output x={self.step(f'transpose x={y} perm=0,2,3,1')}")


def random_region(seed: int) -> onnx.ModelProto:
    region = _Region(seed)
    for _ in range(_LAYERS_IN_A_REGION):
        region.add_layer()
    return model_of_steps("".join(region.lines), region.constants)
