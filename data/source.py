"""Reading a user's DataLoader so that each batch follows from a seed and its position.

Lockstep keeps the loader's dataset, batch sampler, workers and `collate_fn`, and joins them itself. Samples are
collated last, so that a batch can be divided among ranks and micro-batches. A loader's own stored state
would tie a run to its number of ranks and workers.
"""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset
from torch.utils.data.sampler import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from lockstep.core.batch import IGNORED, Batch, BatchShard, EvalBatch, Inputs, Uncollated
from lockstep.core.containers import copied, moved
from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers
from lockstep.core.world import World
from lockstep.data.dataset import Split
from lockstep.data.loader import BatchSource
from lockstep.data.samples import inputs_and_label
from lockstep.modules.spec import seed_host

Read = tuple[int, Any]  # a seed for the sample's transforms, and its key in the dataset
Samples = tuple[BatchShard, list[Any]]  # a rank's part of a batch
OWN_TEST = "Let data._target_ take an argument called train, and give the test set for train=False."
_WORKER_SETTINGS = ("num_workers", "worker_init_fn", "prefetch_factor", "multiprocessing_context", "timeout")


@dataclass(frozen=True)
class Source:
    """The training batches of a loader whose dataset has keys."""

    loader: DataLoader[Any]

    @cached_property
    def steps_per_epoch(self) -> int | None:
        """None if no end is known."""
        if isinstance(self.loader.batch_sampler, Sized):
            with suppress(TypeError):  # torch's batch sampler asks its sampler, which may have no length
                return len(self.loader)
        steps = sum(1 for _ in itertools.islice(next(self._epochs(0)), self._most_batches + 1))
        return steps if steps <= self._most_batches else None

    @property
    def _most_batches(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]

    def batches(self, seed: int, start: int, world: World) -> Iterator[Samples]:
        """Without an end, from batch number `start`, counting from 0 and over all epochs."""
        for epoch, keys in enumerate(self._epochs(seed)):
            reads = _with_seeds(keys, seed, epoch)
            start -= sum(1 for _ in itertools.islice(reads, start))
            if not start:
                shards, parts = itertools.tee((BatchShard(len(batch), world), batch) for batch in reads)
                own = read(self.loader, (batch[shard.samples] for shard, batch in parts))
                yield from zip((shard for shard, _ in shards), own, strict=True)

    @cached_property
    def batch_sizes(self) -> set[int]:
        return set(map(len, self._first_epoch()))

    def keys(self) -> Sequence[Any]:
        """Those of the samples that the loader gives."""
        sampler: Any = getattr(self.loader.batch_sampler, "sampler", self.loader.batch_sampler)
        if type(sampler) in (RandomSampler, SequentialSampler) or getattr(sampler, "replacement", False):
            return range(len(self.loader.dataset))  # type: ignore[arg-type]
        return sorted({int(key) if isinstance(key, Tensor) else key for batch in self._first_epoch() for key in batch})

    def only(self, keys: Sequence[Any]) -> "Source":
        """The same loader for a part of its samples."""
        loader = self.loader
        given: Any = loader.sampler
        sampler: Any = None
        takes_each_once = (
            type(given) is RandomSampler and not given.replacement and len(given) == len(given.data_source)
        )
        if type(given) is WeightedRandomSampler:
            kept = torch.zeros_like(given.weights).index_fill(0, torch.tensor(keys), 1)
            count = round(given.num_samples * len(keys) / len(kept))
            sampler = WeightedRandomSampler((given.weights * kept).tolist(), count, given.replacement, given.generator)
        elif type(given) is SequentialSampler:
            sampler = keys
        elif type(given) is SubsetRandomSampler or takes_each_once:
            sampler = SubsetRandomSampler(keys, given.generator)
        if sampler is None or not loader.batch_size:
            raise UserError(
                f"No samples can be held out of a DataLoader with this sampler. {OWN_TEST} Set no data.val_fraction."
            )
        settings = {name: getattr(loader, name) for name in ("collate_fn", "drop_last", "generator", *_WORKER_SETTINGS)}
        return Source(DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **settings))

    def _first_epoch(self) -> list[list[Any]]:
        """The keys of each batch. A sampler without an end gives as many batches as the dataset has samples."""
        return list(itertools.islice(next(self._epochs(0)), self.steps_per_epoch or self._most_batches))

    def _epochs(self, seed: int) -> Iterator[Iterable[list[Any]]]:
        """A sampler with a generator of its own gives the order that it would give in a plain loop."""
        loader = self.loader
        sampler: Any
        sampler, generator = copy.deepcopy(
            (loader.batch_sampler, loader.generator), {id(loader.dataset): loader.dataset}
        )
        for epoch in itertools.count():
            _set_epoch(epoch, sampler, getattr(sampler, "sampler", None), loader.dataset)
            if generator:
                torch.empty((), dtype=torch.int64).random_(generator=generator)  # as a DataLoader does, for its workers
            yield _seeded(sampler, seed, epoch, Purpose.ORDER)


@dataclass(frozen=True)
class IterableSource(Source):
    """The training batches of a loader whose dataset can only be iterated. A resume reads it again up to its place."""

    make: Callable[[], DataLoader[Any]] = field(kw_only=True)  # anew, since an iteration may change its dataset
    steps: int | None = None  # of a pass, if it is known to end
    held_out: Callable[[int, Any], bool] | None = None  # whether the sample at a position is kept for scoring
    held_out_seed: int = 0  # under which alone those positions hold

    @property
    def steps_per_epoch(self) -> int | None:
        return self.steps

    @property
    def batch_sizes(self) -> set[int]:
        return {self.loader.batch_size or 1}

    def head(self, seed: int, most: int) -> list[Any]:
        return list(itertools.islice(itertools.chain.from_iterable(self.samples(seed)), most))

    def samples(self, seed: int, epoch: int = 0, loader: DataLoader[Any] | None = None) -> Iterator[list[Any]]:
        """One pass, in the loader's batches."""
        loader = self.make() if loader is None else loader
        _set_epoch(epoch, loader.dataset)
        uncollated = _like(loader, loader.dataset, batch_size=loader.batch_size, drop_last=loader.drop_last)
        return map(_received, _seeded(uncollated, seed, epoch, Purpose.TRANSFORM))

    def batches(self, seed: int, start: int, world: World) -> Iterator[Samples]:
        for batch in itertools.islice(self._whole_batches(seed), start, None):
            shard = BatchShard(len(batch), world)
            yield shard, batch[shard.samples]

    def _whole_batches(self, seed: int) -> Iterator[list[Any]]:
        loader = self.make()
        for epoch in itertools.count():
            batches = self._without_held_out() if self.held_out else self.samples(seed, epoch, loader)
            if (first := next(batches, None)) is None:
                raise UserError("The stream gives no samples when it is read again. Lower train.max_steps.")
            yield from itertools.chain([first], batches)

    def _without_held_out(self) -> Iterator[list[Any]]:
        """Every pass is the one in which the held-out samples were chosen."""
        everything = enumerate(itertools.chain.from_iterable(self.samples(self.held_out_seed)))
        kept = (sample for position, sample in everything if self.held_out and not self.held_out(position, sample))
        return iter(BatchSampler(kept, self.loader.batch_size or 1, self.loader.drop_last))


def read(loader: DataLoader[Any], batches: Iterable[Sequence[Read]]) -> Iterator[list[Any]]:
    """The samples of each batch, read by the loader's workers."""
    return map(_received, _like(loader, _Seeded(loader.dataset), batch_sampler=batches))


class _Seeded(Dataset[Any]):
    """A sample's transforms draw the same numbers in any worker and on any rank."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Read) -> Any:
        seed_host(index[0])
        return self._dataset[index[1]]


def _like(loader: DataLoader[Any], dataset: Any, **batching: Any) -> DataLoader[Any]:
    """With a generator for the workers' seeds only if they iterate, so that nothing else draws from the global one."""
    settings = {name: getattr(loader, name) for name in _WORKER_SETTINGS}
    generator = None if isinstance(dataset, IterableDataset) else torch.Generator()
    return DataLoader(
        dataset, collate_fn=partial(_sent, loader.num_workers), generator=generator, **settings, **batching
    )


def _sent(workers: int, samples: list[Any]) -> Any:
    """A worker sends bytes. torch would take a file descriptor for each tensor, and pickle all that a view is of."""
    return pickle.dumps(copied(samples)) if workers else samples


def _received(sent: Any) -> list[Any]:
    return pickle.loads(sent) if isinstance(sent, bytes) else sent


def _seeded(batches: Iterable[Any], seed: int, epoch: int, purpose: Purpose) -> Iterator[Any]:
    """Iterate with the global generators seeded before each batch, since the steps between them seed those too."""
    first = int(integers(2**62, seed, purpose, epoch)[0])
    seed_host(first)
    for number, batch in enumerate(batches, 1):
        yield batch
        seed_host(first + number)


def _with_seeds(batches: Iterable[Sequence[Any]], seed: int, epoch: int) -> Iterator[list[Read]]:
    position = 0
    for keys in batches:
        seeds = integers(2**62, seed, Purpose.TRANSFORM, epoch, position + np.arange(len(keys)))
        yield list(zip(seeds.tolist(), keys, strict=True))
        position += len(keys)


def _set_epoch(epoch: int, *parts: Any) -> None:
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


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
        if self.data.is_endless and self.max_steps is None:
            raise UserError(
                "The data is a stream with no known end. Give the length of the training as train.max_steps. If it "
                "does end, give it a __len__ or add data.reading=once."
            )
        self.steps_per_epoch = self.source.steps_per_epoch or self.max_steps or 1
        self.batch_sizes = self.source.batch_sizes
        self.batch_size = max(self.batch_sizes)
        self._next = 0
        self._reading: list[Iterator[Samples]] = []

    def samples_in(self, steps: int) -> int | None:
        return super().samples_in(steps) if self.source.loader.batch_size else None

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
