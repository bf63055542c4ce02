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

_DRAIN_SECONDS = 0.05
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
                return own.submit(task, *arguments).result()

        return self.submit(in_own_process)


def _share(turn: AbstractContextManager[object]) -> None:
    global _turn
    _turn = turn


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspends the pool's other processes."""
    with _turn, contextlib.ExitStack() as suspended:
        for process in psutil.Process(os.getppid()).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid != os.getpid():
                    process.suspend()
                    suspended.callback(_resume, process)
        time.sleep(_DRAIN_SECONDS)  # For the work that they have queued.
        yield


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
