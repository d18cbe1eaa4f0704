"""Throughput in the steady state."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """Leaves out the first step, which compiles, and whatever happens while it is paused."""

    def __init__(self) -> None:
        self._samples = 0
        self._since: float | None = None

    def count(self, samples: int) -> None:
        if self._since is None:
            self._since = time.perf_counter()
        else:
            self._samples += samples

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._since is not None:
            self._since += time.perf_counter() - start

    def samples_per_second(self) -> float | None:
        return self._samples / (time.perf_counter() - self._since) if self._samples and self._since else None
