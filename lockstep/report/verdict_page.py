"""What the page of a verdict shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lockstep.report import verdict_text
from lockstep.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    HALF,
    INK,
    ORANGE,
    PALETTE,
    RED,
    WIDE,
    Legend,
    chart,
    in_percent,
    label,
)
from lockstep.report.history import Curve, Curves, curves_of, learning_curves, smoothed
from lockstep.report.ranking import Entry, Setting, readings_of
from lockstep.runs.folder import PAGE

_COLOURS = {"same": GREEN, "better": BLUE, "worse": RED, "undecided": ORANGE}
_ROW, _LABELS = 0.42, 1.6  # inches: the height of a candidate, and the width of the names


def contents(folder: Path, entries: Sequence[Entry], overrides: Sequence[str]) -> dict[str, Any]:
    report = verdict_text.read_verdict(folder)
    baseline = report["baseline"]
    candidates = report["candidates"]
    sides = {side["overrides"][0]: side for side in (baseline, *candidates)}
    settings = {name: Setting({}, [entries[job] for job in side["jobs"]]) for name, side in sides.items()}
    curves = {name: curves_of(folder, setting.entries) for name, setting in settings.items()}
    first, *others = curves
    pairs = {name: gaps for name in others if (gaps := _paired_gaps(curves[first], curves[name]))}
    draw_pairs = chart(*(HALF if len(pairs) > 1 else WIDE))(_gap_over_time)
    measured = [each for each in candidates if each["gap"] is not None]
    draw_intervals = chart(WIDE[0], 0.9 + _ROW * len(measured))(_intervals)
    return {
        "report": report,
        "text": verdict_text,
        "arguments": overrides,
        "settings": settings,
        "readings": readings_of(entries),
        "intervals": draw_intervals(measured, report["margin"]) if measured else None,
        "curves": learning_curves(dict(list(curves.items())[: len(PALETTE)])),
        "pairs": {name: draw_pairs(gaps, report["margin"]) for name, gaps in pairs.items()},
        "pages": {entry.job for entry in entries if (folder / entry.folder / PAGE).exists()},
    }


def _intervals(axes: Axes, candidates: Sequence[Mapping[str, Any]], margin: float) -> Legend:
    box = axes.get_position()
    axes.set_position((_LABELS / WIDE[0], box.y0, box.x1 - _LABELS / WIDE[0], box.height))
    axes.use_sticky_edges = False
    axes.axvspan(-margin, margin, color=GREY, alpha=0.18, linewidth=0)
    axes.axvline(0, color=GREY, linewidth=1)
    for row, each in enumerate(candidates):
        colour = _COLOURS[each["outcome"]]
        axes.plot(each["gaps"], [row + 0.25] * len(each["gaps"]), "o", color=INK, alpha=0.35)
        axes.plot(each["interval"], [row, row], color=colour, linewidth=3, solid_capstyle="butt")
        axes.plot(each["gap"], row, "o", color=colour, markersize=9)
    axes.set_yticks(range(len(candidates)), [label(each["overrides"][0].partition("=")[2]) for each in candidates])
    axes.set(ylim=(len(candidates) - 0.4, -0.6), xlabel="gap in test loss; to the right is worse")
    axes.grid(False, axis="y")
    in_percent(axes.xaxis)
    outcomes = {each["outcome"] for each in candidates}
    return [(outcome, colour) for outcome, colour in _COLOURS.items() if outcome in outcomes]


def _paired_gaps(baseline: Sequence[Curves], candidate: Sequence[Curves]) -> Curve | None:
    """The gap in training loss, with a row for each seed, by the share of the run: another batch size has other steps.

    It is a share of the baseline's mean over the seeds, since one batch's loss can be next to 0.
    """
    pairs = [
        (ours["train/loss"], theirs["train/loss"])
        for ours, theirs in zip(baseline, candidate, strict=False)
        if {"train/loss", "test/loss"} <= ours.keys() & theirs.keys()
    ]
    if not pairs:
        return None
    lengths = np.max([[curve.steps[-1] for curve in pair] for pair in pairs], 0)
    whole = [pair for pair in pairs if [curve.steps[-1] for curve in pair] == lengths.tolist()]
    if not whole:
        return None
    start = max(curve.steps[0] / curve.steps[-1] for curve in whole[0])
    shares = whole[0][0].steps / lengths[0]
    shares = shares[shares >= start]
    if len(shares) < 2:
        return None
    losses = np.array([[np.interp(shares, c.steps / c.steps[-1], c.values) for c in pair] for pair in whole])
    ours, theirs = smoothed(losses).swapaxes(0, 1)
    scale = np.abs(ours).mean(0)
    return Curve(smoothed(shares), (theirs - ours) / np.where(scale > 0, scale, np.nan))


def _gap_over_time(axes: Axes, gaps: Curve, margin: float) -> Legend:
    axes.use_sticky_edges = False
    axes.axhspan(-margin, margin, color=GREY, alpha=0.18, linewidth=0)
    axes.plot(gaps.steps, gaps.values.T, color=BLUE, alpha=0.25, linewidth=0.8)
    axes.plot(gaps.steps, gaps.values.mean(0), color=BLUE, linewidth=2)
    axes.set(xlim=(0, 1.01), xlabel="of the run")
    in_percent(axes.xaxis)
    in_percent(axes.yaxis)
    return []
