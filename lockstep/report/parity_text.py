"""A parity check as lines of text, from what parity.json holds."""

import math
from typing import Any

from lockstep.report.numerals import coverage

_ROWS = 12
_LAYERS = 8
CHECKS = {
    "error": "against fp32",
    "scale": "scale against fp32",
    "recipe": "against the plain recipe",
    "matmul": "on random operands",
    "rounding": "not quantised",
}


def parity_lines(check: dict[str, Any]) -> list[str]:
    """The converted layers, the tensors over or nearest to their tolerance, the notes, and the conclusion."""
    return [*_layer_lines(check), *_tensor_lines(check["rows"]), "", *check["notes"], check["verdict"]]


def noisiest_first(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By the error in the output, which is the layer's own."""
    return sorted(layers, key=lambda layer: math.inf if layer["output_db"] is None else layer["output_db"])


def _layer_lines(check: dict[str, Any]) -> list[str]:
    if not check["precision"]:
        return []
    layers = noisiest_first(check["layers"])
    width = max((len(layer["name"]) for layer in layers[:_LAYERS]), default=0)
    lines = [
        "The noisiest converted layers, which precision.exclude or precision.rules can keep in more bits:",
        f"{'':{width}} {'output dB':>10} {'gradient dB':>12} {'gradient scale':>15}",
    ]
    for layer in layers[:_LAYERS]:
        output, gradient = ("" if layer[key] is None else f"{layer[key]:.1f}" for key in ("output_db", "gradient_db"))
        scale = "" if layer["gradient_scale"] is None else f"{layer['gradient_scale']:.3f}"
        lines.append(f"{layer['name']:{width}} {output:>10} {gradient:>12} {scale:>15}")
    if len(layers) > _LAYERS:
        lines.append(f"and {len(layers) - _LAYERS} quieter ones")
    return [*lines, f"Coverage: {check['precision']['warning'] or coverage(check['precision'])}", ""]


def _tensor_lines(all_rows: list[dict[str, Any]]) -> list[str]:
    def number(row: dict[str, Any], key: str) -> float:
        return (-math.inf if key == "db" else math.inf) if row[key] is None else row[key]

    rows = sorted(all_rows, key=lambda row: (row["passed"], -number(row, "relative") / (row["tolerance"] or 1e-300)))
    width = max(len(row["name"]) for row in rows[:_ROWS])
    lines = [f"{'':8} {'':{width}} {'step':>5} {'largest':>9} {'relative':>9} {'dB':>6} {'tolerance':>9}"]
    for row in rows[:_ROWS]:
        errors = f"{number(row, 'largest'):9.2e} {number(row, 'relative'):9.2e} {number(row, 'db'):6.1f}"
        marks = ([] if row["passed"] else ["FAILS"]) + ([] if row["check"] == "error" else [CHECKS[row["check"]]])
        line = f"{row['kind']:8} {row['name']:{width}} {row['step']:5} {errors} {row['tolerance']:9.3g}"
        lines.append("  ".join([line, *marks]))
    if len(rows) > _ROWS:
        lines.append(f"and {len(rows) - _ROWS} more checks")
    return lines
