"""The terminal: messages, and the progress of a training."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# Without markup, a class or a path that contains brackets is printed as it is.
console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:
    console.width = 200  # a log file has no edge to wrap a table at
log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0
_is_shared = False


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else None, soft_wrap=True)


def print_messages() -> None:
    """Show what is logged under `lockstep`. The debug level goes to train.log alone."""
    logger = logging.getLogger("lockstep")
    if not any(isinstance(handler, _Printer) for handler in logger.handlers):
        logger.addHandler(_Printer(logging.INFO))
    logger.setLevel(logging.DEBUG)
    logger.propagate = False


def share_terminal(only_warnings: bool) -> None:
    """For one of several processes that print. None of them draws a bar, which the others' lines would break."""
    global _is_shared
    _is_shared = True
    print_messages()
    for handler in logging.getLogger("lockstep").handlers:
        if isinstance(handler, _Printer):
            handler.setLevel(logging.WARNING if only_warnings else logging.INFO)


@contextmanager
def progress(done: int, last: int, shown: bool = True) -> Iterator[Callable[[int, float], None]]:
    """A function that takes the step and the loss: a bar on a terminal, and elsewhere a line now and then."""
    if not console.is_terminal or _is_shared or not shown:
        yield _Lines(last)
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("step", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeRemainingColumn(compact=True))
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=last, completed=done)
        yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4f}")


class _Lines:
    def __init__(self, last: int) -> None:
        self._last = last
        self._due = 0.0

    def __call__(self, step: int, loss: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_SECONDS
            log.info(f"step {step}/{self._last}: loss {loss:.4f}")
