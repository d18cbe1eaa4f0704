"""Which samples each member trains on. Members hold indices, never copies of the data.

A member's epoch is a run through its slots, and each slot stands for one sample.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers, permutation

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Stream:
    """What sets one member's batches apart."""

    seed: int  # of the order, the resample and the augmentation
    fold: int = 0
    label_smoothing: float = 0.0


@dataclass(frozen=True)
class Sampler:
    samples: int
    bootstrap: bool = False
    folds: int | None = None
    seed: int = 0  # of the folds

    def __post_init__(self) -> None:
        if self.folds and self.folds > self.samples:
            raise UserError(f"kfold cannot cut {self.samples} samples into {self.folds} folds. Lower ensemble.size.")

    @property
    def resamples(self) -> bool:
        return self.bootstrap or self.folds is not None

    @property
    def slots(self) -> int:
        """Folds differ by a sample. So that all members step together, one with a larger fold sees a sample twice."""
        return self.samples - self.samples // self.folds if self.folds else self.samples

    def steps_per_epoch(self, batch_size: int, drop_last: bool) -> int:
        whole, rest = divmod(self.slots, batch_size)
        return whole + bool(rest and not drop_last)

    @cached_property
    def _dealt(self) -> Indices:
        return permutation(self.samples, self.seed, Purpose.FOLDS)

    def samples_at(self, slots: Indices, seeds: Indices, folds: Indices) -> Indices:
        """The samples in `slots` [members, any], given each member's seed and fold as a column."""
        if self.bootstrap:  # one resample for good: drawing afresh every epoch would be no bootstrap
            return integers(self.samples, seeds, Purpose.BOOTSTRAP, slots)
        if self.folds:
            start, stop = folds * self.samples // self.folds, (folds + 1) * self.samples // self.folds
            return self._dealt[(stop + slots % (self.samples - (stop - start))) % self.samples]
        return slots

    def unseen(self, seeds: Indices, folds: Indices) -> NDArray[np.bool_]:
        """[members, samples]: the samples that each member never trains on."""
        mask = np.ones((len(seeds), self.samples), bool)
        np.put_along_axis(mask, self.samples_at(np.arange(self.slots)[None], seeds, folds), False, axis=1)
        return mask
