"""A parity check as lines of text, from what parity.json holds."""

import math
from typing import Any

_ROWS = 12


def parity_lines(check: dict[str, Any]) -> list[str]:
    """The tensors that are furthest over their tolerance or nearest to it, the notes, and the conclusion."""

    def number(row: dict[str, Any], key: str) -> float:
        return (-math.inf if key == "db" else math.inf) if row[key] is None else row[key]

    rows = sorted(check["rows"], key=lambda row: -number(row, "relative") / row["tolerance"])
    width = max(len(row["name"]) for row in rows[:_ROWS])
    lines = [f"{'':8} {'':{width}} {'step':>5} {'largest':>9} {'relative':>9} {'dB':>6} {'tolerance':>9}"]
    for row in rows[:_ROWS]:
        errors = f"{number(row, 'largest'):9.2e} {number(row, 'relative'):9.2e} {number(row, 'db'):6.1f}"
        mark = "" if row["passed"] else "  FAILS"
        lines.append(f"{row['kind']:8} {row['name']:{width}} {row['step']:5} {errors} {row['tolerance']:9g}{mark}")
    if len(rows) > _ROWS:
        lines.append(f"and {len(rows) - _ROWS} closer ones")
    return [*lines, "", *check["notes"], check["verdict"]]
