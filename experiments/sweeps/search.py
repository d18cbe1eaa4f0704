"""search=optuna: a sweep whose next points follow from the results so far."""

import math
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from lockstep.core.errors import UserError
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.schema import Optuna
from lockstep.experiments.sweeps.grid import Grid, SweepJob
from lockstep.experiments.sweeps.halving import Halving
from lockstep.experiments.sweeps.runner import Runner

_FULL_LENGTH = 10**9  # Optuna counts in whole steps, and trials may differ in their length


class OptunaSearch:
    """The study is not stored. Its sampler is seeded, so running it again asks for the same points and finds their
    results in their folders.
    """

    def __init__(self, grid: Grid, settings: Optuna) -> None:
        try:
            import optuna
        except ImportError as error:
            raise UserError("search=optuna needs Optuna: pip install 'lockstep-lab[search]'") from error
        if not grid.swept:
            raise UserError("search=optuna has nothing to search. Add a range such as 'optimizer.lr=interval(0.01,1)'.")
        self._grid = grid
        self._settings = settings
        self._space = {key: _distribution(optuna.distributions, override) for key, override in grid.swept.items()}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=settings.seed, constant_liar=True))

    def extremes(self) -> list[SweepJob]:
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
