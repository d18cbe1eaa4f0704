"""Whether two trainings end the same, from their losses seed by seed: two one-sided t-tests (Schuirmann, 1987).

The gap is a ratio of means. A mean of ratios would be biased upwards by the noise in the baseline.
"""

import math
import warnings
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cache, partial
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
_MANY_LOOKS = 20  # seeds, beyond which the level of each look falls only slowly
_WIDE_MARGIN = 0.2  # from here on, a margin is probably a percentage
_SIMULATIONS = 40_000
# A log-normal loss has a skewness of three times its relative spread. The samples that mislead have missed the tail,
# and so understate both. These factors make up for that, by simulation.
_SKEW_BY_SPREAD, _SKEW_BY_SAMPLE = 18, 1.2
_ONE_SAMPLE = (
    "Every seed has the same loss, so this is one sample. Check that the seed reaches your training or, if nothing in "
    "it is random, pass deterministic=True."
)


@dataclass(frozen=True)
class Verdict:
    """What `verdict` found. Gaps are shares of the baseline's mean loss, and positive where the candidate is worse.

    Attributes:
        outcome: "same" if the interval lies within the margin, "worse" or "better" if it lies wholly beyond it, and
            otherwise "undecided".
        gap: The mean of `gaps`. It is infinite if the candidate diverged.
        interval: The 90% confidence interval of the true gap.
        gaps: The gap for each seed.
        more_seeds: If it is undecided, about how many more seeds would decide it. None if that cannot be told, or if
            it would take over 1,000.
        reason: Why it is undecided, if more seeds would not help.
    """

    outcome: Literal["same", "worse", "better", "undecided"]
    gap: float
    interval: tuple[float, float]
    gaps: tuple[float, ...]
    more_seeds: int | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if math.isinf(self.gap):
            return f"{self.outcome}: the candidate diverged"
        low, high = self.interval
        between = f", between {low:+.2%} and {high:+.2%}" if math.isfinite(low) else ""
        return f"{self.outcome}: a gap of {self.gap:+.2%}{between}" + (f". {self.reason}" if self.reason else "")


def verdict(
    baseline: Iterable[float],
    candidate: Iterable[float],
    margin: float = 0.0025,
    *,
    max_seeds: int | None = None,
    deterministic: bool = False,
    higher_is_better: bool = False,
) -> Verdict:
    """Decide whether a change to a training leaves its held-out loss the same, within a margin.

    A candidate whose true gap is at the margin or beyond it is called the same at most one time in twenty.

    Args:
        baseline: The final held-out loss for each seed, without the change. Both may be dicts by seed.
        candidate: The same with the change, for the same seeds in the same order. If one is not finite, the candidate
            has diverged and is worse.
        margin: The largest gap that does not matter, as a share of the baseline's loss.
        max_seeds: Give it if you add seeds until the outcome is decided: the most that you would train. The interval
            then widens so that the error rate holds over all calls together, from the third seed on.
        deterministic: True if nothing in the training is random. Otherwise losses that do not vary with the seed
            decide nothing.
        higher_is_better: True for a score such as an accuracy, in place of a loss. A positive gap is still worse.

    Returns:
        An object whose `outcome` is "same", "worse", "better" or "undecided". Its `gap` is the mean of `gaps`, which
        are the candidate's excess loss for each seed as a share of the baseline's mean, and `interval` is the gap's
        90% confidence interval. If it is undecided, `more_seeds` estimates how many more would decide it, or `reason`
        says why none would.

    Example:
        >>> result = verdict([1.871, 1.889, 1.864, 1.880], [1.872, 1.891, 1.864, 1.882], margin=0.0025)
        >>> result.outcome, round(result.gap, 4)
        ('same', 0.0007)
    """
    if isinstance(baseline, Mapping) and isinstance(candidate, Mapping) and baseline.keys() == candidate.keys():
        baseline, candidate = baseline.values(), [candidate[seed] for seed in baseline]
    before, after = _losses("baseline", baseline), _losses("candidate", candidate)
    sign = -1 if higher_is_better else 1
    found = decide(sign * before, sign * after, margin, max_seeds=max_seeds)
    if doubt := doubt_about_margin(margin):
        warnings.warn(doubt, stacklevel=2)
    is_one_sample = len(before) > 1 and np.ptp(before) == 0 and math.isfinite(found.gap) and np.ptp(after) == 0
    if is_one_sample and found.gap and not deterministic:
        return Verdict("undecided", found.gap, (-math.inf, math.inf), found.gaps, reason=_ONE_SAMPLE)
    return found


def doubt_about_margin(margin: float) -> str:
    if margin < _WIDE_MARGIN:
        return ""
    return f"A margin of {margin:g} is {margin:.0%} of the loss. For {margin:g}%, give {margin / 100:g}."


def decide(
    baseline: Iterable[float], candidate: Iterable[float], margin: float = 0.0025, *, max_seeds: int | None = None
) -> Verdict:
    """The statistics alone, for the commands, which know that the seed reaches the training."""
    if not isinstance(margin, Real) or not 0 < margin < 1:
        raise UserError(f"margin is a share of the loss, above 0 and below 1, not {margin!r}. For 0.25%, give 0.0025.")
    if max_seeds is not None and max_seeds not in range(FIRST_LOOK, MOST_SEEDS + 1):
        raise UserError(f"max_seeds must be a whole number from {FIRST_LOOK} to {MOST_SEEDS}, not {max_seeds!r}.")
    before = _losses("baseline", baseline)
    gaps = paired_gaps(before, _losses("candidate", candidate))
    seeds = len(gaps)
    if max_seeds and seeds > max_seeds:
        raise UserError(f"There are {seeds} seeds, and max_seeds is {max_seeds}. Raise it.")
    if np.isinf(gaps).any():
        return Verdict("worse", math.inf, (math.inf, math.inf), tuple(gaps.tolist()))

    gap = float(gaps.mean())
    if seeds < (FIRST_LOOK if max_seeds else 2):
        return Verdict("undecided", gap, (-math.inf, math.inf), tuple(gaps.tolist()))
    level = level_of_each_look(int(max_seeds)) if max_seeds else _ERROR_RATE
    errors = residuals(gaps, np.abs(before))
    low, high = interval(gap, errors, effective_seeds(before), level, smaller=min(max(1 + gap, 0.1), 1))
    found = gap, (low, high), tuple(gaps.tolist())
    if -margin < low and high < margin:
        return Verdict("same", *found)
    if low > margin:
        return Verdict("worse", *found)
    if high < -margin:
        return Verdict("better", *found)
    needed = partial(_more_seeds, seeds, _deviation(errors), abs(abs(gap) - margin))
    more = needed(level)
    if more and max_seeds and max_seeds < min(seeds + more, _MANY_LOOKS):  # a higher max_seeds widens the interval
        more = needed(level_of_each_look(_MANY_LOOKS))
    return Verdict("undecided", *found, more)


def _losses(name: str, given: Iterable[float]) -> NDArray[np.float64]:
    if isinstance(given, Mapping | Set | str) or hasattr(given, "columns"):  # whose iteration gives other things
        raise UserError(
            f"{name} is a {type(given).__name__}. Give two lists of losses, or two dicts of the same seeds."
        )
    try:
        return np.array([float(loss) for loss in given])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} must have one number for each seed: its final loss. {error}") from error


def paired_gaps(baseline: NDArray[np.float64], candidate: NDArray[np.float64]) -> NDArray[np.float64]:
    if len(baseline) != len(candidate) or not len(baseline):
        raise UserError(
            f"The baseline has {len(baseline)} losses and the candidate {len(candidate)}. Give both one for each seed."
        )
    if not np.isfinite(baseline).all() or not baseline.all():
        raise UserError("A loss of the baseline is 0 or not finite, so no gap can be a share of it.")
    return np.where(np.isfinite(candidate), (candidate - baseline) / np.abs(baseline).mean(), math.inf)


def residuals(gaps: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The jackknife's residuals. They allow for the noise in the baseline's mean, and for a seed that dominates it."""
    seeds = len(gaps)
    return (gaps - gaps.mean() * sizes / sizes.mean()) * (seeds - 1) / seeds / (1 - sizes / sizes.sum())


def effective_seeds(losses: NDArray[np.float64]) -> float:
    """Fewer than there are, where a few dominate the mean (Kish)."""
    return max(2, np.abs(losses).sum() ** 2 / (losses @ losses))


def interval(
    estimate: float, errors: NDArray[np.float64], effective: float, level: float, smaller: float = 1
) -> tuple[float, float]:
    """From an estimate's `residuals`. `smaller` is the smaller of the two losses, as a share of the baseline's."""
    deviation = _deviation(errors)
    skew = float((errors**3).mean()) / deviation**3 if deviation else 0
    below, above = (
        _quantile(effective, level, _SKEW_BY_SPREAD * (deviation / smaller) + _SKEW_BY_SAMPLE * max(side * skew, 0))
        for side in (-1, 1)
    )
    return estimate - below * deviation / math.sqrt(len(errors)), estimate + above * deviation / math.sqrt(len(errors))


def _deviation(errors: NDArray[np.float64]) -> float:
    return math.sqrt(errors @ errors / (len(errors) - 1))


def _quantile(seeds: float, level: float, skew: float) -> float:
    """Student's, with the first term of its Edgeworth expansion for a tail on this side (Johnson, 1978)."""
    return float(stdtrit(seeds - 1, 1 - level) + skew * (2 * ndtri(level) ** 2 + 1) / (6 * math.sqrt(seeds)))


@cache
def level_of_each_look(max_seeds: int) -> float:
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
