"""The paired differences of a sweep over seeds: each setting against the first, seed by seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.report.ranking import Setting, any_stopped
from lockstep.report.verdict_text import with_interval


@dataclass(frozen=True)
class Pairing:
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
