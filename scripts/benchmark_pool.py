"""Processes that export, compile and warm up side by side, which is slow, and are timed alone."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

import psutil

Outcome = TypeVar("Outcome")

# Another process's turn on the GPU takes milliseconds.
_DELAY_SECONDS, _QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 0.001, 0.03, 20
_turn: AbstractContextManager[object]


class GpuPool(ThreadPoolExecutor):
    """Each task has a process, so that its GPU memory, its settings and any crash stay its own."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        self._context = multiprocessing.get_context("spawn")
        self._turn = self._context.Lock()

    def start(self, task: Callable[..., Outcome], *arguments: object) -> Future[Outcome]:
        def in_own_process() -> Outcome:
            with ProcessPoolExecutor(1, self._context, _share, (self._turn,)) as own:
                return own.submit(_run, task, *arguments).result()

        return self.submit(in_own_process)


def _run(task: Callable[..., Outcome], *arguments: object) -> Outcome:
    """Some errors cannot be pickled, and so would not reach the pool."""
    try:
        return task(*arguments)
    except Exception as error:
        raise RuntimeError(repr(error)) from error


def _share(turn: AbstractContextManager[object]) -> None:
    global _turn
    _turn = turn


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspends the pool's other processes, and waits for the work that they have queued."""
    import torch

    probe = torch.zeros(1, device="cuda").add_(1)  # Loads its kernel before the turn.
    with _turn, contextlib.ExitStack() as suspended:
        for process in psutil.Process(os.getppid()).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid != os.getpid():
                    process.suspend()
                    suspended.callback(_resume, process)
        _wait_until_quick(lambda: probe.add_(1).item())
        yield


def _wait_until_quick(probe: Callable[[], object]) -> None:
    start = last_delay = now = time.perf_counter()
    while now - last_delay < _QUIET_SECONDS:
        probe()
        before, now = now, time.perf_counter()
        if now - before > _DELAY_SECONDS:
            last_delay = now
        if now - start > _LONGEST_WAIT_SECONDS:
            raise TimeoutError("another program is using the GPU")


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
