"""Processes of one thread on this machine, each of which takes one task after another. They never talk to each other.

Where it is safe they are forked, and so start at once, with torch imported and the data set shared.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, TypeVar

import torch

from lockstep.launch.dist_env import cores

Task = TypeVar("Task")
Result = TypeVar("Result")

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """By the affinity, by a container's quota, and by torch's threads, which OMP_NUM_THREADS sets."""
    count = min(cores(), torch.get_num_threads())
    with suppress(OSError, ValueError):  # no container, or one without a quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        count = min(count, max(1, quota // period))
    return count


def can_fork() -> bool:
    """A fork has none of the other threads, such as those that autograd keeps for a GPU even if nothing uses it."""
    return sys.platform == "linux" and threading.active_count() == 1 and not torch.accelerator.is_available()


class Processes(Generic[Task, Result]):
    """Up to `count` of them, which end with the `with` block, or with this process however that ends.

    Each calls `work(task, is_first)`, a function at the top of a module. `is_first` holds in one process at a time.
    """

    def __init__(self, work: Callable[[Task, bool], Result], count: int, fork: bool) -> None:
        self._work = work
        self._context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._idle = deque(range(count))
        self._started: dict[int, tuple[BaseProcess, Connection]] = {}
        self._busy: dict[int, Task] = {}

    def __enter__(self) -> "Processes[Task, Result]":
        # A collection writes to every object, so a fork would copy all of torch's pages, and so would this process.
        gc.collect()
        gc.freeze()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        for place, (process, connection) in self._started.items():
            if place in self._busy:
                process.kill()
            with suppress(OSError):
                connection.send(None)
        for process, connection in self._started.values():
            process.join()
            connection.close()

    @property
    def has_room(self) -> bool:
        return bool(self._idle)

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def give(self, task: Task) -> None:
        place = self._idle.popleft()
        if place not in self._started:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(self._work, theirs, place == 0))
            process.start()
            theirs.close()
            self._started[place] = process, ours
        self._busy[place] = task
        with suppress(OSError):  # it has died, as `ended` will find
            self._started[place][1].send(task)

    def ended(self, timeout: float) -> Iterator[tuple[Task, Result | None]]:
        """The tasks that end within so many seconds. The result is None if the process has died."""
        wait([self._started[place][1] for place in self._busy], timeout)
        for place in list(self._busy):
            process, connection = self._started[place]
            if process.is_alive() and not connection.poll():
                continue
            result = None
            with suppress(EOFError, OSError):
                result = connection.recv() if connection.poll() else None
            if result is None:
                process.join()
                self._started.pop(place)[1].close()
            self._idle.append(place)
            yield self._busy.pop(place), result

    def ask_to_stop(self) -> None:
        """A process that has been suspended is woken, so that it can save."""
        for place in self._busy:
            process = self._started[place][0]
            if process.pid and process.is_alive():
                process.terminate()
                os.kill(process.pid, signal.SIGCONT)


def _serve(work: Callable[[Any, bool], Any], connection: Connection, is_first: bool) -> None:
    torch.set_num_threads(1)  # also because a fork lacks OpenMP's other threads
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError):
        while (task := connection.recv()) is not None:
            connection.send(work(task, is_first))


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
