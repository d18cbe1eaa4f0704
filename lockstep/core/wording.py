"""Parts of messages."""

from collections.abc import Iterable


def some(names: Iterable[str], shown: int = 6) -> str:
    """The first few, and the number of the others."""
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
