"""A training loop repeats its calls, and checking one takes longer than most kernels do.

So a call on PyTorch's tensors leaves a record. One whose arguments differ only in their addresses
takes the record's words, and is checked for nothing but overlaps. A repeatable function may
allocate tensors and call others of its kind, but it must not compute with PyTorch or take views.
"""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from convpack._arrays import launch
from convpack._arrays.arrays import CPU, TYPES, View, current_stream, mark_written

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDS = 1024
_PLAIN = {type(None), bool, int, float, str}


class Unchanging:
    """An argument that its identity stands for."""


@dataclass
class Finished:
    name: bytes
    words: launch.Words
    reals: launch.Reals
    addresses: list[tuple[int, View]]
    """The words that hold an array's address."""
    outputs: list[View]
    scratch_bytes: int


class _Recording(threading.local):
    calls: list[Finished] | None = None


_recording = _Recording()


def note(call: Finished) -> None:
    if _recording.calls is not None:
        _recording.calls.append(call)


class _Record:
    """Tensors count as the arguments' do, and then as the new ones."""

    def __init__(self, calls: list[Finished], given: list[Any], result: Any) -> None:
        self._is_single = not isinstance(result, tuple)
        results = [result] if self._is_single else result
        outputs = [view.source for call in calls for view in call.outputs]
        tensors = {id(tensor): tensor for tensor in (*given, *outputs, *results)}
        index = {identity: i for i, identity in enumerate(tensors)}
        self._new = [(t.shape, t.stride(), t.dtype) for t in list(tensors.values())[len(given) :]]
        self._results = [index[id(tensor)] for tensor in results]
        self._calls = [
            (
                call.name,
                call.words,
                call.reals,
                [(i, index[id(v.source)]) for i, v in call.addresses],
            )
            for call in calls
        ]
        self._device = calls[0].words[launch.DEVICE]
        self._scratch_bytes = max(call.scratch_bytes for call in calls)
        sizes = {
            index[id(view.source)]: view.reach() * TYPES[view.dtype][1]
            for call in calls
            for _, view in call.addresses
        }
        self._overwritten = {index[id(tensor)] for tensor in outputs} & {*range(len(given))}
        self._apart = [
            (i, sizes[i], j, sizes[j])
            for i in self._overwritten
            for j in sizes
            if i != j and j < len(given)
        ]

    def repeat(self, tensors: list[Any]) -> Any | None:
        """None if the call must be checked after all."""
        first = tensors[0]
        for i, size, j, other_size in self._apart:
            if -size < tensors[i].data_ptr() - tensors[j].data_ptr() < other_size:
                return None
        for shape, strides, dtype in self._new:
            tensors.append(first.new_empty_strided(shape, strides, dtype=dtype))
        stream = current_stream(self._device) if self._device != CPU else 0
        # The calls run in the stream's order, and so can share it.
        scratch = launch.new_scratch(first, self._scratch_bytes) if self._scratch_bytes else None
        for name, recorded, reals, addresses in self._calls:
            words = recorded[:]
            for word, index in addresses:
                words[word] = tensors[index].data_ptr()
            words[launch.STREAM] = stream
            if scratch is not None:
                words[launch.SCRATCH] = scratch.data_ptr()
                words[launch.SCRATCH_BYTES] = self._scratch_bytes
            launch.launch(name, words, reals)
        for index in self._overwritten:
            mark_written(tensors[index])
        if self._is_single:
            return tensors[self._results[0]]
        return tuple([tensors[index] for index in self._results])


def _describe(values: Any, key: list[Any], tensors: list[Any], torch: Any) -> bool:
    """False for an argument that a key cannot stand for."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key += (kind, value)
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            # Sparse and wrapped tensors have no storage, and lazy zeros have no address.
            if not torch._C._has_storage(value) or value.is_neg() or not value.data_ptr():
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
        parts: list[Any] = [*keywords]
        tensors: list[Any] = []
        torch = sys.modules.get("torch")
        if (
            not torch
            or _recording.calls is not None
            or keywords.get("stream") is not None
            or not _describe((*arguments, *keywords.values()), parts, tensors, torch)
        ):
            return function(*arguments, **keywords)
        record = records.get(key := tuple(parts))
        if record and (result := record.repeat(tensors)) is not None:
            return cast(Result, result)
        _recording.calls = calls = list[Finished]()
        try:
            checked = function(*arguments, **keywords)
        finally:
            _recording.calls = None
        # With one tensor in two places, a word could be either's.
        if calls and len(set(map(id, tensors))) == len(tensors):
            if len(records) >= _MOST_RECORDS:
                records.clear()
            records[key] = _Record(calls, tensors, checked)
        return checked

    return call
