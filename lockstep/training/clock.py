"""Throughput in the steady state."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class ThroughputTimer:
    """Leaves out the first step, which compiles, and whatever happens while it is paused."""

    def __init__(self) -> None:
        self._samples = 0
        self._steps = 0
        self._since: float | None = None

    def count(self, samples: int) -> None:
        if self._since is None:
            self._since = time.perf_counter()
        else:
            self._samples += samples
            self._steps += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._since is not None:
            self._since += time.perf_counter() - start

    def speed(self, steps: int) -> dict[str, float | None]:
        """As in the summary. `train_seconds` is what `steps` steps take at this speed, so it covers a resumed run."""
        if not self._steps or not self._since:
            return {"samples_per_second": None, "train_seconds": None}
        seconds = time.perf_counter() - self._since
        return {"samples_per_second": self._samples / seconds, "train_seconds": seconds * steps / self._steps}
