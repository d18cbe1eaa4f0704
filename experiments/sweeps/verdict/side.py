"""The jobs of one setting in a verdict, seed by seed, and the score by which they are compared."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.experiments.executors import Job
from lockstep.experiments.running.manifest import Point
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.schema import Config


@dataclass(eq=False)
class Side:
    point: Point  # without the seed
    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.jobs[0].config

    @property
    def summary(self) -> dict[str, Any]:
        """That of the first seed, for what all of them share."""
        return self.outcomes[0].summary if self.outcomes else {}

    @property
    def metric(self) -> str:
        """The loss, unless the command names another score."""
        return "loss" if self.config.metric == "auto" else self.config.metric

    def score_in(self, summary: Mapping[str, Any], split: str = "test", metric: str | None = None) -> float:
        score = summary.get(split, {}).get(metric or self.metric)
        return math.inf if score is None or has_diverged(summary) else score

    def cost_in(self, summary: Mapping[str, Any], split: str = "test") -> float:
        """Less is better, so an accuracy is negated."""
        score = self.score_in(summary, split)
        first = self.outcomes[0]
        return first.cost_of(score) if first.metric == self.metric and math.isfinite(score) else score

    def costs(self, split: str = "test") -> list[float]:
        return [self.cost_in(outcome.summary, split) for outcome in self.outcomes]

    def failure(self, role: str = "") -> str | None:
        for job, outcome in zip(self.jobs, self.outcomes, strict=True):
            if "test" not in outcome.summary and not has_diverged(outcome.summary):
                return f"Job {job.number}{role} failed. Remove the cause, and run the command again."
        return None

    def obstacle_as_baseline(self) -> str | None:
        role = ", of the baseline,"
        for job, outcome, cost in zip(self.jobs, self.outcomes, self.costs(), strict=True):
            if has_diverged(outcome.summary):
                return f"Job {job.number}{role} diverged, so there is nothing to compare with."
            if not cost:
                return f"Job {job.number}{role} ended with a score of 0, of which no gap is a share. Use other data."
        return self.failure(role)


def has_diverged(summary: Mapping[str, Any]) -> bool:
    """An ensemble has if any member has, since its score leaves that member out."""
    return any(each.get("status") == "diverged" for each in (summary, *summary.get("members", ())))
