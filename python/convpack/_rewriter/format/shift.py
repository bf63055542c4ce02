"""The settings of a shift."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

Direction = tuple[int, int, int]
"""How far away a channel reads, in frames, rows and columns."""

_MOST_CHANNELS, _MOST_DIRECTIONS, _LONGEST_OFFSET = 4096, 256, 127


def encode_runs(directions: Iterable[Direction]) -> tuple[int, ...]:
    """The `shifts` setting for one direction per channel."""
    runs = ((len(list(run)), *direction) for direction, run in itertools.groupby(directions))
    return tuple(int(number) for run in runs for number in run)


@dataclass(frozen=True, kw_only=True)
class Shift:
    shifts: tuple[int, ...]
    frames: int = 1
    border: str = "zero"
    ring: tuple[int, ...] = (0, 0)
    strides: tuple[int, ...] = (1, 1)
    ceil_mode: int = 1

    @property
    def channels(self) -> int:
        return sum(self.shifts[::4])

    def channel_groups(self) -> dict[Direction, list[int]]:
        groups: dict[Direction, list[int]] = {}
        first = 0
        for at in range(0, len(self.shifts), 4):
            count, dt, dy, dx = self.shifts[at : at + 4]
            groups.setdefault((dt, dy, dx), []).extend(range(first, first + count))
            first += count
        return groups

    def is_within_limits(self) -> bool:
        directions = list(self.channel_groups())
        return (
            self.channels <= _MOST_CHANNELS
            and len(directions) <= _MOST_DIRECTIONS
            and int(np.abs(directions).max()) <= _LONGEST_OFFSET
        )
