"""What a data loader hands to an engine, and how an update's samples fall to ranks and micro-batches."""

import math
from typing import NamedTuple

from torch import Tensor

from lockstep.core.world import ALONE, World


class BatchShard(NamedTuple):
    """One rank's part of an update. Parts differ by a sample at most, and none is dropped or counted twice."""

    total: int  # samples, over all ranks
    world: World = ALONE

    def _start(self, rank: int) -> int:
        even, left_over = divmod(self.total, self.world.size)
        return rank * even + min(rank, left_over)

    @property
    def own(self) -> int:
        return self._start(self.world.rank + 1) - self._start(self.world.rank)

    @property
    def samples(self) -> slice:
        """Those that the rank loads. A rank without any borrows one, to have something to pass through the model."""
        return slice(self._start(self.world.rank), self._start(self.world.rank + 1)) if self.own else slice(0, 1)

    def cuts(self, micro_batch: int) -> list[tuple[slice, float]]:
        """The micro-batches within those samples, each with its weight in the mean over all ranks.

        Ranks that shard a model must make equally many passes, so one that runs out makes a pass that weighs nothing.
        """
        own, cuts = self.own, []
        for start in range(0, math.ceil(self.total / self.world.size), micro_batch):
            stop = min(start + micro_batch, own)
            cuts.append((slice(start, stop), (stop - start) / self.total) if stop > start else (slice(0, 1), 0.0))
        return cuts


class Batch(NamedTuple):
    """A rank's samples of one update, shaped [members, samples, ...]. A first axis of 1 is shared by all members."""

    inputs: Tensor
    targets: Tensor
    share: BatchShard

    def of(self, members: slice) -> tuple[Tensor, Tensor]:
        """The inputs and targets that some members train on, with a row for each."""
        count = members.stop - members.start
        inputs, targets = (t.expand(count, *t.shape[1:]) if len(t) == 1 else t[members] for t in self[:2])
        return inputs, targets
