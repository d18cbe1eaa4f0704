"""What the page of a verdict shows."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lockstep.core.trend import are_numbers, positions_of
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
    as_scores,
    chart,
    in_percent,
    label,
)
from lockstep.report.history import Curve, Curves, curves_of, learning_curves, smoothed
from lockstep.report.numerals import number
from lockstep.report.ranking import Entry, Setting, readings_of
from lockstep.runs.folder import PAGE

_COLOURS = {"same": GREEN, "better": BLUE, "worse": RED, "undecided": ORANGE}
_ROW, _LABELS = 0.42, 1.6  # inches: the height of a candidate, and the width of the names


def contents(folder: Path, entries: Sequence[Entry], overrides: Sequence[str]) -> dict[str, Any]:
    """Under `verdict.across`, the curves are those of the last value."""
    report = verdict_text.read_verdict(folder)
    groups = verdict_text.groups(report)
    name_of = partial(verdict_text.name_of, report)
    sides = [side for baseline, candidates in groups for side in (baseline, *candidates) if side["jobs"]]
    settings = {name_of(side): Setting({}, [entries[job] for job in side["jobs"]]) for side in sides}
    baseline, candidates = groups[-1]
    curves = {
        name_of(side): curves_of(folder, [entries[job] for job in side["jobs"]]) for side in (baseline, *candidates)
    }
    first, *others = curves
    pairs = {name: gaps for name in others if (gaps := _paired_gaps(curves[first], curves[name]))}
    draw_pairs = chart(*(HALF if len(pairs) > 1 else WIDE))(_gap_over_time)
    measured = [each for each in report["candidates"] if each["gap"] is not None]
    draw_intervals = chart(WIDE[0], 0.9 + _ROW * len(measured))(_intervals)
    tunings = {
        f"{report['across']}={verdict_text.value_of(own['at'])}" if "at" in own else "Each side": [own, *candidates]
        for own, candidates in groups
        if any(side.get("trials") for side in (own, *candidates))
    }
    draw_tuning = chart(*(HALF if len(tunings) > 1 else WIDE))(_tuning)
    return {
        "report": report,
        "text": verdict_text,
        "arguments": overrides,
        "settings": settings,
        "readings": readings_of(entries),
        "intervals": draw_intervals(measured, report) if measured and not report["across"] else None,
        "across": _across(measured, report) if measured and report["across"] else None,
        "tunings": {title: draw_tuning(sides, report) for title, sides in tunings.items()},
        "curves": learning_curves(dict(list(curves.items())[: len(PALETTE)])),
        "without_curves": list(curves)[len(PALETTE) :],
        "pairs": {name: draw_pairs(gaps, report["margin"]) for name, gaps in pairs.items()},
        "pages": {entry.job for entry in entries if (folder / entry.folder / PAGE).exists()},
    }


def _lay_out(axes: Axes, key: str, values: Sequence[Any]) -> list[float]:
    """Put a tick at each value of a key, as evenly as a trend sees them. Gives their places."""
    is_numeric, places = are_numbers(values), positions_of(values)
    axes.set_xticks(places, [number(each) if is_numeric else label(verdict_text.value_of(each)) for each in values])
    axes.set_xlabel(label(key, 60))
    axes.margins(x=0.08)
    return places


@chart(WIDE[0], 3.8)
def _across(axes: Axes, candidates: Sequence[Mapping[str, Any]], report: dict[str, Any]) -> Legend:
    values = [each["at"] for each in report["baselines"]]
    places = _lay_out(axes, report["across"], values)
    axes.use_sticky_edges = False
    axes.axhspan(-report["margin"], report["margin"], color=GREY, alpha=0.18, linewidth=0)
    colours = dict(zip(dict.fromkeys(each["overrides"][0] for each in candidates), cycle(PALETTE)))
    for index, (name, colour) in enumerate(colours.items()):
        own = [each for each in candidates if each["overrides"][0] == name]
        apart = 0.012 * np.ptp(places) * (index - (len(colours) - 1) / 2)
        x = [places[values.index(each["at"])] + apart for each in own]
        axes.vlines(x, *np.array([each["interval"] for each in own], float).T, color=colour, linewidth=2, alpha=0.6)
        axes.plot(x, [each["gap"] for each in own], "o-", color=colour, markersize=7)
        axes.plot(x, np.array([each["gap_unquantized"] for each in own], float), "o:", color=colour, linewidth=1.2)
    axes.set_ylabel(f"gap in {verdict_text.score_of(report)}")
    in_percent(axes.yaxis)
    return list(colours.items())


def _tuning(axes: Axes, sides: Sequence[Mapping[str, Any]], report: dict[str, Any]) -> Legend:
    values = [trial["value"] for trial in max((side["trials"] for side in sides), key=len)]
    places = _lay_out(axes, report["tune"], values)
    legend = list(zip((side["overrides"][0] for side in sides), cycle(PALETTE)))
    for side, (_, colour) in zip(sides, legend, strict=True):
        x = [places[values.index(trial["value"])] for trial in side["trials"]]
        scores = np.array([trial["score"] for trial in side["trials"]], float)
        chosen = [at for at, trial in enumerate(side["trials"]) if "tuned" in side and trial["value"] == side["tuned"]]
        axes.plot(x, scores, "o-", color=colour)
        axes.plot(x, scores, "o", color=colour, markersize=10, markevery=chosen)
    as_scores(axes, report["metric"], [trial["score"] or np.nan for side in sides for trial in side["trials"]])
    return legend


def _intervals(axes: Axes, candidates: Sequence[Mapping[str, Any]], report: dict[str, Any]) -> Legend:
    margin = report["margin"]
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
        if each["gap_unquantized"] is not None:
            axes.plot(each["gap_unquantized"], row, "D", color=INK, markersize=5)
    axes.set_yticks(range(len(candidates)), [label(each["overrides"][0].partition("=")[2]) for each in candidates])
    axes.set(
        ylim=(len(candidates) - 0.4, -0.6), xlabel=f"gap in {verdict_text.score_of(report)}; to the right is worse"
    )
    axes.grid(False, axis="y")
    in_percent(axes.xaxis)
    outcomes = {each["outcome"] for each in candidates}
    legend = [(outcome, colour) for outcome, colour in _COLOURS.items() if outcome in outcomes]
    is_rescored = any(each["gap_unquantized"] is not None for each in candidates)
    return [*legend, ("the same weights, scored in the baseline's precision", INK)] if is_rescored else legend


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
