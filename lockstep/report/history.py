"""Learning curves: those in a metrics.jsonl, however long it is, and their means over the seeds of a setting."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from lockstep.report.canvas import (
    HALF,
    PALETTE,
    WIDE,
    Array,
    Chart,
    Legend,
    chart,
    in_whole_numbers,
    logarithmic_if_wide,
)
from lockstep.report.ranking import Entry

_ROWS = 400  # between this many and twice as many are parsed, of the training rows and of the evaluations
_LOSS = re.compile(rb'\{"step": (\d+),.*?"train/loss": (-?\d[\d.e+-]*)[,}]')


class Curve(NamedTuple):
    """The finite values of a metric. There is at least one."""

    steps: Array
    values: Array


def read_curves(path: Path) -> dict[str, Curve]:
    """The training loss is whole, so that no spike is lost. Other curves may be thinned, and keep both their ends."""
    losses = []
    training = _Thinned()
    evaluations = _Thinned()
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            if loss := _LOSS.match(line):
                losses.append((int(loss[1]), float(loss[2])))
                training.add(line)
            if not loss or b'"test/loss"' in line:
                evaluations.add(line)

    points: dict[str, dict[int, float]] = defaultdict(dict)
    for line in training.lines() + evaluations.lines():
        with suppress(ValueError):  # a kill cut it short
            row = json.loads(line)
            for name, value in row.items():
                if value is not None:
                    points[name][row["step"]] = value
    points["train/loss"].update(losses)
    return {name: Curve(*np.array(sorted(own.items()), float).T) for name, own in points.items() if own}


class _Thinned:
    """Evenly spaced lines of a stream whose length is not known, and its last."""

    def __init__(self) -> None:
        self._kept: list[bytes] = []
        self._last = b""
        self._seen = 0
        self._stride = 1

    def add(self, line: bytes) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(line)
            if len(self._kept) > 2 * _ROWS:
                self._kept = self._kept[::2]
                self._stride = 2 * self._stride
        self._last = line
        self._seen = self._seen + 1

    def lines(self) -> list[bytes]:
        return [*self._kept, self._last]


Curves = dict[str, Curve]  # one job's, by metric

_POINTS = 100
_MOST_SEEDS = 32  # whose files are read, of each setting
_TITLES = {"train/loss": "Training loss", "val/loss": "Validation loss", "test/loss": "Test loss"}


def curves_of(folder: Path, jobs: Sequence[Entry]) -> list[Curves]:
    return [read_curves(folder / job.folder / "metrics.jsonl") for job in jobs[:_MOST_SEEDS]]


def learning_curves(settings: Mapping[str, Sequence[Curves]]) -> dict[str, Chart]:
    """A chart of the training loss and one of the held-out loss, as far as they were logged more than once."""
    means = {metric: {name: _mean(jobs, metric) for name, jobs in settings.items()} for metric in _TITLES}
    shown = [metric for metric, own in means.items() if any(curve and len(curve.steps) > 1 for curve in own.values())]
    draw = chart(*(HALF if len(shown) > 1 else WIDE))(_lines)
    return {_TITLES[metric]: draw(means[metric]) for metric in shown[:2]}


def smoothed(values: Array) -> Array:
    """At most `_POINTS` along the last axis, each the mean of a stretch."""
    stretches = np.array_split(values, min(_POINTS, values.shape[-1]), axis=-1)
    return np.stack([stretch.mean(-1) for stretch in stretches], -1)


def _mean(jobs: Sequence[Curves], metric: str) -> Curve | None:
    """Over the jobs that got furthest, so that one that diverged puts no jump in the line."""
    curves = [own[metric] for own in jobs if metric in own]
    if not curves:
        return None
    steps = max((curve.steps for curve in curves), key=lambda steps: steps[-1])
    rows = [np.interp(steps, *curve) for curve in curves if curve.steps[-1] == steps[-1]]
    return Curve(smoothed(steps), smoothed(np.mean(rows, 0)))


def _lines(axes: Axes, means: Mapping[str, Curve | None]) -> Legend:
    drawn = [(name, curve, colour) for (name, curve), colour in zip(means.items(), PALETTE, strict=False) if curve]
    for _, curve, colour in drawn:
        axes.plot(*curve, color=colour, marker="o" if len(curve.steps) <= 25 else "")
    logarithmic_if_wide(axes, "y", np.concatenate([curve.values for _, curve, _ in drawn]))
    in_whole_numbers(axes.xaxis)
    axes.set_xlabel("step")
    axes.set_xlim(left=0)
    return [(name, colour) for name, _, colour in drawn]
