"""The jobs of a verdict, what is known from them so far, and verdict.json."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import combinations, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from lockstep.core.equivalence import Verdict, decide
from lockstep.core.files import to_json, write_atomically
from lockstep.core.trend import Trend, more_data
from lockstep.experiments.executors import Job
from lockstep.experiments.running.fingerprints import code_changes
from lockstep.experiments.running.manifest import Point, bare, label
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.preflight import check_validation
from lockstep.experiments.running.script_folder import may_save_to_one_place
from lockstep.experiments.sweeps.verdict.evidence import Evidence, check_same_test, doubt_about_schedule, other_test
from lockstep.experiments.sweeps.verdict.procedure import Cell, Question, Round, add_seeds
from lockstep.experiments.sweeps.verdict.rescoring import rescore, wants_rescoring
from lockstep.experiments.sweeps.verdict.side import Side
from lockstep.experiments.sweeps.verdict.tuning import ON_ONE_SCORE, Tuning
from lockstep.report.verdict_text import VERDICT_FILE, with_interval
from lockstep.runs.folder import FORMAT_VERSION, RunFolder

log = logging.getLogger("lockstep.verdict")

_UNKNOWN = Verdict("undecided", math.nan, (-math.inf, math.inf), ())


class Comparison:
    """`jobs_at` makes the jobs of some points, and `run` tells how jobs end."""

    def __init__(
        self,
        question: Question,
        folder: Path,
        jobs_at: Callable[[Iterable[Point]], list[Job]],
        run: Callable[[list[Job]], list[Outcome]],
    ) -> None:
        self._question = question
        self._folder = folder
        self._jobs_at = jobs_at
        self._run = run
        self._evidence = Evidence(question.compared.key, question.margin, folder)
        self._sides = {cell: Side(self._point(cell)) for cell in question.cells}
        self._candidates = [cell for cell in question.cells if cell.value in question.candidates]
        self._tunings = {cell: Tuning(question.tuned, self._point(cell)) for cell in self._sides if question.tuned.key}
        self._verdicts: dict[Cell, Verdict] = {}
        self._trends: dict[str, Trend] = {}
        self._rescored: dict[Cell, Verdict] = {}
        self._caveats: set[str] = set()

    def _point(self, cell: Cell) -> Point:
        return self._question.compared.at(cell.value) | self._question.across.at(cell.at)

    def _pair(self, cell: Cell) -> tuple[Side, Side]:
        return self._sides[self._question.baseline_of(cell)], self._sides[cell]

    def _decide(self, cell: Cell, costs: Sequence[float]) -> Verdict:
        baseline = self._pair(cell)[0].costs()[: len(costs)]
        return decide(baseline, costs, self._question.margin, max_seeds=len(self._question.seeds))

    def run(self) -> None:
        if self._tunings:
            self._tune()
        ready = [cell for cell in self._candidates if cell not in self._verdicts and not self._obstacle(cell)]
        for found in add_seeds(self._question, ready, self._train):
            self._note(found)
        self._rescore()
        if bare(self._question.across.key) == "train.max_steps":
            self._caveats.update(filter(None, map(doubt_about_schedule, self._sides.values())))

    def _tune(self) -> None:
        trials = [trial for tuning in self._tunings.values() for trial in tuning.trials.values()]
        jobs = self._new_jobs(trials, self._question.tuning_seeds)
        check_validation([job.config for _, job in jobs[: len(trials)]])
        self._finish(jobs)
        if trials[0].config.script.command and not trials[0].config.script.val_score:
            self._caveats.add(ON_ONE_SCORE)
        over = {cell: tuning for cell, tuning in self._tunings.items() if tuning.is_over}
        for cell, tuning in over.items():
            self._sides[cell] = Side(tuning.trials[tuning.choice.value].point)
        for cell in self._candidates:
            if cell in over and (baseline := over.get(self._question.baseline_of(cell))):
                doubts = [baseline.doubt("The baseline"), over[cell].doubt("It")]
                if not (any(doubts) or baseline.has_effect or over[cell].has_effect):
                    doubts.append(f"{bare(self._question.tuned.key)} has changed nothing, so nothing was tuned.")
                if any(doubts):
                    self._verdicts[cell] = replace(_UNKNOWN, reason=" ".join(filter(None, doubts)))

    def _new_jobs(self, sides: Sequence[Side], seeds: range) -> list[tuple[Side, Job]]:
        """Those that the sides still lack. The first jobs show whether their scores can be compared at all."""
        wanted = [(side, seed) for count, seed in enumerate(seeds) for side in sides if count >= len(side.jobs)]
        jobs = self._jobs_at(side.point | {"seed": str(seed)} for side, seed in wanted)
        firsts = [job for job, (_, seed) in zip(jobs, wanted, strict=True) if seed == seeds.start]
        for key in filter(None, (self._question.compared.key, self._question.tuned.key)):
            references: dict[str, Job] = {}
            for job in firsts:
                others = label({other: value for other, value in job.point.items() if other != key})
                check_same_test(key, references.setdefault(others, job), job)
        return [(side, job) for (side, _), job in zip(wanted, jobs, strict=True)]

    def _finish(self, jobs: Sequence[tuple[Side, Job]]) -> None:
        for (side, job), outcome in zip(jobs, self._run([job for _, job in jobs]), strict=True):
            changes = code_changes(RunFolder(job.path), job.config)
            self._caveats |= {
                f"{each} has changed since some jobs ran, so a gap may come from that." for each in changes
            }
            side.jobs.append(job)
            side.outcomes.append(outcome)

    def _train(self, cells: Sequence[Cell], seeds: int) -> dict[Cell, list[float]]:
        jobs = self._new_jobs([self._sides[cell] for cell in cells], self._question.seeds[:seeds])
        baselines = {cell: self._sides[cell] for cell in cells if cell not in self._candidates}
        for baseline in baselines.values():  # where a script saves, the untrained weights must not be the last
            if not baseline.jobs and may_save_to_one_place(jobs[0][1].config):
                self._finish([jobs.pop([side for side, _ in jobs].index(baseline))])
                if not baseline.obstacle_as_baseline():
                    self._evidence.can_hold_still(baseline)
        self._finish(jobs)
        costs = {cell: self._sides[cell].costs() for cell in cells if not self._obstacle(cell)}
        for cell in [cell for cell in costs if cell not in baselines]:
            if reason := self._evidence.doubt(*self._pair(cell)):
                seen = self._decide(cell, costs.pop(cell))
                self._verdicts[cell] = replace(seen, outcome="undecided", more_seeds=None, reason=reason)
        return costs

    def _obstacle(self, cell: Cell) -> str | None:
        """Why this cell's scores cannot be compared, if they cannot."""
        baseline, side = self._pair(cell)
        tunings = [self._tunings[each] for each in (self._question.baseline_of(cell), cell) if self._tunings]
        return next(
            filter(None, [*map(Tuning.failure, tunings), baseline.obstacle_as_baseline(), side.failure()]), None
        )

    def _note(self, found: Round) -> None:
        self._verdicts |= {cell: self._evidence.weighed(*self._pair(cell), own) for cell, own in found.verdicts.items()}
        self._trends |= found.trends
        self.write("running")
        log.info("")
        for cell in found.verdicts:
            own = self._verdicts[cell]
            outcome = "the same" if own.outcome == "same" else own.outcome
            gap = with_interval(own.gap, own.interval)
            log.info(f"After {len(own.gaps)} seeds, {label(self._point(cell))} is {outcome}: {gap}")

    def _rescore(self) -> None:
        measured = [cell for cell in self._candidates if self._sides[cell].jobs and not self._obstacle(cell)]
        pairs = {cell: self._pair(cell) for cell in measured if wants_rescoring(*self._pair(cell))}
        found = rescore(list(pairs.values()), self._folder) if pairs else {}
        for cell, (_, side) in pairs.items():
            if isinstance(costs := found[side], str):
                self._caveats.add(f"{label(self._point(cell))} has no score in the baseline's precision. {costs}")
            else:
                self._rescored[cell] = self._decide(cell, costs)

    def write(self, status: str) -> None:
        question = self._question
        baselines = [self._trainings(cell) for cell in self._sides if cell not in self._candidates]
        trials = (trial for tuning in self._tunings.values() for trial in tuning.trials.values())
        begun = next((side for side in (*self._sides.values(), *trials) if side.jobs), None)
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
            "candidates": [self._trainings(cell) | self._finding(cell, needs.get(cell)) for cell in self._candidates],
            "caveats": sorted(self._caveats | self._evidence.caveats),
            "script": bool(begun and begun.config.script.command),
        }
        if question.across.key:
            report |= {"baselines": baselines, "trends": list(map(self._trend, question.candidates))}
        write_atomically(self._folder / VERDICT_FILE, to_json(report, indent=2))

    def _trainings(self, cell: Cell) -> dict[str, Any]:
        side = self._sides[cell]
        across = self._question.across
        return {
            "overrides": [label(self._question.compared.at(cell.value))],
            **({"at": across.values[cell.at]} if across.key else {}),
            **(self._tunings[cell].report() if self._tunings else {}),
            "jobs": [job.number for job in side.jobs],
            "losses": [side.score_in(outcome.summary) for outcome in side.outcomes],
            "precision": side.config.precision.name if side.jobs else None,
            **{f"{unit}_per_parameter": _per_parameter(side.summary, unit) for unit in ("samples", "tokens")},
        }

    def _finding(self, cell: Cell, more: float | None) -> dict[str, Any]:
        own = self._verdicts.get(cell, _UNKNOWN)
        rescored = self._rescored.get(cell)
        precisions = [outcome.summary.get("precision", {}) for outcome in self._sides[cell].outcomes]
        coverages = [precision["coverage"] for precision in precisions if "coverage" in precision]
        return asdict(own) | {
            "seeds": len(own.gaps),
            "gap_unquantized": rescored and rescored.gap,
            "interval_unquantized": rescored and rescored.interval,
            "more_data": more,
            "coverage": median(coverages) if coverages else None,
            "error": self._obstacle(cell) if own.outcome == "undecided" else None,
        }

    def _trend(self, value: str) -> dict[str, Any]:
        found = self._trends.get(value, Trend())
        if doubt := self._doubt_about_row(value):
            found = replace(found, outcome="undecided", reason=doubt)
        return {"overrides": [label(self._question.compared.at(value))]} | asdict(found)

    def _doubt_about_row(self, value: str) -> str | None:
        """A trend needs evidence at each value, and values that make a difference."""
        key = bare(self._question.across.key)
        row = self._question.row(value)
        for cell in row:
            own = self._verdicts.get(cell, _UNKNOWN)
            if own.reason or not own.gaps or (own.outcome == "undecided" and self._obstacle(cell)):
                return f"It has no verdict at {key}={cell.at}."
        for first, second in combinations(row, 2):
            sides = zip(self._pair(first), self._pair(second), strict=True)
            if all(x == y for one, other in sides for x, y in zip(one.costs(), other.costs(), strict=False)):
                return f"{key}={first.at} and {key}={second.at} give the same trainings."
        return None

    def _more_data(self, value: str) -> dict[Cell, float | None]:
        """Only across lengths: where one model takes more steps on more data, and is tested alike."""
        row = self._question.row(value)
        if len(row) < 2 or self._doubt_about_row(value):
            return {}
        baselines, sides = zip(*map(self._pair, row), strict=True)
        data = [_data(side.summary) for side in sides]
        if not all(data) or data != [_data(baseline.summary) for baseline in baselines]:
            return {}
        steps, sizes = ([side.summary.get(key) for side in sides] for key in ("steps", "parameters"))
        is_longer = all(before < after for each in (data, steps) for before, after in pairwise(each))
        first, *others = (side.config for side in sides)
        if not is_longer or len(set(sizes)) > 1 or any(other_test(self._question.across.key, first, c) for c in others):
            return {}
        pairs = [(baseline.costs(), side.costs()) for baseline, side in zip(baselines, sides, strict=True)]
        return dict(zip(row, more_data(data, pairs), strict=True))


def _per_parameter(summary: dict[str, Any], unit: str) -> float | None:
    return summary[unit] / summary["parameters"] if summary.get(unit) and summary.get("parameters") else None


def _data(summary: dict[str, Any]) -> int:
    """How much a job has trained on, or 0 if that is not known."""
    return summary.get("tokens") or summary.get("samples") or 0
