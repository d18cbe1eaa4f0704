"""Giving each side of a verdict its best value of a key, by the validation split and on seeds of its own."""

import math
from statistics import fmean
from typing import Any

from lockstep.experiments.running.manifest import Point, bare
from lockstep.experiments.sweeps.verdict.procedure import Axis, Choice, best_value
from lockstep.experiments.sweeps.verdict.side import Side

ON_ONE_SCORE = "The values were chosen by the score that is compared, on other seeds. Give another as script.val_score."


class Tuning:
    """The trials of the baseline or of one candidate."""

    def __init__(self, grid: Axis, point: Point) -> None:
        self._grid = grid
        self.trials = {value: Side(point | grid.at(value)) for value in grid.in_order}

    @property
    def is_over(self) -> bool:
        return all(trial.outcomes for trial in self.trials.values()) and not self.failure()

    def failure(self) -> str | None:
        return next(filter(None, (trial.failure(", of the tuning,") for trial in self.trials.values())), None)

    @property
    def choice(self) -> Choice:
        return best_value(self._grid, self._costs())

    @property
    def has_effect(self) -> bool:
        """Not on a side that has no use for the key, as AdamW has none for a momentum."""
        return len(set(self._costs().values())) > 1

    def doubt(self, who: str) -> str | None:
        """Why the chosen value may not be the best, if it may not."""
        key = bare(self._grid.key)
        value, widen = self.choice
        if math.isinf(self._costs()[value][0]):
            return f"{who} diverged at every value of {key}. Try other values."
        return widen and f"{who} does best at {key}={value}, at the edge of the grid. Add a {widen} value."

    def _costs(self) -> dict[str, tuple[float, ...]]:
        """A tie in a coarse score goes to the lower loss."""
        return {value: (fmean(of.costs(_split(of))), _mean(of, "loss")) for value, of in self.trials.items()}

    def report(self) -> dict[str, Any]:
        trials = [
            {"value": self._grid.values[value], "jobs": [job.number for job in of.jobs], "score": _mean(of, of.metric)}
            for value, of in self.trials.items()
            if of.outcomes
        ]
        if not (self.is_over and self.has_effect):
            return {"trials": trials}
        return {"tuned": self._grid.values[self.choice.value], "trials": trials}  # which may be null


def _split(trial: Side) -> str:
    """A script may print only one score."""
    return "test" if trial.config.script.command and not trial.config.script.val_score else "val"


def _mean(trial: Side, metric: str) -> float:
    return fmean(trial.score_in(outcome.summary, _split(trial), metric) for outcome in trial.outcomes)
