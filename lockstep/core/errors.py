"""The one exception for mistakes that the user can fix, and helpers for writing error messages."""

from __future__ import annotations

import difflib
import errno
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """A mistake in the config, the arguments or the data. The message names the cause and the fix.

    A command prints the message without a traceback, and exits with status 2.

    Example:
        >>> try:
        ...     Layout(replicas=0)
        ... except UserError as error:
        ...     print(error)
        replicas must be an integer of at least 1, not 0.
    """


class RankFailed(Exception):
    """Another process raised something other than a `UserError`. The message has its traceback."""


@contextmanager
def machine_errors() -> Iterator[None]:
    """Turn a lack of memory, of file descriptors or of file access into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise UserError("Too many files are open. Raise ulimit -n, or lower launcher.max_jobs.") from error
        if error.filename is None:
            raise
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Put that right, and run again.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"There is not enough memory. {first_line(error)}\n"
            "Make the model, ensemble.size or train.eval_batch_size smaller, or raise train.accumulate."
        ) from error


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{needed_by} needs {module}: pip install 'lockstep-lab[{extra}]'") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation. torch has an exception class for it on a GPU, and only a message on the CPU."""
    is_named = type(error).__name__ == "OutOfMemoryError"
    return is_named or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def describe(error: BaseException) -> str:
    """Put an error in a line or two, without its traceback."""
    if isinstance(error, RankFailed):
        lines = str(error).strip().splitlines()
        return f"{lines[0]} {lines[-1]}"
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def first_line(error: BaseException) -> str:
    """The start of another library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0] or repr(error)


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` most resembles, however little."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def some(names: Iterable[str], shown: int = 6) -> str:
    """List the first few names and count the rest, as in "a, b and 3 more"."""
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown:,} more" if len(listed) > shown else "")
