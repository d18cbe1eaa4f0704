"""Keys and values in Hydra's grammar, which has several spellings for each."""

import re
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString


def bare(key: str) -> str:
    return key.lstrip("+")


@cache
def parsed(text: str) -> Any:
    if re.fullmatch(r"0|[1-9]\d*", text):  # Hydra's parser takes a millisecond, and most values are seeds
        return int(text)
    return OverridesParser.create().parse_override(f"key={text}").value()


def spelled(value: Any) -> str:
    """The inverse of `parsed`."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spelled(each)}' for key, each in value.items())}}}"
    if isinstance(value, str) and not (re.fullmatch(r"[\w./-]+", value, re.ASCII) and parsed(value) == value):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)


@cache
def meaning(text: str) -> Hashable:
    """Equal for the spellings of one value, such as 1, 1.0 and 1e0."""

    def of(value: Any) -> Hashable:
        if isinstance(value, list):
            return tuple(map(of, value))
        if isinstance(value, dict):
            return frozenset((key, of(each)) for key, each in value.items())
        with suppress(InvalidOperation):
            if (number := Decimal(str(value))).is_finite():
                return number
        return str(value)

    return of(parsed(text))
