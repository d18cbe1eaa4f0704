"""What the page of a sweep shows."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lockstep.report.canvas import BLUE, GREY, HALF, PALETTE, WIDE, Legend, as_scores, chart, label, logarithmic_if_wide
from lockstep.report.history import curves_of, learning_curves
from lockstep.report.numerals import fraction
from lockstep.report.ranking import (
    Entry,
    Pairing,
    Setting,
    any_stopped,
    coverage_caveats,
    ranked,
    readings_of,
    score_names,
    short,
)
from lockstep.runs.folder import PAGE

_LINES = 8  # with more settings of the other keys, only the best at each value is drawn as a line
_TICKS = 8
_LETTERS = 54  # that fit under an axis in one row
_DOTS = 1000  # with more, they are pixels and not shapes
_COLOURED = 5
_MOST_LINES = 500


def contents(folder: Path, entries: Sequence[Entry], overrides: Sequence[str]) -> dict[str, Any]:
    settings = ranked(entries)
    names = score_names(entries)
    scored = [setting for setting in settings if setting.values]
    first = min(entries, key=lambda entry: entry.badness)
    decisive = first.decisive
    keys = settings[0].point or entries[0].point
    draw = chart(*(HALF if len(keys) > 1 else WIDE))(_against)
    curves = {_name(s.point): curves_of(folder, s.entries) for s in scored[:_LINES]}
    stopped = any_stopped(entries)
    common, comparable = _at_a_common_rung(scored) if stopped else (None, scored)
    return {
        "arguments": overrides,
        "entries": entries,
        "settings": settings,
        "scored": scored,
        "best": scored[0] if scored and (first.is_ranked or len(settings) == 1) else None,
        "is_ranked": first.is_ranked,
        "not_ranked": first.why_not_ranked,
        "decisive": decisive,
        "names": sorted(names, key=lambda name: name != decisive),
        "charts": {key: draw(key, comparable, decisive) for key in keys if comparable},
        "common_rung": common,
        "stopped": stopped,
        "rungs": _rungs_chart(scored, decisive) if stopped else None,
        "curves": learning_curves(curves),
        "most_curves": _LINES,
        "pairing": Pairing.of(settings),
        "readings": readings_of(entries),
        "caveats": coverage_caveats(entries),
        "pages": {entry.job for entry in entries if (folder / entry.folder / PAGE).exists()},
        "short": short,
    }


def _name(point: Mapping[str, str]) -> str:
    """For a legend. Keys are cut to their last part where that keeps them apart."""
    ends = [key.rpartition(".")[2] for key in point]
    keys = ends if len(set(ends)) == len(ends) else list(point)
    return " ".join(f"{k}={short(v)}" for k, v in zip(keys, point.values(), strict=True)) or "mean over seeds"


def _against(axes: Axes, key: str, settings: Sequence[Setting], decisive: str) -> Legend:
    """A dot for each job and, through the means over seeds, a line for each setting of the other keys."""
    entries = sorted((entry for setting in settings for entry in setting.entries), key=lambda entry: entry.job)
    places, ordered = _lay_out(axes, list(dict.fromkeys(entry.point[key] for entry in entries)))
    lines = _lines(key, settings) if key != "seed" else {}
    nudges: dict[int, float] = {}  # by job: categories have room for the lines side by side
    for index, line in enumerate(lines.values()):
        nudge = 0 if ordered else 0.6 * (index - (len(lines) - 1) / 2) / len(lines)
        nudges |= {entry.job: nudge for setting in line for entry in setting.entries}
        x, values = zip(*sorted((places[s.point[key]] + nudge, s.values) for s in line), strict=True)
        means = [np.mean(v) for v in values]
        deviations = [np.std(v, ddof=1) if v[1:] else np.nan for v in values]
        axes.plot(x, means, "o-" if ordered else "o", color=PALETTE[index], markersize=6)
        axes.errorbar(x, means, deviations, fmt="none", color=PALETTE[index], capsize=4, mew=1.1, lw=1.1)

    dots = np.array([(places[e.point[key]] + nudges.get(e.job, 0), e.value) for e in entries if e.value is not None])
    axes.plot(*dots.T, "o", color=GREY if lines else BLUE, alpha=0.55, zorder=1, rasterized=len(dots) > _DOTS)
    axes.set_ylabel(decisive.replace("/", " ").replace("_", " "))
    as_scores(axes, decisive, dots[:, 1])
    return list(zip(lines, PALETTE, strict=False))


def _lines(key: str, settings: Sequence[Setting]) -> Mapping[str, Iterable[Setting]]:
    """`settings` come with the best first."""
    lines: dict[str, list[Setting]] = {}
    for setting in sorted(settings, key=lambda setting: setting.entries[0].job):
        lines.setdefault(_name({k: value for k, value in setting.point.items() if k != key}), []).append(setting)
    best = {setting.point[key]: setting for setting in reversed(settings)}
    if len(best) == sum(len(setting.entries) for setting in settings) and (len(lines) > 1 or len(best) > 4 * _TICKS):
        return {}  # every job has a value of its own, as in a search
    if len(lines) <= _LINES:
        return lines
    return {"the best setting at each value": best.values()} if settings[0].entries[0].is_ranked else {}


def _lay_out(axes: Axes, values: Sequence[str]) -> tuple[dict[str, float], bool]:
    """Where each value stands on the x axis, and whether they are numbers."""
    with suppress(ValueError):
        numbers = np.asarray_chkfinite([float(value) for value in values])
        if np.median(numbers) < 0.4 * numbers.max():  # they crowd at the low end
            logarithmic_if_wide(axes, "x", numbers, ratio=5)
        gaps = np.diff(np.sort(axes.xaxis.get_transform().transform(numbers)))
        if len(values) <= _TICKS and all(gaps > gaps.sum() / 10):
            axes.set_xticks(numbers, [label(short(value)) for value in values])
        return dict(zip(values, numbers.tolist(), strict=True)), True
    named = range(0, len(values), math.ceil(len(values) / (2 * _TICKS)))
    rows = 1 if len(named) * max(map(len, values)) <= _LETTERS else 2
    labels = ["\n" * (k % rows) + label(values[place], rows * _LETTERS // len(named)) for k, place in enumerate(named)]
    axes.set_xticks(named, labels)
    axes.set_xlim(-0.5, len(values) - 0.5)
    return {value: place for place, value in enumerate(values)}, False


def _at_a_common_rung(settings: Sequence[Setting]) -> tuple[float | None, list[Setting]]:
    """The rung that most jobs have, and the settings with their values there. Their last ones do not compare."""
    jobs = Counter(share for setting in settings for entry in setting.entries for share in entry.rungs)
    share = max(jobs, key=jobs.__getitem__, default=0)
    then = [Setting(s.point, [replace(entry, value=entry.rungs.get(share)) for entry in s.entries]) for s in settings]
    return share or None, [setting for setting in then if setting.values]


@chart(*WIDE)
def _rungs_chart(axes: Axes, settings: Sequence[Setting], decisive: str) -> Legend:
    lines = list(map(_means, settings[:_MOST_LINES]))
    shares = sorted({share for line in lines for share in line})
    for rank, line in reversed(list(enumerate(lines))):
        colour, width = (PALETTE[rank], 1.8) if rank < _COLOURED else (GREY, 0.8)
        axes.plot(list(map(shares.index, line)), list(line.values()), "o-", color=colour, lw=width, markevery=[-1])
    counts = [sum(share in line for line in lines) for share in shares]
    ticks = [f"{fraction(share) if share < 1 else 'end'} ({n})" for share, n in zip(shares, counts, strict=True)]
    axes.set_xticks(range(len(shares)), ticks)
    axes.set_xlabel("share of the length (settings)")
    axes.set_ylabel(decisive.replace("/", " "))
    as_scores(axes, decisive, [value for line in lines for value in line.values()])
    return [(_name(setting.point), colour) for setting, colour in zip(settings, PALETTE[:_COLOURED], strict=False)]


def _means(setting: Setting) -> dict[float, float]:
    """Over its seeds, by share of the length."""
    jobs = [entry.rungs | {entry.length_share: entry.value} for entry in setting.entries if entry.value is not None]
    shares = sorted({share for job in jobs for share in job})
    return {share: fmean(job[share] for job in jobs if share in job) for share in shares}
