"""What the page of a sweep shows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lockstep.report.canvas import BLUE, GREY, HALF, PALETTE, Legend, chart, in_percent, label, logarithmic_if_wide
from lockstep.report.pages import PAGE
from lockstep.report.ranking import Entry, Setting, ranked, score_names, short

_LINES = 8  # with more settings of the other keys, only the best at each value is drawn as a line
_TICKS = 8
_DOTS = 1000  # with more, they are pixels and not shapes


def contents(folder: Path, entries: Sequence[Entry], metric: str, overrides: Sequence[str]) -> dict[str, Any]:
    settings, names = ranked(entries), score_names(entries)
    scored = [setting for setting in settings if setting.values]
    decisive = f"val/{metric}" if f"val/{metric}" in score_names(settings[0].entries) else f"test/{metric}"
    return {
        "arguments": overrides,
        "entries": entries,
        "settings": settings,
        "best": scored[0] if scored else None,
        "decisive": decisive,
        "names": sorted(names, key=lambda name: name != decisive),
        "charts": {key: _against(key, scored, decisive) for key in settings[0].point or entries[0].point if scored},
        "pages": {entry.job for entry in entries if (folder / str(entry.job) / PAGE).exists()},
        "short": short,
    }


@chart(*HALF)
def _against(axes: Axes, key: str, settings: Sequence[Setting], decisive: str) -> Legend:
    """A dot for each job and, through the means over seeds, a line for each setting of the other keys."""
    entries = sorted((entry for setting in settings for entry in setting.entries), key=lambda entry: entry.job)
    places, ordered = _lay_out(axes, list(dict.fromkeys(entry.point[key] for entry in entries)))
    dots = np.array([(places[e.point[key]], e.value) for e in entries if e.value is not None])
    if decisive.endswith("accuracy"):
        in_percent(axes.yaxis)
    else:
        logarithmic_if_wide(axes, "y", dots[:, 1])
    axes.set(xlabel=label(key, 50), ylabel=decisive.replace("/", " "))

    lines = _lines(key, settings) if key != "seed" else {}
    axes.plot(*dots.T, "o", color=GREY if lines else BLUE, alpha=0.6, rasterized=len(dots) > _DOTS)
    for index, line in enumerate(lines.values()):
        x, values = zip(*sorted((places[s.point[key]], s.values) for s in line), strict=True)
        nudge = 0 if ordered else 0.5 * (index - (len(lines) - 1) / 2) / len(lines)
        means, deviations = [np.mean(v) for v in values], [np.std(v, ddof=1) if v[1:] else np.nan for v in values]
        style = "o-" if ordered else "o"
        axes.errorbar(np.add(x, nudge), means, deviations, fmt=style, color=PALETTE[index], ms=5, elinewidth=1.1)
    return list(zip(lines, PALETTE, strict=False))


def _lines(key: str, settings: Sequence[Setting]) -> Mapping[str, Iterable[Setting]]:
    """`settings` come with the best first."""
    lines: dict[str, list[Setting]] = {}
    for setting in sorted(settings, key=lambda setting: setting.entries[0].job):
        others = " ".join(f"{k.rpartition('.')[2]}={short(value)}" for k, value in setting.point.items() if k != key)
        lines.setdefault(others or "mean over seeds", []).append(setting)
    best = {setting.point[key]: setting for setting in reversed(settings)}
    if len(best) == sum(len(setting.entries) for setting in settings) and (len(lines) > 1 or len(best) > 4 * _TICKS):
        return {}  # every job has a value of its own, as in a search
    return lines if len(lines) <= _LINES else {"the best setting at each value": best.values()}


def _lay_out(axes: Axes, values: Sequence[str]) -> tuple[dict[str, float], bool]:
    """Where each value stands on the x axis, and whether they are numbers."""
    try:
        places = {value: float(value) for value in values}
    except ValueError:
        places = {}
    numeric = bool(places) and all(map(math.isfinite, places.values()))
    if numeric:
        logarithmic_if_wide(axes, "x", list(places.values()), ratio=12)
        gaps = np.diff(np.sort(axes.xaxis.get_transform().transform(list(places.values()))))
        if len(values) <= _TICKS and all(gaps > gaps.sum() / 10):
            axes.set_xticks(list(places.values()), [label(short(value)) for value in values])
        return places, True
    named = values[:: math.ceil(len(values) / (2 * _TICKS))]
    places = {value: float(place) for place, value in enumerate(values)}
    axes.set_xticks([places[value] for value in named], [label(value, 64 // len(named)) for value in named])
    axes.set_xlim(-0.5, len(values) - 0.5)
    return places, False
