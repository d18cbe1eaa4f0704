"""What a data loader hands to an engine, and how an update's samples fall to ranks and micro-batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.core.trees import tree_map
from lockstep.core.world import ALONE, World

Inputs = Any  # a tensor, or tuples and dicts of tensors, each with a row for every sample; or what a collate_fn makes
IGNORED = -100  # the label of a sample that counts for nothing, as in torch's losses


class BatchShard(NamedTuple):
    """One rank's part of an update. Parts differ by a sample at most, and none is dropped or counted twice."""

    total: int  # samples, over all ranks
    world: World = ALONE

    def _start(self, rank: int) -> int:
        even, left_over = divmod(self.total, self.world.size)
        return rank * even + min(rank, left_over)

    @property
    def own(self) -> int:
        """The number of samples that this rank has."""
        return self._start(self.world.rank + 1) - self._start(self.world.rank)

    @property
    def samples(self) -> slice:
        """The samples that this rank loads. A rank without any borrows one, so that it can still make a pass."""
        return slice(self._start(self.world.rank), self._start(self.world.rank + 1)) if self.own else slice(0, 1)

    def micro_batches(self, size: int) -> list[tuple[slice, float]]:
        """Cut this rank's samples into micro-batches, each with its share of the whole batch.

        Ranks that shard a model must make equally many passes, so one that runs out makes a pass with a share of 0.
        """
        own = self.own
        parts = []
        for start in range(0, math.ceil(self.total / self.world.size), size):
            stop = min(start + size, own)
            parts.append((slice(start, stop), (stop - start) / self.total) if stop > start else (slice(0, 1), 0.0))
        return parts


def all_micro_batches(total: int, size: int, ranks: int) -> dict[tuple[int, int], slice]:
    """Where each micro-batch that has samples lies in the whole batch, by rank and number."""
    found = {}
    for rank in range(ranks):
        shard = BatchShard(total, World(rank, ranks))
        for number, (samples, share) in enumerate(shard.micro_batches(size)):
            if share:
                found[rank, number] = slice(shard.samples.start + samples.start, shard.samples.start + samples.stop)
    return found


@dataclass(frozen=True)
class Uncollated:
    """A DataLoader's samples, in place of a batch's inputs. Each micro-batch of them is collated by itself."""

    samples: Sequence[Any]
    collate: Callable[[Sequence[Any]], tuple[Inputs, Tensor]]

    def __getitem__(self, part: slice) -> "Uncollated":
        return Uncollated(self.samples[part], self.collate)


def collated(inputs: Inputs, targets: Tensor) -> tuple[Inputs, Tensor]:
    return inputs.collate(inputs.samples) if isinstance(inputs, Uncollated) else (inputs, targets)


class Batch(NamedTuple):
    """A rank's samples of one update, shaped [members, samples, ...]. A first axis of 1 is shared by all members."""

    inputs: Inputs
    targets: Tensor
    shard: BatchShard
    irregular: bool = False  # a step that was compiled for other batches of this size would not fit it
    each: Sequence["Batch"] = ()  # the members' own batches, where those cannot be stacked

    def only(self, member: int) -> "Batch":
        if isinstance(self.inputs, Uncollated):
            return self.each[member] if self.each else self
        return Batch(*self.of(slice(member, member + 1)), self.shard)

    def of(self, members: slice) -> tuple[Inputs, Tensor]:
        """The inputs and targets that some members train on, with a row for each."""
        count = members.stop - members.start
        return tree_map(lambda t: t.expand(count, *t.shape[1:]) if len(t) == 1 else t[members], self[:2])

    def member(self, member: int) -> tuple[Inputs, Tensor]:
        """One member's inputs and targets, without the member axis."""
        if isinstance(self.inputs, Uncollated):
            return self.only(member)[:2]

        def row(rows: Tensor) -> Tensor:
            return rows[member if member and len(rows) > 1 else 0]

        return tree_map(row, self.inputs), row(self.targets)


class EvalBatch(NamedTuple):
    """A batch to score. Unlike a `Batch` it has no member axis, since all members get the same samples."""

    inputs: Inputs
    labels: Tensor
    unseen: Tensor | None = None  # [members, samples]: who never trained on a sample, if these are training samples
    keys: Tensor | None = None  # the samples' positions, if their inputs have no one shape that a page could show


# This rank's batches. They are dealt out whole, so that no score depends on the number of ranks.
EvalSplit = Callable[[], Iterable[EvalBatch]]
