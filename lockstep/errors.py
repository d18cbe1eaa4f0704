"""The one exception for mistakes that the user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the config or the input. The message names the cause and the fix."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` most resembles, however little."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]
