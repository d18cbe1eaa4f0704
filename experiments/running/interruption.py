"""What must not end the work at once: a signal, which is a request to save and stop, and output that is lost."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lockstep.core.errors import UserError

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


class _Lossy(io.FileIO):
    """A file that drops what it cannot write, and remembers the failure."""

    failure: OSError | None = None

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content) or len(content)  # a full pipe that does not block takes nothing
        except OSError as error:
            if self.failure is None and not isinstance(error, BrokenPipeError):
                with suppress(OSError):
                    os.write(2, f"Cannot write the output: {error.strerror}. The work goes on without it.\n".encode())
            self.failure = error
            return len(content)


def outlive_lost_output() -> None:
    """Replace stdout and stderr, so that no failed `print`, ours or a model's, can end a run."""
    for name, errors in (("stdout", "replace"), ("stderr", "backslashreplace")):
        stream = getattr(sys, name)
        if stream is None:  # it was closed at the start, and the next file that is opened would take its number
            setattr(sys, name, open(os.devnull, "w", errors=errors))  # noqa: PTH123, SIM115
        elif stream is getattr(sys, f"__{name}__"):
            buffer = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, errors, line_buffering=True))


def require_output() -> None:
    """Fail a command whose only result was printed, if that was lost. A closed pipe, as from `head`, is fine."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(raw, _Lossy) and raw.failure and not isinstance(raw.failure, BrokenPipeError):
        raise UserError(f"Cannot write the result: {raw.failure.strerror}. Make room, or send it elsewhere.")
