"""What a comparison finds, and the numbers in its sentences."""

import math
from dataclasses import dataclass

import numpy as np

from lockstep.scripts.record import Array

FP32 = 2.0**-24
FAULT = 0.1  # a comparison that could not see an error of this size must say so
SIDES = ("baseline", "candidate")


@dataclass(frozen=True)
class Finding:
    """One thing that was compared. `sentence` is about a difference, and is only shown for one."""

    step: int
    kind: str
    key: str  # the baseline's
    sentence: str
    error: float = math.inf
    tolerance: float = 0.0
    may_be_noise: bool = False  # a measurement of the noise could widen the tolerance
    undecided: bool = False  # the two could not be compared, and the sentence says why

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance


def norm(values: Array) -> float:
    return math.sqrt(np.square(values).sum())


def relative(error: float, size: float) -> float:
    if not math.isfinite(error):
        return math.inf
    return error / size if size else math.inf if error else 0.0


def distance(ours: Array, theirs: Array, least_size: float = 0.0) -> float:
    """The norm of the difference over the larger of the two norms. Infinities in the same places are equal."""
    if ours.shape != theirs.shape:
        return math.inf
    compared = np.isfinite(ours) | ((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    ours, theirs = ours[compared], theirs[compared]
    return relative(norm(ours - theirs), max(norm(ours), norm(theirs), least_size))


def by(error: float) -> str:
    if not math.isfinite(error):
        return "entirely"
    return f"by {error:.0%}" if error >= 0.1 else f"by {100 * error:.2g}%"


def times(factor: float) -> str:
    """As in "2.0 times", with enough digits to tell it from 1."""
    if abs(factor) >= 100:
        return f"{factor:,.0f} times"
    digits = 3 if abs(factor - 1) >= 0.05 else 1 - math.floor(math.log10(max(abs(factor - 1), 1e-9))) + 1
    return f"{float(f'{factor:.{digits}g}')} times"
