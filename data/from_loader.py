"""A user's DataLoader as a data set. One pass finds its labels and its copies, and keeps none of its samples."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.data.dataset import DataSet, RegressionTarget
from lockstep.data.samples import (
    Labels,
    input_hashes,
    input_values,
    inputs_and_label,
    is_number,
    stack_labels,
    telling_copies,
    values_in,
)
from lockstep.data.source import OWN_TEST, IterableSource, LoadedRows, LoadedSplit, Source, read
from lockstep.data.splitting import Contents, Holdout, hash_of

log = logging.getLogger("lockstep.data")

HEAD = 5000  # the samples of a stream that are kept, to hold some out and to find its classes
_READ_AT_ONCE = 64
_COLUMNS = 32  # values of a sample, from which the chance of a repeat is estimated
_TEST_SEED = 2**63  # of a test stream, and of no job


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

    label_type = None  # with which the label stays in the batch
    if task != "objective" and kind in ("classification", "regression"):
        label_type = torch.float32 if kind == "regression" or task == "binary" else torch.int64
    inputs, _ = replace(rows["train"], label_type=label_type).collate(list(_read_all(rows["train"], seeds=[0])))
    first = leaves(inputs)[0]
    shape = tuple(first.shape[1:]) if isinstance(first, Tensor) else ()

    splits: dict[str, Any] = {}
    for name, positions in samples.items():
        given = "test" if name == "test" and "test" in rows else "train"
        keys = [rows[given].keys[at - sizes["train"] * (given == "test")] for at in positions.tolist()]
        own = labels[positions].float() if kind == "regression" else labels[positions]
        splits[name] = LoadedSplit(LoadedRows(rows[given].loader, keys, name, shape, label_type), own)
    loader = loaders["train"]
    source = Source(loader)
    if isinstance(loader.dataset, IterableDataset):
        stream = IterableSource(loader, make=makers["train"], held_out_seed=holdout.seed)
        source = _stream(stream, hashes[0], contents, samples["train"])
    elif len(samples["train"]) < sizes["train"]:
        source = source.only(splits["train"].inputs.keys)
    return DataSet(
        **splits,
        classes=classes,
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
        most = (split != "train" and isinstance(loader.dataset, Sized) and len(loader.dataset)) or HEAD
        head = IterableSource(loader, make=make).head(seed if split == "train" else _TEST_SEED, most)
        if len(head) == HEAD and split != "train":
            log.info(f"           the first {HEAD:,} samples of the {split} stream are scored")
        loader, keys = DataLoader(head, loader.batch_size, collate_fn=loader.collate_fn), range(len(head))  # type: ignore[arg-type]
    else:
        keys = Source(loader).keys()
    if not keys:
        raise UserError(f"The {split} set of data._target_ is empty. Check its arguments.")
    return LoadedRows(loader, keys, split)


def _read_all(rows: LoadedRows, seeds: Sequence[int]) -> Iterator[Any]:
    reads = list(zip(seeds, rows.keys, strict=False))
    chunks = (reads[start : start + _READ_AT_ONCE] for start in range(0, len(reads), _READ_AT_ONCE))
    loader = rows.loader if len(reads) > _READ_AT_ONCE else DataLoader(rows.loader.dataset)
    return itertools.chain.from_iterable(read(loader, chunks))


def _scan(rows: LoadedRows, task: str) -> tuple[np.ndarray, np.ndarray, list[Tensor | None], list[int]]:
    """For each sample: the hash of its inputs, some of their values, its label and, if it repeats, its whole hash."""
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
        whole = []
    elif not np.array_equal(same, other):  # it draws from the global ones
        drawn = telling_copies(input_hashes(_read_all(rows, [0] * len(seeds))), drawn)
    return drawn, columns, labels, whole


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
    is_scored = task != "custom" and not any(label is None for label in labels)
    if is_scored and (found := stack_labels(labels, dataset, task)).kind != "custom":
        return found
    return stack_labels([None] * len(labels), dataset, task)


def _stream(stream: IterableSource, head: np.ndarray, contents: Contents, training: Tensor) -> IterableSource:
    """With its length and what is held out of it. `head` has the hashes of its first samples."""
    loader = stream.loader
    length = len(head) if len(head) < HEAD else len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if len(training) == len(head):
        steps = sum(1 for _ in stream.samples(0)) if len(head) < HEAD else length and len(loader)
        return replace(stream, steps=steps)
    if length and not np.array_equal(head, input_hashes(stream.head(stream.held_out_seed + 1, HEAD))):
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

    steps = length and len(BatchSampler(range(length - held.sum()), loader.batch_size or 1, loader.drop_last))
    return replace(stream, steps=steps, held_out=is_held_out)
