"""Shift-conv in PyTorch's own operators, for export and for higher derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def standard_shift_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    runs: Sequence[int],
    stride: Sequence[int],
    border: str,
    frames: int,
) -> Tensor:
    y, (rows, columns) = _shifted(x, runs, border, frames), stride
    if border == "ring" and max(rows, columns) > 1:
        y = y[:, :, : 1 - rows or None, : 1 - columns or None]
    filters = weight if weight.dim() == 4 else weight[:, :, None, None]
    return functional.conv2d(y, filters, bias, (rows, columns))


def _shifted(x: Tensor, runs: Sequence[int], border: str, frames: int) -> Tensor:
    """Before its stride. `runs` is flat, four numbers to a run."""
    in_time = any(runs[1::4])
    clips = x.reshape(-1, frames, *x.shape[1:]) if in_time else x
    ring = max(map(abs, runs[2::4])), max(map(abs, runs[3::4]))
    parts, first = [], 0
    for at in range(0, len(runs), 4):
        count, *steps = runs[at : at + 4]
        parts.append(
            _moved(
                clips[..., first : first + count, :, :],
                dict(zip((-4, -2, -1), steps, strict=True)),
                border,
                ring,
            )
        )
        first += count
    y = torch.cat(parts, -3)
    return y.reshape(x.shape) if in_time else y


def _moved(x: Tensor, steps: dict[int, int], border: str, ring: tuple[int, int]) -> Tensor:
    steps = {axis: step for axis, step in steps.items() if step}
    if not steps:
        return x
    if border == "wrap":
        return torch.roll(x, [-step for step in steps.values()], [axis + x.dim() for axis in steps])
    moved = _zero_filled(x, steps)
    if border == "zero":
        return moved
    if border == "keep":
        inside = {
            axis: slice(max(-step, 0), -step if step > 0 else None) for axis, step in steps.items()
        }
    else:
        x = _zero_filled(x, {-4: steps[-4]} if -4 in steps else {})
        inside = {
            axis: slice(width, -width) for axis, width in zip((-2, -1), ring, strict=True) if width
        }
    index = tuple(inside.get(axis, slice(None)) for axis in range(-x.dim(), 0))
    y = x.clone()
    y[index] = moved[index]
    return y


def _zero_filled(x: Tensor, steps: dict[int, int]) -> Tensor:
    for axis, step in steps.items():
        padded = functional.pad(x, [0, 0] * (-1 - axis) + [max(-step, 0), max(step, 0)])
        x = padded[
            (..., slice(step, None) if step > 0 else slice(step), *[slice(None)] * (-1 - axis))
        ]
    return x
