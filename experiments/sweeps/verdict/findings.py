"""What is known of a verdict so far, and verdict.json."""

import math
from dataclasses import asdict, replace
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from lockstep.core.equivalence import Verdict
from lockstep.core.files import to_json, write_atomically
from lockstep.core.trend import Trend, more_data
from lockstep.experiments.running.manifest import Point, bare, label
from lockstep.experiments.sweeps.verdict.evidence import other_test
from lockstep.experiments.sweeps.verdict.procedure import Cell, Question
from lockstep.experiments.sweeps.verdict.side import Side
from lockstep.experiments.sweeps.verdict.tuning import Tuning
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import FORMAT_VERSION

UNKNOWN = Verdict("undecided", math.nan, (-math.inf, math.inf), ())


class Findings:
    def __init__(self, question: Question, folder: Path) -> None:
        self.question = question
        self.folder = folder
        self.sides = {cell: Side(self.point(cell)) for cell in question.cells}
        self.candidates = [cell for cell in question.cells if cell.value in question.candidates]
        self.tunings = {cell: Tuning(question.tuned, self.point(cell)) for cell in self.sides if question.tuned.key}
        self.verdicts: dict[Cell, Verdict] = {}
        self.trends: dict[str, Trend] = {}
        self.rescored: dict[Cell, Verdict] = {}
        self.caveats: set[str] = set()

    def point(self, cell: Cell) -> Point:
        return self.question.compared.at(cell.value) | self.question.across.at(cell.at)

    def pair(self, cell: Cell) -> tuple[Side, Side]:
        return self.sides[self.question.baseline_of(cell)], self.sides[cell]

    def obstacle(self, cell: Cell) -> str | None:
        """Why this cell's scores cannot be compared, if they cannot."""
        baseline, side = self.pair(cell)
        tunings = [self.tunings[each] for each in (self.question.baseline_of(cell), cell) if self.tunings]
        obstacles = [*map(Tuning.failure, tunings), baseline.obstacle_as_baseline(), side.failure()]
        return next(filter(None, obstacles), None)

    def write(self, status: str) -> None:
        question = self.question
        baselines = [self._trainings(cell) for cell in self.sides if cell not in self.candidates]
        trials = (trial for tuning in self.tunings.values() for trial in tuning.trials.values())
        begun = next((side for side in (*self.sides.values(), *trials) if side.jobs), None)
        needs = {cell: more for value in question.candidates for cell, more in self._more_data(value).items()}
        report = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "margin": question.margin,
            "max_seeds": len(question.seeds),
            "metric": begun.metric if begun else "loss",
            "across": bare(question.across.key) or None,
            "tune": bare(question.tuned.key) or None,
            "baseline": {"overrides": baselines[0]["overrides"]} if question.across.key else baselines[0],
            "candidates": [self._trainings(cell) | self._finding(cell, needs.get(cell)) for cell in self.candidates],
            "caveats": sorted(self.caveats),
            "script": bool(begun and begun.config.script.command),
        }
        if question.across.key:
            report |= {"baselines": baselines, "trends": list(map(self._trend, question.candidates))}
        write_atomically(self.folder / VERDICT_FILE, to_json(report, indent=2))

    def _trainings(self, cell: Cell) -> dict[str, Any]:
        side = self.sides[cell]
        across = self.question.across
        return {
            "overrides": [label(self.question.compared.at(cell.value))],
            **({"at": across.values[cell.at]} if across.key else {}),
            **(self.tunings[cell].report() if self.tunings else {}),
            "jobs": [job.number for job in side.jobs],
            "losses": [side.score_in(outcome.summary) for outcome in side.outcomes],
            "precision": side.config.precision.name if side.jobs else None,
            **{f"{unit}_per_parameter": _per_parameter(side.summary, unit) for unit in ("samples", "tokens")},
        }

    def _finding(self, cell: Cell, more: float | None) -> dict[str, Any]:
        own = self.verdicts.get(cell, UNKNOWN)
        rescored = self.rescored.get(cell)
        precisions = [outcome.summary.get("precision", {}) for outcome in self.sides[cell].outcomes]
        coverages = [precision["coverage"] for precision in precisions if "coverage" in precision]
        return asdict(own) | {
            "seeds": len(own.gaps),
            "gap_unquantized": rescored and rescored.gap,
            "interval_unquantized": rescored and rescored.interval,
            "more_data": more,
            "coverage": median(coverages) if coverages else None,
            "error": self.obstacle(cell) if own.outcome == "undecided" else None,
        }

    def _trend(self, value: str) -> dict[str, Any]:
        found = self.trends.get(value, Trend())
        if doubt := self._doubt_about_row(value):
            found = replace(found, outcome="undecided", reason=doubt)
        return {"overrides": [label(self.question.compared.at(value))]} | asdict(found)

    def _doubt_about_row(self, value: str) -> str | None:
        """A trend needs evidence at each value, and values that make a difference."""
        key = bare(self.question.across.key)
        row = self.question.row(value)
        for cell in row:
            own = self.verdicts.get(cell, UNKNOWN)
            if own.reason or not own.gaps or (own.outcome == "undecided" and self.obstacle(cell)):
                return f"It has no verdict at {key}={cell.at}."
            if math.isinf(own.gap):  # perhaps on a seed that the trend did not wait for
                return f"It diverged at {key}={cell.at}."
        for first, second in combinations(row, 2):
            sides = zip(self.pair(first), self.pair(second), strict=True)
            if all(x == y for one, other in sides for x, y in zip(one.costs(), other.costs(), strict=False)):
                return f"{key}={first.at} and {key}={second.at} give the same trainings."
        return None

    def _more_data(self, value: str) -> dict[Cell, float | None]:
        """Only across lengths: where one model takes more steps on more data, and is tested alike."""
        row = self.question.row(value)
        if len(row) < 2 or self._doubt_about_row(value):
            return {}
        baselines, sides = zip(*map(self.pair, row), strict=True)
        data = [_data(side.summary) for side in sides]
        if not all(data) or data != [_data(baseline.summary) for baseline in baselines]:
            return {}
        steps, sizes = ([side.summary.get(key) for side in sides] for key in ("steps", "parameters"))
        is_longer = all(before < after for each in (data, steps) for before, after in pairwise(each))
        if not is_longer or len(set(sizes)) > 1 or not self._is_one_test:
            return {}
        pairs = [(baseline.costs(), side.costs()) for baseline, side in zip(baselines, sides, strict=True)]
        return dict(zip(row, more_data(data, pairs), strict=True))

    @cached_property
    def _is_one_test(self) -> bool:
        """Whether the scores at all values of `verdict.across` are of the same samples. This may read the data."""
        first, *others = (side.config for cell, side in self.sides.items() if cell not in self.candidates)
        return not any(other_test(self.question.across.key, first, other) for other in others)


def _per_parameter(summary: dict[str, Any], unit: str) -> float | None:
    return summary[unit] / summary["parameters"] if summary.get(unit) and summary.get("parameters") else None


def _data(summary: dict[str, Any]) -> int:
    """How much a job has trained on, or 0 if that is not known."""
    return summary.get("tokens") or summary.get("samples") or 0
