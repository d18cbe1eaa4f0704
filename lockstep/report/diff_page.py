"""What the page of a diff shows."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # one tensor in one step

_KINDS = ("weights", "input", "output", "gradient", "hyperparameter", "update", "buffer", "ranks")  # by cause
_OF_MODULES = ("input", "output")  # the other kinds name a tensor
_DECADES = 3  # on either side of a tolerance, over which a cell's shade changes


def contents(folder: Path) -> dict[str, Any]:
    diff = json.loads((folder / "diff.json").read_bytes())
    rows = [row | {"excess": _excess(row), "is_first": row == diff["first"]} for row in diff["compared"]]
    several = len({row["model"] for row in rows if row["kind"] == "gradient"}) > 1
    by_kind = {kind: own for kind in _KINDS if (own := [row for row in rows if row["kind"] == kind])}
    first_step = diff["first"] and diff["first"]["step"]
    return {
        "diff": diff,
        "status": {True: "same", False: "different", None: "undecided"}[diff["same"]],
        "several": several,
        "tiles": {kind: _tile(by_kind[kind]) for kind in ("output", "gradient", "update", "buffer") if kind in by_kind},
        "columns": {kind: sorted({row["step"] for row in own}) for kind, own in by_kind.items()},
        "layers": _layers(rows),
        "differences": [row for row in rows if row["excess"] > 1 and row["step"] == first_step],
    }


def _excess(row: Row) -> float:
    """The error over its tolerance. A difference that has no size, such as a missing gradient, is infinite."""
    error, tolerance = row["error"], row["tolerance"]
    if error is None or (error and not tolerance):
        return math.inf
    return error and error / (tolerance or math.inf)


def _tile(rows: list[Row]) -> dict[str, Any]:
    tensors = {(row["model"], row["name"]) for row in rows}
    differing = {(row["model"], row["name"]) for row in rows if row["excess"] > 1}
    errors = [row["error"] for row in rows if row["error"] is not None]
    return {"worst": max(errors, default=None), "within": len(tensors - differing), "count": len(tensors)}


def _layers(rows: list[Row]) -> dict[tuple[str, str], dict[tuple[str, int], Row]]:
    """By model and layer, in the order of the forward pass: the worst tensor of each kind and step."""
    layers: dict[tuple[str, str], dict[tuple[str, int], Row]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["kind"] not in _OF_MODULES):
        layer = row["name"] if row["kind"] in _OF_MODULES else row["name"].rpartition(".")[0] or row["model"]
        cells, column = layers[row["model"], layer], (row["kind"], row["step"])
        worst = max(cells.get(column, row), row, key=lambda own: (own["is_first"], own["excess"]))
        cells[column] = worst | {"shade": _shade(worst["excess"])}
    return layers


def _shade(excess: float) -> float:
    """Blue deepens as an error nears its tolerance, and red as it leaves that behind."""
    decades = math.log10(excess) / _DECADES if excess else -1.0
    return 0.3 + 0.4 * min(decades, 1) if excess > 1 else 0.5 * max(1 + decades, 0)
