"""How a gap moves across lengths, sizes or any other key, and how much more data would close it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lockstep.core.equivalence import effective_seeds, interval, level_of_each_look, paired_gaps, residuals

Pair = tuple[Sequence[float], Sequence[float]]  # the baseline's losses and the candidate's, by seed
_BENDS = "The gap moves, but ends about where it began, so no line describes it."


@dataclass(frozen=True)
class Trend:
    """`change` is that of the gap from the first value to the last, along the least-squares line."""

    outcome: Literal["grows", "shrinks", "flat", "undecided"] = "undecided"
    change: float = math.nan
    interval: tuple[float, float] = (-math.inf, math.inf)
    seeds: int = 0
    reason: str | None = None  # why it is undecided, if more seeds would not help


def are_numbers(values: Iterable[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def positions_of(values: Sequence[Any]) -> list[float]:
    """Of a key's values on a trend's axis: their logarithms if they have any, else the numbers, else their places."""
    if not are_numbers(values):
        return list(range(len(values)))
    return list(map(math.log if min(values) > 0 else float, values))


def trend(positions: Sequence[float], pairs: Sequence[Pair], margin: float, max_seeds: int) -> Trend:
    """There is a pair for each of the rising positions, all on the same seeds, so that each seed has its own line.

    It is flat if the line and every gap stay within the margin of the first gap. Otherwise it grows or shrinks if the
    interval leaves out 0.
    """
    baselines, candidates = np.array(pairs, dtype=np.float64).swapaxes(0, 1)
    seeds = baselines.shape[1]
    gaps = np.array(list(map(paired_gaps, baselines, candidates)))
    if not np.isfinite(gaps).all():
        return Trend(seeds=seeds, reason="It diverged at some of the values.")
    errors = np.array(list(map(residuals, gaps, np.abs(baselines))))
    effective = min(map(effective_seeds, baselines))

    def bounds(weights: NDArray[np.float64]) -> tuple[float, float]:
        return interval(float(weights @ gaps.mean(1)), weights @ errors, effective, level_of_each_look(max_seeds))

    centred = np.subtract(positions, np.mean(positions))
    line = centred / (centred @ centred) * np.ptp(positions)
    low, high = bounds(line)
    found = float(line @ gaps.mean(1)), (low, high), seeds
    first, *later = np.eye(len(positions))
    moves = [bounds(each - first) for each in later]
    is_level = -margin < low and high < margin
    if is_level and all(-margin < least and most < margin for least, most in moves):
        return Trend("flat", *found)
    if is_level and any(least > margin or most < -margin for least, most in moves):
        return Trend("undecided", *found, _BENDS)
    return Trend("grows" if low > 0 else "shrinks" if high < 0 else "undecided", *found)


def more_data(lengths: Sequence[float], pairs: Sequence[Pair]) -> list[float | None]:
    """For each of the rising lengths, the further share of data with which the candidate matches the baseline there.

    It is read from a monotone curve through the candidate's mean losses, against the logarithm of the length. It is
    None where that would be a forecast, and everywhere unless more data always helped the candidate.
    """
    from scipy.interpolate import PchipInterpolator  # which takes a while to load

    seeds = min(len(losses) for pair in pairs for losses in pair)
    baseline, candidate = np.array([[np.mean(losses[:seeds]) for losses in pair] for pair in pairs]).T
    if not (np.isfinite(candidate).all() and (np.diff(candidate) < 0).all()):
        return [None] * len(lengths)
    curve = PchipInterpolator(np.log(lengths), candidate, extrapolate=False)
    matches = (curve.solve(loss) for loss in baseline)
    return [math.exp(at[0]) / length - 1 if len(at) else None for at, length in zip(matches, lengths, strict=True)]
