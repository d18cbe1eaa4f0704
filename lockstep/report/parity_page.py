"""What the page of a parity check shows."""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MultipleLocator

from lockstep.migration.configs import upgrade_parity
from lockstep.report.canvas import BLUE, GREEN, RED, WIDE, Chart, Legend, chart, label
from lockstep.report.numerals import EXACT_DB, decibels
from lockstep.report.parity_text import CHECKS, noisiest_first

_KINDS = ("output", "loss", "gradient", "buffer", "update")
_LOW_PRECISION_DB = (10.0, 45.0)  # where the errors of 4 and 8 bits lie
_CHARTED = 48  # layers
_ROW, _NAMES, _MARGINS = 0.2, 2.6, 0.7  # inches in the chart


def contents(folder: Path) -> dict[str, Any]:
    check = upgrade_parity(json.loads((folder / "parity.json").read_bytes()))
    rows = [row | {"needed_db": decibels(row["tolerance"])} for row in check["rows"]]
    tables = [
        {"kind": kind, "check": name, "words": words, "rows": own, "most_db": _most_db(own)}
        for name, words in CHECKS.items()
        for kind in _KINDS
        if (own := [row for row in rows if (row["kind"], row["check"]) == (kind, name)])
    ]
    layers = check["layers"] or _layers_with_weights(rows)
    failed = {name for row in rows if not row["passed"] for name in (row["name"], row["name"].rpartition(".")[0])}
    return {
        "check": check,
        "tensors": len({(row["kind"], row["name"]) for row in rows}),
        "tables": sorted(tables, key=lambda table: all(row["passed"] for row in table["rows"])),
        "tiles": [_tile(table, rows) for table in tables if table["check"] == "error"],
        "layers": noisiest_first(check["layers"]),
        "overview": _overview(layers, failed, bool(check["layers"])) if layers else None,
    }


def _tile(table: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A tensor is within tolerance if it is in every check."""
    failed = {row["name"] for row in rows if row["kind"] == table["kind"] and not row["passed"]}
    return table | {"within": sum(row["name"] not in failed for row in table["rows"])}


def _most_db(rows: list[dict[str, Any]]) -> float:
    """The length of a table's bars, which a few exact tensors must not set."""
    needed = max(row["needed_db"] for row in rows)
    return max(_LOW_PRECISION_DB[1], 2 * needed)


def _layers_with_weights(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where none is converted. Each has the agreement of its output, and that of its worst gradient."""
    errors = [row for row in rows if row["check"] == "error"]
    outputs = {row["name"]: row["db"] or 0 for row in errors if row["kind"] == "output"}
    gradients: dict[str, float] = {}
    for row in reversed([row for row in errors if row["kind"] == "gradient"]):
        name = row["name"].rpartition(".")[0] or row["name"]
        gradients[name] = min(gradients.get(name, EXACT_DB), row["db"] or 0)
    return [{"name": name, "output_db": outputs.get(name), "gradient_db": db} for name, db in gradients.items()]


def _overview(layers: list[dict[str, Any]], failed: set[str], converted: bool) -> Chart:
    """Of many layers, those that fail and the noisiest."""
    worst = sorted(noisiest_first(layers), key=lambda layer: layer["name"] not in failed)[:_CHARTED]
    shown = [layer for layer in layers if layer in worst]
    height = _MARGINS + _ROW * (len(shown) + 1)
    return chart(WIDE[0], height)(_draw)(shown, failed, converted)


def _draw(axes: Axes, layers: list[dict[str, Any]], failed: set[str], converted: bool) -> Legend:
    box = axes.get_position()
    left = _NAMES / WIDE[0]
    axes.set_position((left, box.y0, box.x1 - left, box.height))
    series = {"output": ("output_db", BLUE), "weights' gradient": ("gradient_db", GREEN)}
    values = [layer[key] for layer in layers for key, _ in series.values() if layer[key] is not None]
    inexact = [value for value in values if value < EXACT_DB] or [EXACT_DB]
    low = min(_LOW_PRECISION_DB[0], min(inexact) - 2) if converted else min(inexact) - 10
    high = _LOW_PRECISION_DB[1] if converted else max(inexact) + 10
    for key, colour in series.values():
        points = [(layer[key], place) for place, layer in enumerate(layers) if layer[key] is not None]
        for marker, beyond in (("o", False), (">", True)):
            if own := [(min(db, high), place) for db, place in points if (db > high) == beyond]:
                axes.plot(*zip(*own, strict=True), marker, color=colour, markersize=6, clip_on=False)
    axes.set_yticks(range(len(layers)), [label(layer["name"] or "the model", 38) for layer in layers])
    for text, layer in zip(axes.get_yticklabels(), layers, strict=True):
        if layer["name"] in failed:
            text.set(color=RED, fontweight="bold")
    if converted:
        axes.xaxis.set_major_locator(MultipleLocator(5))
    axes.set(xlim=(low, high), ylim=(len(layers) - 0.4, -0.6), xlabel="agreement with fp32, dB")
    legend = [(name, colour) for name, (_, colour) in series.items()]
    return [*legend, ("beyond a tolerance", RED)] if any(layer["name"] in failed for layer in layers) else legend
