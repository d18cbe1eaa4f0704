"""Successive halving: train all settings for a share of their length, go on with the best, and repeat.

Each rung is an ordinary sweep, whose jobs resume from their checkpoints and end at `search.share` of their length. So
it runs under any launcher, and a stack is built anew from the jobs that are left.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from lockstep.core.errors import UserError
from lockstep.experiments.running.jobs import leave_pages
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.resuming import binding_config, is_done
from lockstep.experiments.schema import Search
from lockstep.experiments.sweeps.grid import SweepJob
from lockstep.experiments.sweeps.roster import RungScore
from lockstep.experiments.sweeps.runner import Runner
from lockstep.experiments.sweeps.values import bare
from lockstep.report.numerals import fraction
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.sweep")

Seeds = list[SweepJob]  # the jobs of one setting


def by_setting(jobs: Sequence[SweepJob]) -> list[Seeds]:
    settings: dict[tuple[str, ...], Seeds] = {}
    for job in jobs:
        settings.setdefault(tuple(value for key, value in job.point.items() if bare(key) != "seed"), []).append(job)
    return list(settings.values())


class Halving:
    """A job's score at a rung goes into the roster before any job trains on, and is never replaced. So a command that
    is run again decides as it did before.
    """

    def __init__(self, runner: Runner, search: Search) -> None:
        self._runner = runner
        self._roster = runner.numbering.roster
        self._search = search
        self._begun: dict[int, float] = {}  # by job: the share of its length that an earlier command took it towards

    def run(self, jobs: Sequence[SweepJob]) -> list[Outcome]:
        self._begun = {job.number: self._share_begun(job) for job in jobs}
        going = list(jobs)
        for share in self._shares(len(by_setting(jobs))):
            log.info(f"\nTraining {len(going)} jobs to {fraction(share)} of their length")
            self._train_and_score([job for job in going if self._begun[job.number] <= share], share)
            going = self._survivors(going, share)
            if not going:
                break
        else:
            log.info(f"\nTraining {len(going)} of {len(jobs)} jobs to the end")
            self._runner.run(going)
        leave_pages([job.config for job in jobs])
        return Outcome.read_all([Path(job.config.output_dir) for job in jobs])

    def _shares(self, settings: int) -> list[float]:
        """Of the length, for each rung. There are no more rungs than it takes to leave one setting."""
        factor = self._search.factor
        rungs = 0
        while rungs < self._search.rungs and factor**rungs < settings:
            rungs += 1
        return [1 / factor**power for power in range(rungs, 0, -1)]

    def _share_begun(self, job: SweepJob) -> float:
        scores = self._roster.jobs[job.number].rungs
        frozen = binding_config(RunFolder(Path(job.config.output_dir)))
        if frozen is None:
            scores.clear()  # those of a folder that has been deleted
            return 0
        share = (frozen.get("search") or {}).get("share") or 1
        for key in ("epochs", "max_steps"):
            if (scores or share < 1) and frozen["train"][key] != getattr(job.config.train, key):
                raise UserError(
                    f"The rungs of job {job.number} are shares of train.{key}={frozen['train'][key]}. Restore that, or "
                    "choose another output_dir. To train some jobs further, name them and drop search."
                )
        is_done(job.config)  # refuses other settings now, and not at the rung where this job stands
        return share

    def _train_and_score(self, jobs: Sequence[SweepJob], share: float) -> None:
        if not jobs:
            return
        search = self._search.model_copy(update={"share": share})
        shortened = [replace(job, config=job.config.model_copy(update={"search": search})) for job in jobs]
        for job, outcome in zip(jobs, self._runner.run(shortened), strict=True):
            loss = outcome.summary.get("val", {}).get("loss")
            if outcome.length_share == share and outcome.value is not None and loss is not None:
                score = RungScore(outcome.value, outcome.cost, loss)
                self._roster.jobs[job.number].rungs.setdefault(share, score)
        self._roster.write()

    def _survivors(self, jobs: Sequence[SweepJob], share: float) -> list[SweepJob]:
        """The jobs of the best settings, and of those that have passed this rung before, without any that failed."""
        scores = {job.number: score for job in jobs if (score := self._roster.jobs[job.number].rungs.get(share))}
        ahead = {job.number for job in jobs if self._begun[job.number] > share}
        if unjudged := ahead - scores.keys():
            log.warning(f"{len(unjudged)} jobs were begun without this rung, so they pass it with no score.")

        def badness(seeds: Seeds) -> tuple[float, float, float]:
            """As in the sweep's table, a setting that failed for some seeds ranks below every one that did not."""
            own = [scores[job.number] for job in seeds if job.number in scores]
            return -len(own) / len(seeds), fmean(score.cost for score in own), fmean(score.loss for score in own)

        judged = by_setting([job for job in jobs if job.number not in unjudged])
        ranked = sorted((seeds for seeds in judged if any(job.number in scores for job in seeds)), key=badness)
        best = ranked[: math.ceil(len(judged) / self._search.factor)]
        passed = [seeds for seeds in by_setting(jobs) if any(job.number in ahead for job in seeds)]
        chosen = {job.number for seeds in best + passed for job in seeds} & (scores.keys() | ahead)
        return [job for job in jobs if job.number in chosen]
