"""The batches of a user's DataLoader, by step and for each member."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from lockstep.core.batch import IGNORED, Batch, EvalBatch, EvalSplit, Uncollated
from lockstep.core.errors import UserError
from lockstep.core.world import ALONE, World
from lockstep.data.dataset import DataSet, Split
from lockstep.data.source import Samples, Stream


class UsersLoader:
    """It reads on from step to step. Any other step is found by starting again, which gives the same batch."""

    def __init__(self, data: DataSet, seeds: Sequence[int], max_steps: int | None, world: World = ALONE) -> None:
        assert data.source
        if data.is_endless and max_steps is None:
            raise UserError(
                "The data is a stream with no known end. Give the length of the training as train.max_steps. If it "
                "does end, give it a __len__ or add data.reading=once."
            )
        if len(set(world.gather(data.digest))) > 1:
            raise UserError("The ranks read different data. Give each all of it, since Lockstep divides every batch.")
        self._data = data
        self._source = data.source
        self._world = world
        self._sharing = world
        self._seeds = seeds[:1] if len(set(seeds)) == 1 else seeds
        self.steps_per_epoch = data.source.steps_per_epoch or max_steps or 1
        size = data.source.loader.batch_size
        if isinstance(data.source, Stream):
            self.batch_sizes = {size or 1}
        else:
            self.batch_sizes = set(map(len, data.source.first_epoch()))
        self.batch_size = max(self.batch_sizes)
        self._next = 0
        self._reading: list[Iterator[Samples]] = []

    def batch(self, step: int) -> Batch:
        if step != self._next:
            self._reading = [self._source.batches(seed, step - 1, self._sharing) for seed in self._seeds]
        self._next = step + 1
        collate = self._data.train.inputs.collate
        each = [
            Batch(Uncollated(samples, collate), torch.zeros(len(samples)), shard)
            for shard, samples in map(next, self._reading)
        ]
        return each[0]._replace(each=each if each[1:] else ())

    def of_members(self, members: range) -> "UsersLoader":
        part = copy.copy(self)
        part._sharing = ALONE
        part._next = 0
        part._seeds = self._seeds if len(self._seeds) == 1 else [self._seeds[member] for member in members]
        return part

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        held_out = {"val": self._data.val, "test": self._data.test}
        return {name: partial(self._scored, split, batch_size) for name, split in held_out.items() if split}

    def _scored(self, split: Split, batch_size: int) -> Iterator[EvalBatch]:
        counted = torch.arange(split.size)
        if self._data.classes and not self._data.whole_batches:
            counted = counted[split.labels.cpu() != IGNORED]
        own = counted.split(split.inputs.loader.batch_size or batch_size)[self._world.rank :: self._world.size]
        for samples, (inputs, labels) in zip(own, split.inputs.batches(own), strict=True):
            yield EvalBatch(inputs, labels.long() if self._data.binary else labels, keys=samples)
