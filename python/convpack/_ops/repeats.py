"""A training loop repeats its calls, and checking one takes longer than most kernels do.

So a call on PyTorch's tensors leaves a record. One whose arguments differ only in their addresses
takes the record's words, and is checked for nothing but overlaps.
"""

import array
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from convpack._ops import launch
from convpack._ops.arrays import TYPES, View, current_stream

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDS = 1024
_PLAIN = {type(None), bool, int, float, str}
_latest = threading.local()


class Unchanging:
    """An argument that its identity stands for."""


@dataclass
class Finished:
    name: bytes
    words: "array.array[int]"
    reals: "array.array[float]"
    addresses: list[tuple[int, View]]
    """The words that hold an array's address."""
    outputs: list[View]
    scratch_bytes: int


def note(call: Finished) -> None:
    if hasattr(_latest, "calls"):
        _latest.calls.append(call)


class _Record:
    """Tensors count as the arguments' do, and then as the new ones."""

    def __init__(self, call: Finished, given: list[Any], result: Any) -> None:
        self._name, self._words, self._reals = call.name, call.words, call.reals
        self._scratch_bytes = call.scratch_bytes
        index = {id(tensor): i for i, tensor in enumerate(given)}
        new = [view.source for view in call.outputs if id(view.source) not in index]
        self._new = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in new]
        written = [index[id(view.source)] for view in call.outputs if id(view.source) in index]
        index |= {id(tensor): len(given) + i for i, tensor in enumerate(new)}
        self._addresses = [(word, index[id(view.source)]) for word, view in call.addresses]
        sizes = {
            index[id(view.source)]: view.reach() * TYPES[view.dtype][1]
            for _, view in call.addresses
        }
        self._apart = [
            (i, sizes[i], j, sizes[j]) for i in written for j in sizes if i != j and j < len(given)
        ]
        self._result = [
            index[id(tensor)] for tensor in (result if isinstance(result, tuple) else [result])
        ]

    def repeat(self, tensors: list[Any]) -> Any | None:
        """None if the call must be checked after all."""
        starts, first = [tensor.data_ptr() for tensor in tensors], tensors[0]
        for i, size, j, other_size in self._apart:
            if -size < starts[i] - starts[j] < other_size:
                return None
        for shape, strides, dtype in self._new:
            tensors.append(first.new_empty_strided(shape, strides, dtype=dtype))
            starts.append(tensors[-1].data_ptr())
        words = self._words[:]
        for word, index in self._addresses:
            words[word] = starts[index]
        if on_gpu := words[launch.DEVICE] >= 0:
            words[launch.STREAM] = current_stream(words[launch.DEVICE])
        if self._scratch_bytes:
            scratch = launch.new_scratch(first, self._scratch_bytes)
            words[launch.SCRATCH], words[launch.SCRATCH_BYTES] = (
                scratch.data_ptr(),
                self._scratch_bytes,
            )
        launch.launch(self._name, words, self._reals, first if on_gpu else None)
        results = [tensors[index] for index in self._result]
        return tuple(results) if len(results) > 1 else results[0]


def _describe(values: Any, key: list[Any], tensors: list[Any], torch: Any) -> bool:
    """False for an argument that a key cannot stand for."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key += (kind, value)
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.layout is not torch.strided or value.is_neg():
                return False
            key += (value.shape, value.stride(), value.dtype, value.device)
            tensors.append(value)
        elif kind is tuple or kind is list or kind is torch.Size:
            key += (tuple, len(value))
            if not _describe(value, key, tensors, torch):
                return False
        elif isinstance(value, Unchanging):
            key.append(value)
        else:
            return False
    return True


def repeatable(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    records: dict[tuple[Any, ...], _Record] = {}

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        torch, parts, tensors = sys.modules.get("torch"), list[Any](keywords), list[Any]()
        if (
            not torch
            or keywords.get("stream") is not None
            or not _describe((*arguments, *keywords.values()), parts, tensors, torch)
        ):
            return function(*arguments, **keywords)
        record = records.get(key := tuple(parts))
        if record and (result := record.repeat(tensors)) is not None:
            return cast(Result, result)
        _latest.calls = calls = list[Finished]()
        try:
            checked = function(*arguments, **keywords)
        finally:
            del _latest.calls
        # With one tensor in two places, a word could be either's.
        if len(calls) == 1 and len(set(map(id, tensors))) == len(tensors):
            if len(records) >= _MOST_RECORDS:
                records.clear()
            records[key] = _Record(calls[0], tensors, checked)
        return checked

    return call
