"""A script's score: the number that follows the last occurrence of some text in its output."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from lockstep.core.errors import UserError
from lockstep.scripts.attach import last_lines

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Punctuation may stand before the number, as in a dict or a table, and so may the name of its type.
_NUMBER = re.compile(
    r"(?P<between>(?:tensor\(|array\(|np\.float\d+\(|\W)*?)"
    r"(?P<number>[-+]?(?:(?:\d+\.\d+|\.\d+|\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b))",
    re.IGNORECASE,
)
_ANOTHER_NUMBER = re.compile(r"[\])]?\s*:\s*[-+]?\d|[\s|,=\])]+[-+]?\d*\.\d")


class Score(NamedTuple):
    value: float
    resolution: float  # one unit of its last digit
    line: str


def read_score(logs: Sequence[Path], text: str, key: str = "script.score") -> Score:
    """From the first of the logs that has the text."""
    line = next(filter(None, (_last_line_with(log, text) for log in logs)), None)
    if line is None:
        raise UserError(f"The script never printed '{text}', which is {key}. {last_lines(logs[0])}")
    before, _, after = line.rpartition(text)
    shown = f"{'…' * (len(before) > 80)}{before[-80:]}{text}{after[:80]}".strip()
    fix = f"Let {key} be text that stands right before the score, and nowhere later."
    if not (found := _NUMBER.match(after)):
        raise UserError(f"No number follows the last '{text}' in {logs[0]}. {fix}\n  {shown}")
    number = found["number"]
    if number.isdigit() and (re.search(r"[@#]|\s\[", found["between"]) or _ANOTHER_NUMBER.match(after, found.end())):
        raise UserError(f"The {number} after the last '{text}' in {logs[0]} looks like a step. {fix}\n  {shown}")
    value = float(number)
    return Score(value, 10.0 ** int(Decimal(number).as_tuple().exponent) if math.isfinite(value) else 0, shown)


def _last_line_with(log: Path, text: str) -> str | None:
    last = None
    with log.open(errors="replace") as lines:  # where a progress bar's carriage return ends a line too
        for line in lines:
            if text in (plain := _COLOUR.sub("", line)):
                last = plain
    return last
