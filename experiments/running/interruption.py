"""Ctrl-C, SIGTERM, a hang-up and a scheduler's warnings as a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_received: list[int] = []


def hang_ups() -> list[signal.Signals]:
    """SIGHUP, unless `nohup` has asked for it to be ignored."""
    return [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []


def _note(number: int, _frame: Any) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether a signal has come, also in an outer block. A second Ctrl-C stops at once."""
    if signal.getsignal(signal.SIGTERM) is not _note:
        _received.clear()
    numbers = _SIGNALS + hang_ups() if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield lambda: bool(_received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
