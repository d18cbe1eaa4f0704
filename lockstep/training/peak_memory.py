"""The most memory that a training holds."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

_SECONDS_BETWEEN_READINGS = 0.05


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
