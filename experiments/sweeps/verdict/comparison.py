"""Carrying out a verdict: tuning its sides, adding seeds, and scoring the candidates once more."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lockstep.core.equivalence import Verdict, decide
from lockstep.experiments.executors import Job
from lockstep.experiments.running.fingerprints import code_changes
from lockstep.experiments.running.manifest import Point, bare, label
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.preflight import check_validation
from lockstep.experiments.running.script_folder import may_save_to_one_place
from lockstep.experiments.sweeps.verdict.evidence import Evidence, check_same_test, doubt_about_schedule
from lockstep.experiments.sweeps.verdict.findings import UNKNOWN, Findings
from lockstep.experiments.sweeps.verdict.procedure import Cell, Round, add_seeds
from lockstep.experiments.sweeps.verdict.rescoring import rescore, wants_rescoring
from lockstep.experiments.sweeps.verdict.side import Side
from lockstep.experiments.sweeps.verdict.tuning import ON_ONE_SCORE
from lockstep.report.verdict_text import with_interval
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.verdict")

_EDITED = "{} has changed since some jobs ran, so a gap may come from that."


class Comparison:
    """`jobs_at` makes the jobs of some points, and `run` tells how jobs end."""

    def __init__(
        self,
        findings: Findings,
        jobs_at: Callable[[Iterable[Point]], list[Job]],
        run: Callable[[list[Job]], list[Outcome]],
    ) -> None:
        self._question = question = findings.question
        self._jobs_at = jobs_at
        self._run = run
        self._known = findings
        self._evidence = Evidence(question.compared.key, question.margin, findings.folder, findings.caveats)

    def _decide(self, cell: Cell, costs: Sequence[float]) -> Verdict:
        baseline = self._known.pair(cell)[0].costs()[: len(costs)]
        return decide(baseline, costs, self._question.margin, max_seeds=len(self._question.seeds))

    def run(self) -> None:
        known = self._known
        if known.tunings:
            self._tune()
        ready = [cell for cell in known.candidates if cell not in known.verdicts and not known.obstacle(cell)]
        for found in add_seeds(self._question, ready, self._train):
            self._note(found)
        self._rescore()
        if bare(self._question.across.key) == "train.max_steps":
            known.caveats.update(filter(None, map(doubt_about_schedule, known.sides.values())))

    def _tune(self) -> None:
        known = self._known
        trials = [trial for tuning in known.tunings.values() for trial in tuning.trials.values()]
        jobs = self._new_jobs(trials, self._question.tuning_seeds)
        check_validation([job.config for _, job in jobs[: len(trials)]])
        self._finish(jobs)
        if trials[0].config.script.command and not trials[0].config.script.val_score:
            known.caveats.add(ON_ONE_SCORE)
        over = {cell: tuning for cell, tuning in known.tunings.items() if tuning.is_over}
        for cell, tuning in over.items():
            known.sides[cell] = Side(tuning.trials[tuning.choice.value].point)
        for cell in known.candidates:
            if cell in over and (baseline := over.get(self._question.baseline_of(cell))):
                doubts = [baseline.doubt("The baseline"), over[cell].doubt("It")]
                if not (any(doubts) or baseline.has_effect or over[cell].has_effect):
                    doubts.append(f"{bare(self._question.tuned.key)} has changed nothing, so nothing was tuned.")
                if any(doubts):
                    known.verdicts[cell] = replace(UNKNOWN, reason=" ".join(filter(None, doubts)))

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
            self._known.caveats.update(map(_EDITED.format, changes))
            side.jobs.append(job)
            side.outcomes.append(outcome)

    def _train(self, cells: Sequence[Cell], seeds: int) -> dict[Cell, list[float]]:
        known = self._known
        jobs = self._new_jobs([known.sides[cell] for cell in cells], self._question.seeds[:seeds])
        baselines = {cell: known.sides[cell] for cell in cells if cell not in known.candidates}
        for baseline in baselines.values():  # where a script saves, the untrained weights must not be the last
            if not baseline.jobs and may_save_to_one_place(jobs[0][1].config):
                self._finish([jobs.pop([side for side, _ in jobs].index(baseline))])
                if not baseline.obstacle_as_baseline():
                    self._evidence.can_hold_still(baseline)
        self._finish(jobs)
        costs = {cell: known.sides[cell].costs() for cell in cells if not known.obstacle(cell)}
        for cell in known.verdicts.keys() & set(cells).difference(costs):  # a decided one may train for its trend
            known.verdicts[cell] = replace(known.verdicts[cell], outcome="undecided")
        for cell in [cell for cell in costs if cell not in baselines]:
            if reason := self._evidence.doubt(*known.pair(cell)):
                seen = self._decide(cell, costs.pop(cell))
                known.verdicts[cell] = replace(seen, outcome="undecided", more_seeds=None, reason=reason)
        return costs

    def _note(self, found: Round) -> None:
        known = self._known
        known.verdicts |= {cell: self._evidence.weighed(*known.pair(cell), own) for cell, own in found.verdicts.items()}
        known.trends |= found.trends
        known.write("running")
        log.info("")
        for cell in found.verdicts:
            own = known.verdicts[cell]
            outcome = "the same" if own.outcome == "same" else own.outcome
            gap = with_interval(own.gap, own.interval)
            log.info(f"After {len(own.gaps)} seeds, {label(known.point(cell))} is {outcome}: {gap}")

    def _rescore(self) -> None:
        known = self._known
        measured = [cell for cell in known.candidates if known.sides[cell].jobs and not known.obstacle(cell)]
        pairs = {cell: known.pair(cell) for cell in measured if wants_rescoring(*known.pair(cell))}
        found = rescore(list(pairs.values()), known.folder) if pairs else {}
        for cell, (_, side) in pairs.items():
            if isinstance(costs := found[side], str):
                known.caveats.add(f"{label(known.point(cell))} has no score in the baseline's precision. {costs}")
            else:
                known.rescored[cell] = self._decide(cell, costs)
