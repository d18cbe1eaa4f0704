"""Sweeps whose next jobs follow from the results so far: successive halving, and Optuna's search."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from lockstep.core.errors import UserError, import_extra
from lockstep.experiments.executors import Job
from lockstep.experiments.running.jobs import leave_pages
from lockstep.experiments.running.manifest import RungScore, bare
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.resuming import binding_config, is_done
from lockstep.experiments.schema import Optuna, Search
from lockstep.experiments.sweeps.grid import Grid
from lockstep.experiments.sweeps.runner import Runner
from lockstep.report.numerals import fraction
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.sweep")

_FULL_LENGTH = 10**9  # Optuna counts in whole steps, and trials may differ in their length

Seeds = list[Job]  # the jobs of one setting


def by_setting(jobs: Sequence[Job]) -> list[Seeds]:
    settings: dict[tuple[str, ...], Seeds] = {}
    for job in jobs:
        settings.setdefault(tuple(value for key, value in job.point.items() if bare(key) != "seed"), []).append(job)
    return list(settings.values())


class Halving:
    """Trains all settings for a share of their length, goes on with the best, and repeats.

    Each rung is an ordinary sweep, whose jobs resume from their checkpoints and end at `search.share` of their length.
    So it runs under any launcher, and a stack is built anew from the jobs that are left.

    A job's score at a rung goes into the manifest before any job trains on, and is never replaced. So a command that
    is run again decides as it did before.
    """

    def __init__(self, runner: Runner, search: Search) -> None:
        self._runner = runner
        self._manifest = runner.manifest
        self._search = search
        self._begun: dict[int, float] = {}  # by job: the share of its length that an earlier command took it towards

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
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
        return Outcome.read_all([job.path for job in jobs])

    def _shares(self, settings: int) -> list[float]:
        """Of the length, for each rung. There are no more rungs than it takes to leave one setting."""
        factor = self._search.factor
        rungs = 0
        while rungs < self._search.rungs and factor**rungs < settings:
            rungs += 1
        return [1 / factor**power for power in range(rungs, 0, -1)]

    def _share_begun(self, job: Job) -> float:
        scores = self._manifest.jobs[job.number].rungs
        frozen = binding_config(RunFolder(job.path))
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

    def _train_and_score(self, jobs: Sequence[Job], share: float) -> None:
        if not jobs:
            return
        search = self._search.model_copy(update={"share": share})
        shortened = [replace(job, config=job.config.model_copy(update={"search": search})) for job in jobs]
        for job, outcome in zip(jobs, self._runner.run(shortened), strict=True):
            loss = outcome.summary.get("val", {}).get("loss")
            if outcome.length_share == share and outcome.value is not None and loss is not None:
                score = RungScore(outcome.value, outcome.cost, loss)
                self._manifest.jobs[job.number].rungs.setdefault(share, score)
        self._manifest.write()

    def _survivors(self, jobs: Sequence[Job], share: float) -> list[Job]:
        """The jobs of the best settings, and of those that have passed this rung before, without any that failed."""
        scores = {job.number: score for job in jobs if (score := self._manifest.jobs[job.number].rungs.get(share))}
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


class OptunaSearch:
    """The study is not stored. Its sampler is seeded, so running it again asks for the same points and finds their
    results in their folders.
    """

    def __init__(self, grid: Grid, settings: Optuna) -> None:
        optuna = import_extra("optuna", "search", "search=optuna")
        if not grid.swept:
            raise UserError("search=optuna has nothing to search. Add a range such as 'optimizer.lr=interval(0.01,1)'.")
        self._grid = grid
        self._settings = settings
        self._space = {key: _distribution(optuna.distributions, override) for key, override in grid.swept.items()}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=settings.seed, constant_liar=True))

    def extremes(self) -> list[Job]:
        """Jobs at every bound and choice of the space, by which it is validated before the first trial."""
        ends = {key: list(map(str, getattr(d, "choices", None) or (d.low, d.high))) for key, d in self._space.items()}
        first = {key: values[0] for key, values in ends.items()}
        return [self._grid.job(0, first | {key: value}) for key, values in ends.items() for value in values]

    def run(self, runner: Runner) -> None:
        total = self._settings.trials
        batch = self._settings.batch
        for done in range(0, total, batch):
            trials = [self._study.ask(self._space) for _ in range(min(batch, total - done))]
            jobs = runner.numbering.jobs({key: str(trial.params[key]) for key in self._space} for trial in trials)
            outcomes = Halving(runner, self._settings).run(jobs) if self._settings.rungs else runner.run(jobs)
            for trial, outcome in zip(trials, outcomes, strict=True):
                self._tell(trial, outcome)

    def _tell(self, trial: Any, outcome: Outcome) -> None:
        """Report a result to Optuna. A diverged trial counts as bad, since a failure would teach it nothing."""
        from optuna.trial import TrialState

        has_diverged = math.isinf(outcome.cost)
        if self._settings.rungs and (has_diverged or outcome.length_share < 1):
            # The sampler ranks pruned trials below all others, by how far they got and then by their cost.
            trial.report(outcome.cost, step=0 if has_diverged else round(outcome.length_share * _FULL_LENGTH))
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, outcome.cost)


def _distribution(distributions: Any, override: Override) -> Any:
    sweep = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            kind = distributions.IntDistribution if whole else distributions.FloatDistribution
            return kind(sweep.start, sweep.end, log="log" in sweep.tags)
        values = sweep.range() if isinstance(sweep, RangeSweep) else None
        if isinstance(values, range) and values:
            return distributions.IntDistribution(*sorted((values[0], values[-1])), step=abs(values.step))
        return distributions.CategoricalDistribution(list(override.sweep_string_iterator()))
    except ValueError as error:
        raise UserError(f"Cannot search {override.input_line}: {error}") from error
