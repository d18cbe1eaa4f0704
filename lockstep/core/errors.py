"""The one exception for mistakes that the user can fix, and how errors are told."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the config or the input. The message names the cause and the fix."""


class RankFailed(Exception):
    """Another process met an error that is no such mistake. The message has its traceback."""


def describe(error: BaseException) -> str:
    """Without a traceback."""
    if isinstance(error, RankFailed):
        lines = str(error).strip().splitlines()
        return f"{lines[0]} {lines[-1]}"
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` most resembles, however little."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]
