"""A user's DataLoader as a data set. One pass finds its labels and its copies, and keeps none of its samples."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, SubsetRandomSampler

from lockstep.core.batch import Inputs
from lockstep.core.containers import moved
from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.data.custom import inputs_and_label
from lockstep.data.dataset import DataSet, RegressionTarget, Split
from lockstep.data.duplicates import Contents, hash_of
from lockstep.data.labels import Labels, stack_labels
from lockstep.data.source import OWN_TEST, WORKER_SETTINGS, Source, Stream, known_length, read, seeds_at
from lockstep.data.splitting import Holdout

log = logging.getLogger("lockstep.data")

HEAD = 5000  # the samples of a stream that are kept, to hold some out and to find its classes
_READ_AT_ONCE = 64
_COLUMNS = 32  # values of a sample, from which the chance of a repeat is estimated
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class LoadedRows:
    """Stands in for a split's inputs, which are read and collated whenever they are needed."""

    loader: DataLoader[Any]  # whose dataset has these keys
    keys: Sequence[Any]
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

    def batches(self, positions: Sequence[Tensor], workers: bool = True) -> Iterator[tuple[Inputs, Tensor]]:
        """A sample's transforms draw the same numbers each time."""
        reads = (
            [*zip(seeds_at(0, 0, of.tolist()), [self.keys[at] for at in of.tolist()], strict=True)] for of in positions
        )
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
    hashes, columns, found, whole = zip(*(_scan(own) for own in rows.values()), strict=True)
    sizes = {split: len(own.keys) for split, own in rows.items()}
    labels, classes, kind = _labels([label for own in found for label in own], loaders["train"].dataset, task)
    matrix = np.concatenate(columns).view(np.uint64)
    contents = Contents(np.concatenate(hashes), lambda: matrix.T)
    samples, lineage = holdout.assign(labels, sizes, contents)

    label_type = {"classification": torch.int64, "regression": torch.float32}.get(kind)
    label_type = None if task == "objective" else torch.float32 if task == "binary" and label_type else label_type
    first = leaves(replace(rows["train"], label_type=label_type).collate(_first_sample(rows["train"]))[0])[0]
    shape = tuple(first.shape[1:]) if isinstance(first, Tensor) else ()

    def split(name: str) -> LoadedSplit:
        given = "test" if name == "test" and "test" in rows else "train"
        keys = [rows[given].keys[at - sizes["train"] * (given == "test")] for at in samples[name].tolist()]
        own = labels[samples[name]]
        return LoadedSplit(
            LoadedRows(rows[given].loader, keys, shape, label_type), own.float() if kind == "regression" else own
        )

    loader = loaders["train"]
    holds_out = len(samples["train"]) < sizes["train"]
    source: Source
    if isinstance(loader.dataset, IterableDataset):
        length = sizes["train"] if sizes["train"] < HEAD else known_length(loader.dataset)
        if holds_out and length:
            raise UserError(f"A second pass of this stream could train on samples that are held out of it. {OWN_TEST}")
        held_out = _held_out(contents, samples["train"], sizes["train"]) if holds_out else None
        source = Stream(loader, make=makers["train"], length=length, held_out=held_out, held_out_seed=holdout.seed)
    else:
        source = Source(_over(loader, split("train").inputs.keys) if holds_out else loader)
    is_repeatable = _scan(replace(rows["train"], keys=rows["train"].keys[:1]))[3] == whole[0][:1]
    return DataSet(
        split("train"),
        split("test"),
        classes,
        val=split("val") if "val" in samples else None,
        target=RegressionTarget("target", 0.0, 1.0) if kind == "regression" else None,
        digest=hashlib.sha256(repr(whole).encode() if is_repeatable else b"").digest(),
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
        head = list(itertools.islice(itertools.chain.from_iterable(Stream(loader, make=make).samples(seed)), most))
        if len(head) == HEAD and split != "train":
            log.info(f"           the first {HEAD:,} samples of the {split} stream are scored")
        loader, keys = DataLoader(head, collate_fn=loader.collate_fn), range(len(head))  # type: ignore[arg-type]
    elif type(sampler) in (RandomSampler, SequentialSampler) or getattr(sampler, "replacement", False):
        keys = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        keys = sorted(
            {int(key) if isinstance(key, Tensor) else key for batch in Source(loader).first_epoch() for key in batch}
        )
    if not keys:
        raise UserError(f"The {split} set of data._target_ is empty. Check its arguments.")
    return LoadedRows(loader, keys)


def _first_sample(rows: LoadedRows) -> list[Any]:
    return next(read(DataLoader(rows.loader.dataset), [[(0, rows.keys[0])]]))


def _scan(rows: LoadedRows) -> tuple[np.ndarray, np.ndarray, list[Tensor | None], list[int]]:
    """For each sample: a hash of its inputs, some of their values, its label, and a hash of all of it.

    All are read under one seed, so that copies get the same transforms.
    """
    chunks = (rows.keys[start : start + _READ_AT_ONCE] for start in range(0, len(rows.keys), _READ_AT_ONCE))
    hashes, labels, whole = [], [], []
    columns = np.zeros((len(rows.keys), _COLUMNS))
    samples = itertools.chain.from_iterable(read(rows.loader, ([(0, key) for key in keys] for keys in chunks)))
    for row, sample in zip(columns, samples, strict=True):
        whole.append(hash_of(_values(sample)))
        arrays = _arrays(sample)
        hashes.append(hash_of(arrays))
        values = np.concatenate([[], *(array[:: -(-len(array) // _COLUMNS) or 1] for array in arrays)])[:_COLUMNS]
        row[: len(values)] = values
        label = inputs_and_label(rows.loader.collate_fn([sample]), "A batch")[1]
        labels.append(label.reshape(()) if isinstance(label, Tensor) and label.shape in ((1,), (1, 1)) else None)
    return np.array(hashes, np.uint64), columns, labels, whole


def fingerprints(samples: Iterable[Any]) -> list[int]:
    return [hash_of(_arrays(sample)) for sample in samples]


def _arrays(sample: Any) -> list[np.ndarray]:
    return list(_values(inputs_and_label(sample, "A sample")[0]))


def _values(value: Any) -> Iterator[np.ndarray]:
    """The numbers and texts in a sample, whatever holds them."""
    if isinstance(value, Tensor):
        yield value.detach().cpu().to_dense().real.double().numpy().ravel()
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _values(entry)
    elif hasattr(value, "to_dict"):  # as a graph of PyTorch Geometric has
        yield from _values(value.to_dict())
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield array.ravel()
    elif hasattr(value, "__dict__"):
        yield from _values(vars(value))


def _labels(labels: list[Any], dataset: Any, task: str) -> Labels:
    """Only one number a sample is a label that Lockstep scores. Any other stays in the batch."""
    if task == "custom" or any(label is None for label in labels):
        labels = [None] * len(labels)
    found = stack_labels(labels, dataset, task)
    return found if found.kind != "custom" else stack_labels([None] * len(labels), dataset, task)


def _over(loader: DataLoader[Any], keys: Sequence[Any]) -> DataLoader[Any]:
    """The same loader for a part of its samples."""
    kind = type(loader.sampler)
    is_plain = kind in (RandomSampler, SequentialSampler, SubsetRandomSampler) and loader.batch_size
    if not is_plain or getattr(loader.sampler, "replacement", False):
        raise UserError(f"No samples can be held out of a DataLoader that has a sampler of your own. {OWN_TEST}")
    sampler = (
        keys if kind is SequentialSampler else SubsetRandomSampler(keys, getattr(loader.sampler, "generator", None))
    )
    settings = ("collate_fn", "drop_last", "generator", *WORKER_SETTINGS)
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=sampler, **{name: getattr(loader, name) for name in settings}
    )


def _held_out(contents: Contents, training: Tensor, count: int) -> Callable[[int, Any], bool]:
    """A held-out sample is known by its place at the head of the stream, and by its hash if it comes again."""
    held = np.arange(len(contents.hashes)) < count
    held[training.numpy()] = False
    hashes = set(contents.hashes[held & contents.copies(np.ones_like(held))].tolist())
    return partial(_is_held_out, held[:count], hashes)


def _is_held_out(held: np.ndarray, hashes: set[int], position: int, sample: Any) -> bool:
    return bool(held[position]) if position < len(held) else hash_of(_arrays(sample)) in hashes
