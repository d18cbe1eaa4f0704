"""A sweep's settings in order of merit, and their paired differences, for its printed table and its page."""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.report.numerals import number, percent
from lockstep.report.tables import show
from lockstep.report.verdict_text import with_interval

SPLITS = ("val", "out_of_fold", "out_of_bag", "test")  # a sweep ranks by the first that it has, and never by the last
SCORES = [f"{split}/{key}" for split in SPLITS for key in ("custom", "auc", "f1", "accuracy", "rmse", "loss")]
COVERAGE = "precision.coverage"


class Reading(NamedTuple):
    title: str
    show: Callable[[float], str]


# What a job's summary has besides its scores, by its path there.
READINGS = {
    COVERAGE: Reading("coverage", lambda share: percent(share, 1)),
    "train_seconds": Reading("time", lambda seconds: f"{number(float(seconds), 3)} s"),
    "peak_memory_bytes": Reading("memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


@dataclass(frozen=True)
class Entry:
    job: int
    folder: str  # within the sweep's
    point: dict[str, str]  # the swept keys and their values here
    status: str
    error: str | None
    steps: int | None
    scores: dict[str, float]  # those of SCORES that it has
    decisive: str  # the name of the score by which the jobs are compared
    value: float | None  # that score
    cost: float  # the value, turned so that less is better; 0 for any test score
    readings: dict[str, float]  # those of READINGS that it has
    coverage_warning: str | None
    length_share: float  # below 1 if a search has stopped it at a rung
    rungs: dict[float, float]  # its value at each rung that it reached, by share of the length
    is_script: bool = False

    @property
    def why_not_ranked(self) -> str:
        fix = "" if self.is_script else " To rank them, add data.val_fraction=0.1."
        return f"The settings are in the order given, since the best of several test scores is too good.{fix}"

    @property
    def is_ranked(self) -> bool:
        return not self.decisive.startswith("test/")

    @property
    def badness(self) -> tuple[bool, float, float]:
        return self.value is None, -self.length_share, self.cost


@dataclass(frozen=True)
class Setting:
    """The jobs that differ only in their seed."""

    point: dict[str, str]
    entries: list[Entry]

    @property
    def values(self) -> list[float]:
        return [entry.value for entry in self.entries if entry.value is not None]

    @property
    def badness(self) -> tuple[float, float, float]:
        """A setting that failed for some seeds ranks below every one that did not. Next counts how far it got."""
        costs = [entry.cost for entry in self.entries if entry.value is not None]
        share = min(entry.length_share for entry in self.entries)
        return 1 - len(costs) / len(self.entries), -share, statistics.fmean(costs) if costs else math.inf

    def steps(self) -> str:
        return show("count", max(entry.steps or 0 for entry in self.entries))

    def spread(self, name: str) -> str:
        """The mean and standard deviation of a score."""
        key = name.partition("/")[2]
        values = [entry.scores[name] for entry in self.entries if name in entry.scores]
        if len(values) < 2:
            return show(key, values[0] if values else None)
        return show(key, {"mean": statistics.fmean(values), "std": statistics.stdev(values)})

    def reading(self, name: str) -> str:
        """The median, which a job that shared the machine with other work does not move."""
        values = [entry.readings[name] for entry in self.entries if name in entry.readings]
        return READINGS[name].show(statistics.median(values)) if values else "-"


def ranked(entries: Iterable[Entry]) -> list[Setting]:
    settings: dict[tuple[str, ...], Setting] = {}
    for entry in entries:
        point = {key: value for key, value in entry.point.items() if key != "seed"}
        settings.setdefault(tuple(point.values()), Setting(point, [])).entries.append(entry)
    return sorted(settings.values(), key=lambda setting: setting.badness)


def any_stopped(entries: Iterable[Entry]) -> bool:
    return any(entry.length_share < 1 for entry in entries)


def score_names(entries: Sequence[Entry]) -> list[str]:
    """The scores that any job has."""
    return [name for name in SCORES if any(name in entry.scores for entry in entries)]


def readings_of(entries: Sequence[Entry]) -> dict[str, Reading]:
    """Those that any job has."""
    return {name: own for name, own in READINGS.items() if any(name in entry.readings for entry in entries)}


def coverage_caveats(entries: Sequence[Entry]) -> list[str]:
    """The warning of the first job whose low precision missed much of its model."""
    low = [entry for entry in entries if entry.coverage_warning]
    return (
        [f"In job {low[0].job}{f' and {len(low) - 1} more' if low[1:] else ''}: {low[0].coverage_warning}"]
        if low
        else []
    )


def short(value: str) -> str:
    """A search draws floats of seventeen digits."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{9,}(e-?\d+)?", value) else value


@dataclass(frozen=True)
class Pairing:
    """Each setting against the first, seed by seed."""

    baseline: Setting
    loss: str  # the name of the score that is compared

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> "Pairing | None":
        """None unless there are several settings, the first has several seeds, and a search has cut none short."""
        baseline = min(settings, key=lambda setting: setting.entries[0].job)
        scored = [entry for setting in settings for entry in setting.entries if entry.scores]
        if len(settings) < 2 or len({entry.point.get("seed") for entry in baseline.entries}) < 2:
            return None
        if any_stopped(scored):
            return None
        return cls(baseline, f"{baseline.entries[0].decisive.partition('/')[0]}/loss")

    @property
    def title(self) -> str:
        return f"gap in {self.loss.replace('/', ' ').replace('_', ' ')}"

    @property
    def explanation(self) -> str:
        return (
            f"The {self.title} is the mean difference from the baseline, seed by seed, as a share of the baseline's "
            "loss, with its 90% interval. To show that two settings are the same, use the verdict command."
        )

    def gap(self, setting: Setting) -> str:
        """Over the seeds that both have ended."""
        from lockstep.core.equivalence import decide  # SciPy takes a while to load, and most sweeps need none

        if setting is self.baseline:
            return "baseline"
        ours = {seed: loss for seed, loss in self._losses(self.baseline).items() if loss and math.isfinite(loss)}
        theirs = {seed: loss for seed, loss in self._losses(setting).items() if seed in ours}
        if not theirs:
            return "-"
        found = decide([ours[seed] for seed in theirs], theirs.values())
        return with_interval(found.gap, found.interval)

    def _losses(self, setting: Setting) -> dict[str, float]:
        ended = [entry for entry in setting.entries if self.loss in entry.scores or entry.status == "diverged"]
        return {entry.point["seed"]: entry.scores.get(self.loss, math.inf) for entry in ended}
