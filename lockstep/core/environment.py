"""Settings that come from environment variables, which may be secrets. What is stored is a reference to the variable.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import os
import re
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.trees import tree_map

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SHORTEST_SECRET = 8  # characters; a shorter value would be found in any text

_references: dict[str, str] = {}  # by the value, for those that this process has used


def expanded(tree: Any) -> Any:
    """Replace each reference in these settings with its variable's value."""

    def value_of(reference: re.Match[str]) -> str:
        if (value := os.environ.get(reference[1])) is None:
            raise UserError(f"The settings need the environment variable {reference[1]}. Set it.")
        if len(value) >= _SHORTEST_SECRET:
            _references[value] = reference[0]
        return value

    return tree_map(lambda leaf: REFERENCE.sub(value_of, leaf) if isinstance(leaf, str) else leaf, tree)


def redacted(text: str) -> str:
    """Put the references back into a message, since an error may quote an argument."""
    for value, reference in _references.items():
        text = text.replace(value, reference)
    return text
