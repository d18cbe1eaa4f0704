"""CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lockstep.core.files import printable, write_atomically

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    write_atomically(path, printable(text.getvalue()))


def inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if formula else cell
