"""Whether two trainings end the same, from their losses seed by seed: two one-sided t-tests (Schuirmann, 1987)."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr, stdtrit

from lockstep.core.errors import UserError

FIRST_LOOK = 3  # the seeds with which a verdict that adds seeds begins
MOST_SEEDS = 1000
_ERROR_RATE = 0.05  # at each end of the interval
_POWER = 0.8
_WIDE_MARGIN = 0.2  # from here on, a margin is probably a percentage
_SIMULATIONS = 40_000


@dataclass(frozen=True)
class Verdict:
    """What `verdict` found. Gaps are shares of the baseline's loss, and positive where the candidate is worse.

    Attributes:
        outcome: "same" if the interval lies within the margin, "worse" or "better" if it lies wholly beyond it, and
            otherwise "undecided".
        gap: The mean of `gaps`. It is infinite if the candidate diverged.
        interval: The 90% confidence interval of the true gap.
        gaps: The gap for each seed.
        more_seeds: If it is undecided, about how many more seeds would decide it. None if that cannot be told, or if
            it would take over 1,000.
    """

    outcome: Literal["same", "worse", "better", "undecided"]
    gap: float
    interval: tuple[float, float]
    gaps: tuple[float, ...]
    more_seeds: int | None = None

    def __str__(self) -> str:
        if math.isinf(self.gap):
            return f"{self.outcome}: the candidate diverged"
        low, high = self.interval
        between = f", between {low:+.2%} and {high:+.2%}" if math.isfinite(low) else ""
        return f"{self.outcome}: a gap of {self.gap:+.2%}{between}"


def verdict(
    baseline: Iterable[float], candidate: Iterable[float], margin: float = 0.0025, *, max_seeds: int | None = None
) -> Verdict:
    """Decide whether a change to a training leaves its held-out loss the same, within a margin.

    A candidate whose true gap is at the margin or beyond it is called the same at most one time in twenty.

    Args:
        baseline: The final held-out loss for each seed, without the change.
        candidate: The same with the change, for the same seeds in the same order. If one is not finite, the candidate
            has diverged and is worse.
        margin: The largest gap that does not matter, as a share of the baseline's loss.
        max_seeds: Give it if you add seeds until the outcome is decided: the most that you would train. The interval
            then widens so that the error rate holds over all calls together, from the third seed on.

    Returns:
        An object whose `outcome` is "same", "worse", "better" or "undecided". Its `gap` is the mean of `gaps`, which
        are the candidate's excess loss for each seed as a share of the baseline's, and `interval` is the gap's 90%
        confidence interval. If it is undecided, `more_seeds` estimates how many more would decide it.

    Example:
        >>> result = verdict([1.871, 1.889, 1.864, 1.880], [1.872, 1.891, 1.864, 1.882], margin=0.0025)
        >>> result.outcome, round(result.gap, 4)
        ('same', 0.0007)
    """
    before, after = _losses("baseline", baseline), _losses("candidate", candidate)
    found = decide(before, after, margin, max_seeds=max_seeds)
    for doubt in filter(None, [doubt_about_margin(margin), _doubt_about_losses(before, after)]):
        warnings.warn(doubt, stacklevel=2)
    return found


def doubt_about_margin(margin: float) -> str:
    if margin < _WIDE_MARGIN:
        return ""
    return f"A margin of {margin:g} is {margin:.0%} of the loss. For {margin:g}%, give {margin / 100:g}."


def _doubt_about_losses(baseline: NDArray[np.float64], candidate: NDArray[np.float64]) -> str:
    if (baseline == candidate).all():
        return "Every loss is exactly the baseline's. Check that the change has any effect."
    if len(baseline) > 1 and (baseline == baseline[0]).all() and (candidate == candidate[0]).all():
        return "Every seed has the same loss, so this is one sample. Check that the seed reaches your training."
    return ""


def decide(
    baseline: Iterable[float], candidate: Iterable[float], margin: float = 0.0025, *, max_seeds: int | None = None
) -> Verdict:
    """`verdict` without its warnings, for the commands, which have remarks of their own."""
    if not isinstance(margin, Real) or not 0 < margin < 1:
        raise UserError(f"margin is a share of the loss, above 0 and below 1, not {margin!r}. For 0.25%, give 0.0025.")
    if max_seeds is not None and max_seeds not in range(FIRST_LOOK, MOST_SEEDS + 1):
        raise UserError(f"max_seeds must be a whole number from {FIRST_LOOK} to {MOST_SEEDS}, not {max_seeds!r}.")
    gaps = _gaps(_losses("baseline", baseline), _losses("candidate", candidate))
    seeds = len(gaps)
    if max_seeds and seeds > max_seeds:
        raise UserError(f"There are {seeds} seeds, and max_seeds is {max_seeds}. Raise it.")
    if np.isinf(gaps).any():
        return Verdict("worse", math.inf, (math.inf, math.inf), tuple(gaps.tolist()))

    gap = float(gaps.mean())
    if seeds < (FIRST_LOOK if max_seeds else 2):
        return Verdict("undecided", gap, (-math.inf, math.inf), tuple(gaps.tolist()))
    level = _level_of_each_look(int(max_seeds)) if max_seeds else _ERROR_RATE
    deviation = float(gaps.std(ddof=1))
    radius = float(stdtrit(seeds - 1, 1 - level)) * deviation / math.sqrt(seeds)
    low, high = gap - radius, gap + radius
    found = gap, (low, high), tuple(gaps.tolist())
    if -margin < low and high < margin:
        return Verdict("same", *found)
    if low > margin:
        return Verdict("worse", *found)
    if high < -margin:
        return Verdict("better", *found)
    return Verdict("undecided", *found, _more_seeds(seeds, deviation, abs(abs(gap) - margin), level))


def _losses(name: str, given: Iterable[float]) -> NDArray[np.float64]:
    try:
        return np.array([float(loss) for loss in given])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} must have one number for each seed: its final loss. {error}") from error


def _gaps(baseline: NDArray[np.float64], candidate: NDArray[np.float64]) -> NDArray[np.float64]:
    if len(baseline) != len(candidate) or not len(baseline):
        raise UserError(
            f"The baseline has {len(baseline)} losses and the candidate {len(candidate)}. Give both one for each seed."
        )
    if not np.isfinite(baseline).all() or not baseline.all():
        raise UserError("A loss of the baseline is 0 or not finite, so no gap can be a share of it.")
    return np.where(np.isfinite(candidate), (candidate - baseline) / np.abs(baseline), math.inf)


@cache
def _level_of_each_look(max_seeds: int) -> float:
    """The level at which t-tests after every seed together err in 5% of trials (Pocock, 1977).

    For t-tests it has no closed form. It is the 5% quantile of a trial's smallest p-value, where there is no effect.
    """
    generator = np.random.default_rng(0)
    sums, squares = np.zeros((2, _SIMULATIONS))
    smallest = np.ones(_SIMULATIONS)
    for seeds in range(1, max_seeds + 1):
        draws = generator.standard_normal(_SIMULATIONS)
        sums += draws
        squares += draws**2
        if seeds >= FIRST_LOOK:
            t = sums / np.sqrt((seeds * squares - sums**2) / (seeds - 1))
            tail = t > 1  # the others are far from any level, and their p-values would take most of the time
            smallest[tail] = np.minimum(smallest[tail], stdtr(seeds - 1, -t[tail]))
    return float(np.quantile(smallest, _ERROR_RATE))


def _more_seeds(seeds: int, deviation: float, distance: float, level: float) -> int | None:
    """Estimate the further seeds that would decide it four times in five, if the true gap is the one seen."""
    totals = np.arange(seeds + 1, MOST_SEEDS + 1)
    reach = (stdtrit(totals - 1, 1 - level) + ndtri(_POWER)) * deviation / np.sqrt(totals)
    enough = totals[reach < distance]
    return int(enough[0]) - seeds if len(enough) else None
