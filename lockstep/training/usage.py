"""The time and the memory that a training takes: its throughput in the steady state, and its peak."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

_SECONDS_BETWEEN_READINGS = 0.05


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


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a function that says the peak since the block began, in bytes.

    On CUDA that is torch's count of its tensors. Elsewhere it is the resident memory of the process, which a thread
    reads: the system's own peak would be that of the largest job that the process has run.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    process = psutil.Process()
    peak = process.memory_info().rss
    ended = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(_SECONDS_BETWEEN_READINGS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: peak
    finally:
        ended.set()
        watcher.join()
