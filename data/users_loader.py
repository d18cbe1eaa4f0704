"""The batches of a user's DataLoader: to train on, by step and for each member, and to score."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lockstep.core.batch import IGNORED, Batch, EvalBatch, Inputs, Uncollated
from lockstep.core.containers import moved
from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers
from lockstep.data.dataset import Split
from lockstep.data.labels import inputs_and_label
from lockstep.data.loader import BatchSource
from lockstep.data.source import Samples, Source, read


@dataclass(frozen=True)
class LoadedRows:
    """Stands in for a split's inputs, which are read and collated whenever they are needed."""

    loader: DataLoader[Any]  # whose dataset has these keys
    keys: Sequence[Any]
    split: str
    sample_shape: tuple[int, ...] = ()
    label_type: torch.dtype | None = None  # None if the model or the objective gets the whole batch
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.keys), *self.sample_shape

    def to(self, device: torch.device, /) -> "LoadedRows":
        return replace(self, device=device)

    def collate(self, samples: Sequence[Any]) -> tuple[Inputs, Tensor]:
        batch = self.loader.collate_fn(list(samples))
        if self.label_type is None:
            return moved((batch, torch.zeros(len(samples))), self.device)
        inputs, labels = inputs_and_label(batch, "A batch")
        return moved((inputs, labels.reshape(len(samples)).to(self.label_type)), self.device)

    def seeds(self, positions: Iterable[int]) -> list[int]:
        """A sample's transforms draw the same numbers each time, and others than in any training batch."""
        return integers(
            2**62, Purpose.SCORING, ("train", "val", "test").index(self.split), np.fromiter(positions, int)
        ).tolist()

    def batches(self, positions: Sequence[Tensor], workers: bool = True) -> Iterator[tuple[Inputs, Tensor]]:
        parts = (part.tolist() for part in positions)
        reads = ([*zip(self.seeds(part), map(self.keys.__getitem__, part), strict=True)] for part in parts)
        return map(self.collate, read(self.loader if workers else DataLoader(self.loader.dataset), reads))


class LoadedSplit(Split):
    def take(self, samples: Tensor) -> tuple[Inputs, Tensor]:
        return next(self.inputs.batches([samples], workers=False))


@dataclass(eq=False)
class UsersLoader(BatchSource):
    """It reads on from step to step. Any other step is found by starting again, which gives the same batch."""

    is_regular = False  # a batch sampler may give a larger batch in a later epoch

    source: Source
    max_steps: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (steps := self.source.steps_per_epoch or self.max_steps):
            raise UserError(
                "The data is a stream with no known end. Give the length of the training as train.max_steps. If it "
                "does end, give it a __len__ or add data.reading=once."
            )
        self.steps_per_epoch = steps
        self.batch_sizes = self.source.batch_sizes
        self.batch_size = max(self.batch_sizes)
        self._next = 0
        self._reading: list[Iterator[Samples]] = []

    def batch(self, step: int) -> Batch:
        if step != self._next:
            self._reading = [self.source.batches(row.seed, step - 1, self._sharing) for row in self._rows]
        self._next = step + 1
        collate = self.data.train.inputs.collate
        each = [
            Batch(Uncollated(samples, collate), torch.zeros(len(samples)), shard)
            for shard, samples in map(next, self._reading)
        ]
        return each[0]._replace(each=each if each[1:] else ())

    def _scored(self, split: Split, batch_size: int) -> Iterator[EvalBatch]:
        counted = torch.arange(split.size)
        if self.data.classes and not self.data.whole_batches:
            counted = counted[split.labels.cpu() != IGNORED]
        own = counted.split(split.inputs.loader.batch_size or batch_size)[self.world.rank :: self.world.size]
        for samples, (inputs, labels) in zip(own, split.inputs.batches(own), strict=True):
            yield EvalBatch(inputs, labels.long() if self.data.binary else labels, keys=samples)
