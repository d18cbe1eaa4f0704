"""Parts of messages."""

from collections.abc import Iterable


def some(names: Iterable[str], shown: int = 6) -> str:
    """List the first few names and count the rest, as in "a, b and 3 more"."""
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown:,} more" if len(listed) > shown else "")
