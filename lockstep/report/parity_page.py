"""What the page of a parity check shows."""

import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from lockstep.report.canvas import BLUE, GREEN, GREY, ORANGE, RED, VIOLET, WIDE, Legend, chart, in_whole_numbers

_KINDS = {"output": BLUE, "loss": ORANGE, "gradient": GREEN, "update": VIOLET}
_EXACT_DB = 200.0


def contents(folder: Path) -> dict[str, Any]:
    check = json.loads((folder / "parity.json").read_bytes())
    rows = [row | {"needed_db": _decibels(row["tolerance"])} for row in check["rows"]]
    return {
        "check": check,
        "rows": rows,
        "kinds": {kind: own for kind in _KINDS if (own := [row for row in rows if row["kind"] == kind])},
        "most_db": max([1.0, *(max(row["db"] or 0, row["needed_db"]) for row in rows)]),
        "overview": _overview(rows) if rows else None,
    }


def _decibels(relative: float) -> float:
    return min(-20 * math.log10(relative), _EXACT_DB) if relative > 0 else _EXACT_DB


@chart(*WIDE)
def _overview(axes: Axes, rows: list[dict[str, Any]]) -> Legend:
    axes.stairs([row["needed_db"] for row in rows], [k + 0.5 for k in range(len(rows) + 1)], baseline=None, color=GREY)
    legend = []
    for kind, colour in (_KINDS | {"beyond its tolerance": RED}).items():
        shown = [
            (place, row["db"] or 0)
            for place, row in enumerate(rows, 1)
            if (row["kind"] == kind if row["passed"] else colour == RED)
        ]
        if shown:
            axes.plot(*zip(*shown, strict=True), "o", color=colour, markersize=5.5 if len(rows) < 200 else 3)
            legend.append((kind, colour))
    axes.update_datalim([(1, 0)])
    axes.autoscale()
    in_whole_numbers(axes.xaxis)
    axes.set(xlabel="tensor, in the order of execution", ylabel="agreement, dB")
    return [*legend, ("tolerance", GREY)]
