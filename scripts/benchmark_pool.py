"""Processes that export, compile and warm up side by side, which is slow, and are timed alone."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager

import psutil

_DRAIN_SECONDS = 0.05
_turn: AbstractContextManager[object]


def gpu_pool(jobs: int) -> ProcessPoolExecutor:
    """A process does one task, so that its GPU memory and its settings end with that."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(jobs, context, _share, (context.Lock(),), max_tasks_per_child=1)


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
