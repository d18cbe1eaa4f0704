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


@dataclass(frozen=True, eq=False)
class Sampler:
    samples: int
    bootstrap: bool = False
    folds: int | None = None
    seed: int = 0  # of the folds
    groups: Indices | None = None  # each sample's. A fold or a resample takes whole groups

    def __post_init__(self) -> None:
        if self.folds and self.folds > self.samples:
            raise UserError(f"kfold cannot cut {self.samples} samples into {self.folds} folds. Lower ensemble.size.")
        if self.folds and self.groups is not None and self.folds > (count := len(self._sizes)):
            raise UserError(f"kfold cannot cut {count} groups into {self.folds} folds. Lower ensemble.size.")

    @property
    def resamples(self) -> bool:
        return self.bootstrap or self.folds is not None

    @property
    def slots(self) -> int:
        """So that all members step together, one whose fold is not the smallest sees a few samples twice."""
        return self.samples - int(np.diff(self._folded[1]).min()) if self.folds else self.samples

    def samples_at(self, slots: Indices, seeds: Indices, folds: Indices) -> Indices:
        """The samples in `slots` [members, any], given each member's seed and fold as a column."""
        if self.bootstrap and self.groups is not None:
            each = zip(seeds[:, 0], np.broadcast_to(slots, (len(seeds), slots.shape[1])), strict=True)
            return np.stack([self._resample(seed)[own] for seed, own in each])
        if self.bootstrap:  # one resample for good: drawing afresh every epoch would be no bootstrap
            return integers(self.samples, seeds, Purpose.BOOTSTRAP, slots)
        if self.folds:
            dealt, edges = self._folded
            start, stop = edges[folds], edges[folds + 1]
            return dealt[(stop + slots % (self.samples - (stop - start))) % self.samples]
        return slots

    def unseen(self, seeds: Indices, folds: Indices) -> NDArray[np.bool_]:
        """[members, samples]: the samples of whose group each member never trains on any."""
        mask = np.ones((len(seeds), self.samples), bool)
        np.put_along_axis(mask, self._group[self.samples_at(np.arange(self.slots)[None], seeds, folds)], False, axis=1)
        return mask[:, self._group]

    @cached_property
    def _group(self) -> Indices:
        """Each sample's group, numbered from 0."""
        return np.arange(self.samples) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @cached_property
    def _sizes(self) -> Indices:
        return np.bincount(self._group)

    @cached_property
    def _by_group(self) -> Indices:
        return np.argsort(self._group, kind="stable")

    @cached_property
    def _folded(self) -> tuple[Indices, Indices]:
        """The samples, fold after fold, and the edges of the folds. Each group goes to the emptiest, largest first."""
        assert self.folds
        dealt = permutation(self.samples, self.seed, Purpose.FOLDS)
        if self.groups is None:
            return dealt, np.arange(self.folds + 1) * self.samples // self.folds
        shuffled = permutation(len(self._sizes), self.seed, Purpose.FOLDS)
        fold_of = np.empty_like(shuffled)
        filled = np.zeros(self.folds, np.int64)
        for group in shuffled[np.argsort(-self._sizes[shuffled], kind="stable")]:
            fold_of[group] = filled.argmin()
            filled[fold_of[group]] += self._sizes[group]
        return dealt[np.argsort(fold_of[self._group[dealt]], kind="stable")], np.append(0, filled.cumsum())

    def _resample(self, seed: int) -> Indices:
        """The samples of groups that are drawn with replacement, until the slots are full."""
        slots = np.arange(self.samples)
        drawn = integers(len(self._sizes), seed, Purpose.BOOTSTRAP, slots)
        ends = self._sizes[drawn].cumsum()
        draw = np.searchsorted(ends, slots, side="right")
        return self._by_group[self._sizes.cumsum()[drawn[draw]] - (ends[draw] - slots)]
