"""A user's DataLoader as a data set. One pass finds its labels and its copies, and keeps none of its samples."""

import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lockstep.core.batch import Inputs
from lockstep.core.containers import moved
from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers
from lockstep.core.trees import leaves
from lockstep.data.dataset import DataSet, RegressionTarget, Split
from lockstep.data.duplicates import Contents, hash_of
from lockstep.data.identities import input_hashes, input_values, is_number, telling_copies, values_in
from lockstep.data.labels import Labels, inputs_and_label, stack_labels
from lockstep.data.source import OWN_TEST, WORKER_SETTINGS, Source, Stream, known_length, read
from lockstep.data.splitting import Holdout

log = logging.getLogger("lockstep.data")

HEAD = 5000  # the samples of a stream that are kept, to hold some out and to find its classes
_READ_AT_ONCE = 64
_COLUMNS = 32  # values of a sample, from which the chance of a repeat is estimated
_TEST_SEED = 2**63  # of a test stream, and of no job
_HOST = torch.device("cpu")


class _Scan(NamedTuple):
    """What one pass has found of each sample."""

    hashes: np.ndarray  # of the inputs
    columns: np.ndarray  # some of their values
    labels: list[Tensor | None]
    whole: list[int]  # hashes with the labels, unless the samples differ at each reading


@dataclass(frozen=True)
class LoadedRows:
    """Stands in for a split's inputs, which are read and collated whenever they are needed."""

    loader: DataLoader[Any]  # whose dataset has these keys
    keys: Sequence[Any]
    split: str
    sample_shape: tuple[int, ...] = ()
    label_type: torch.dtype | None = None  # None if the model or the objective gets the whole batch
    device: torch.device = _HOST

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


def from_loaders(
    makers: Mapping[str, Callable[[], DataLoader[Any]]],
    loaders: Mapping[str, DataLoader[Any]],
    holdout: Holdout,
    task: str,
) -> DataSet:
    """`loaders` has the `train` and any `test` one, and `makers` build each anew."""
    rows = {split: _rows(loader, makers[split], split, holdout.seed) for split, loader in loaders.items()}
    hashes, columns, found, whole = zip(*(_scan(own, task) for own in rows.values()), strict=True)
    sizes = {split: len(own.keys) for split, own in rows.items()}
    labels, classes, kind = _labels([label for own in found for label in own], loaders["train"].dataset, task)
    matrix = np.concatenate(columns).view(np.uint64)
    contents = Contents(np.concatenate(hashes), lambda: matrix.T)
    samples, lineage = holdout.assign(labels, sizes, contents)

    label_type = _label_type(kind, task)
    inputs, _ = replace(rows["train"], label_type=label_type).collate(list(_read_all(rows["train"], seeds=[0])))
    first = leaves(inputs)[0]
    shape = tuple(first.shape[1:]) if isinstance(first, Tensor) else ()

    def split(name: str) -> LoadedSplit:
        given = "test" if name == "test" and "test" in rows else "train"
        keys = [rows[given].keys[at - sizes["train"] * (given == "test")] for at in samples[name].tolist()]
        own = labels[samples[name]]
        return LoadedSplit(
            LoadedRows(rows[given].loader, keys, name, shape, label_type), own.float() if kind == "regression" else own
        )

    loader = loaders["train"]
    source: Source
    if isinstance(loader.dataset, IterableDataset):
        stream = Stream(loader, make=makers["train"], held_out_seed=holdout.seed)
        source = _stream(stream, hashes[0], contents, samples["train"])
    else:
        source = Source(_over(loader, split("train").inputs.keys) if len(samples["train"]) < sizes["train"] else loader)
    return DataSet(
        split("train"),
        split("test"),
        classes,
        val=split("val") if "val" in samples else None,
        target=RegressionTarget("target", 0.0, 1.0) if kind == "regression" else None,
        digest=hashlib.sha256(repr(whole).encode()).digest(),
        keeps_dtypes=True,
        lineage=lineage,
        source=source,
    )


def _rows(loader: DataLoader[Any], make: Callable[[], DataLoader[Any]], split: str, seed: int) -> LoadedRows:
    """The samples that a loader gives. Of a stream they are the first, which are kept."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if loader.batch_sampler is None:
        raise UserError(
            "The DataLoader has batch_size=None, so its batches cannot be divided. Let it batch the samples."
        )
    if getattr(sampler, "num_replicas", 1) > 1:
        raise UserError("Lockstep divides every batch among the ranks itself. Drop the DistributedSampler.")
    keys: Sequence[Any]
    if isinstance(loader.dataset, IterableDataset):
        most = HEAD if split == "train" else known_length(loader.dataset) or HEAD
        head = _head(Stream(loader, make=make), seed if split == "train" else _TEST_SEED, most)
        if len(head) == HEAD and split != "train":
            log.info(f"           the first {HEAD:,} samples of the {split} stream are scored")
        loader, keys = DataLoader(head, loader.batch_size, collate_fn=loader.collate_fn), range(len(head))  # type: ignore[arg-type]
    elif type(sampler) in (RandomSampler, SequentialSampler) or getattr(sampler, "replacement", False):
        keys = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        keys = sorted(
            {int(key) if isinstance(key, Tensor) else key for batch in Source(loader).first_epoch() for key in batch}
        )
    if not keys:
        raise UserError(f"The {split} set of data._target_ is empty. Check its arguments.")
    return LoadedRows(loader, keys, split)


def _read_all(rows: LoadedRows, seeds: Sequence[int]) -> Iterator[Any]:
    reads = list(zip(seeds, rows.keys, strict=False))
    chunks = (reads[start : start + _READ_AT_ONCE] for start in range(0, len(reads), _READ_AT_ONCE))
    loader = rows.loader if len(reads) > _READ_AT_ONCE else DataLoader(rows.loader.dataset)
    return itertools.chain.from_iterable(read(loader, chunks))


def _scan(rows: LoadedRows, task: str) -> _Scan:
    seeds = rows.seeds(range(len(rows.keys)))
    hashes, labels, whole = [], [], []
    columns = np.zeros((len(rows.keys), _COLUMNS))
    for row, sample in zip(columns, _read_all(rows, seeds), strict=True):
        whole.append(hash_of(values_in(sample)))
        arrays = input_values(sample)
        hashes.append(hash_of(arrays))
        values = np.concatenate([[], *(array[:: -(-len(array) // _COLUMNS) or 1] for array in arrays)])[:_COLUMNS]
        row[: len(values)] = values
        labels.append(_label(sample, rows.loader.collate_fn([sample]), task))
    drawn = np.array(hashes, np.uint64)
    same, other = (input_hashes(_read_all(rows, of[:_READ_AT_ONCE])) for of in (seeds, [0] * len(seeds)))
    if not np.array_equal(same, drawn[: len(same)]):  # it has a generator of its own
        return _Scan(drawn, columns, labels, [])
    if np.array_equal(same, other):  # it draws nothing
        return _Scan(drawn, columns, labels, whole)
    under_one_seed = input_hashes(_read_all(rows, [0] * len(seeds)))
    return _Scan(telling_copies(under_one_seed, drawn), columns, labels, whole)


def _label(sample: Any, batch: Any, task: str) -> Tensor | None:
    """That of a batch of one sample, if it is one number."""
    own, label = (inputs_and_label(each, "A batch")[1] for each in (sample, batch))
    if not (isinstance(label, Tensor) and label.shape in ((1,), (1, 1))):
        return None
    has_grown = isinstance(batch, tuple | list) and isinstance(sample, tuple | list) and len(batch) > len(sample)
    if has_grown and is_number(own) and own != label.item():
        if task == "objective":
            return None
        raise UserError(
            "A batch's last entry is not its label. Let the collate_fn put that last, or use objective._target_."
        )
    return label.reshape(())


def _labels(labels: list[Any], dataset: Any, task: str) -> Labels:
    """Only one number a sample is a label that Lockstep scores. Any other stays in the batch."""
    if task == "custom" or any(label is None for label in labels):
        labels = [None] * len(labels)
    found = stack_labels(labels, dataset, task)
    return found if found.kind != "custom" else stack_labels([None] * len(labels), dataset, task)


def _label_type(kind: str, task: str) -> torch.dtype | None:
    """None if the label stays in the batch."""
    if task == "objective" or kind not in ("classification", "regression"):
        return None
    return torch.float32 if kind == "regression" or task == "binary" else torch.int64


def _over(loader: DataLoader[Any], keys: Sequence[Any]) -> DataLoader[Any]:
    """The same loader for a part of its samples."""
    given: Any = loader.sampler
    sampler: Any = None
    if type(given) is WeightedRandomSampler:
        kept = torch.zeros_like(given.weights).index_fill(0, torch.tensor(keys), 1)
        count = round(given.num_samples * len(keys) / len(kept))
        sampler = WeightedRandomSampler((given.weights * kept).tolist(), count, given.replacement, given.generator)
    elif type(given) is SequentialSampler:
        sampler = keys
    elif type(given) is SubsetRandomSampler or (type(given) is RandomSampler and _takes_each_once(given)):
        sampler = SubsetRandomSampler(keys, given.generator)
    if sampler is None or not loader.batch_size:
        raise UserError(
            f"No samples can be held out of a DataLoader with this sampler. {OWN_TEST} Set no data.val_fraction."
        )
    settings = {name: getattr(loader, name) for name in ("collate_fn", "drop_last", "generator", *WORKER_SETTINGS)}
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **settings)


def _takes_each_once(sampler: RandomSampler) -> bool:
    return not sampler.replacement and len(sampler) == len(sampler.data_source)


def _stream(stream: Stream, head: np.ndarray, contents: Contents, training: Tensor) -> Stream:
    """With its length and what is held out of it. `head` has the hashes of its first samples."""
    loader = stream.loader
    length = len(head) if len(head) < HEAD else known_length(loader.dataset)
    if len(training) == len(head):
        steps = sum(1 for _ in stream.samples(0)) if len(head) < HEAD else length and len(loader)
        return replace(stream, steps=steps)
    if length and not np.array_equal(head, input_hashes(_head(stream, stream.held_out_seed + 1, HEAD))):
        raise UserError(
            f"This stream changes from pass to pass, so training could meet its held-out samples. {OWN_TEST}"
        )
    held = np.arange(len(contents.hashes)) < len(head)
    held[training.numpy()] = False
    unlikely = set(contents.hashes[held & contents.copies(np.ones_like(held))].tolist())

    def is_held_out(position: int, sample: Any) -> bool:
        """It is known by its place at the head of the stream, and by its hash if it comes again."""
        found = hash_of(input_values(sample))
        if position < len(head) and found != head[position]:
            raise UserError(
                f"The stream begins otherwise each time, so none of it can be held out. Seed it. Or: {OWN_TEST}"
            )
        return bool(held[position]) if position < len(head) else found in unlikely

    steps = length and math.ceil((length - held.sum()) / (loader.batch_size or 1))
    return replace(stream, steps=steps, held_out=is_held_out)


def _head(stream: Stream, seed: int, most: int) -> list[Any]:
    return list(itertools.islice(itertools.chain.from_iterable(stream.samples(seed)), most))
