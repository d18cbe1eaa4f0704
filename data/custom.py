"""A user's torch Dataset, read once from end to end. If its samples are random, training reads them again."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from lockstep.core.batch import IGNORED
from lockstep.core.errors import UserError
from lockstep.core.serialization import raw_bytes
from lockstep.core.trees import leaves, leaves_by_path, select, tree_map
from lockstep.data import images
from lockstep.data.cache import OnDisk, splits_of, spooled
from lockstep.data.dataset import DataSet, RegressionTarget, pixel_moments
from lockstep.data.samples import LABEL_KEYS, input_hashes, inputs_and_label, read_label, stack_labels, telling_copies
from lockstep.data.splitting import Contents, Holdout
from lockstep.data.vocabulary import Sentences, Vocabulary, named_texts
from lockstep.modules.spec import host_generators, seed_host

log = logging.getLogger("lockstep.data")

_READ_TWICE = 16  # samples, enough to notice a flip that happens half of the time, whatever generator decides it
_FAINT = 4  # a deviation, in levels of 8 bits


def from_datasets(
    datasets: Mapping[str, Any],
    root: Path,
    holdout: Holdout,
    task: str = "auto",
    has_loss: bool = False,
    sentences: Sentences | None = None,
    legacy: bool = False,
    redraws: bool = False,
    keeps_scalars: bool = False,
) -> DataSet:
    """Read the `train` and any `test` Dataset. With a loss of the user's, labels are tokens only if `task` says so.

    `sentences` encodes the inputs, if they are texts. With `keeps_scalars`, a batch of lone whole numbers has one axis.
    """
    given: dict[str, list[Any]] = {split: [] for split in datasets}
    samples = ((split, sample) for split, dataset in datasets.items() for sample in _samples(dataset, split))
    head = next(samples)
    raw_inputs, first_label = inputs_and_label(head[1], "Sample 0 of the train set")
    text_columns = tuple(named_texts(raw_inputs)) if sentences else ()
    if text_columns and first_label is None:
        raise UserError("The Dataset gives texts without labels. To train a language model on text, use data=text.")

    def tensors(raw: Any, where: str) -> Any:
        texts = named_texts(raw) if text_columns else {}
        if sentences and texts:
            return select(sentences.encode([[text] for text in texts.values()]), 0)
        inputs = _tensors(raw, where)
        is_kept = not isinstance(inputs, Tensor) or (keeps_scalars and _is_whole(inputs))
        return inputs if is_kept else torch.atleast_1d(inputs)

    first = tensors(raw_inputs, "Sample 0 of the train set")
    digest = hashlib.sha256()
    largest_id = 0

    def rows() -> Iterator[np.ndarray]:
        nonlocal largest_id
        for split, sample in itertools.chain([head], samples):
            where = f"Sample {len(given[split])} of the {split} set"
            raw, label = inputs_and_label(sample, where)
            inputs = first if split == "train" and not given[split] else tensors(raw, where)
            if isinstance(inputs, Tensor) and isinstance(first, Tensor) and first.is_floating_point():
                inputs = inputs.to(first.dtype)  # a row of a table may happen to hold whole numbers only
            if _describe(inputs) != _describe(first) or (label is None) != (first_label is None):
                raise UserError(
                    f"{where} is {_describe(inputs)}, and the first is {_describe(first)}. "
                    "Let the Dataset give them all one form, shape and type, and a label to all or to none. "
                    "Or name a function that makes a batch of them, as data.collate."
                )
            given[split].append(None if label is None else read_label(label, where))
            if (ids := token_ids(inputs)).ndim == 1 and len(ids) and _is_whole(ids):
                largest_id = max(largest_id, int(ids.long().max()))
            for tensor in leaves(inputs):
                # Stored runs know their data by its values in float32.
                hashed = tensor if tensor.dtype == torch.uint8 or tensor.is_complex() else tensor.float()
                digest.update(raw_bytes(hashed).data)
                yield raw_bytes(tensor)

    file = spooled(root, rows())
    if sentences and text_columns:
        sentences.tell_cuts()
    labels, classes, kind = stack_labels([label for of in given.values() for label in of], datasets["train"], task)
    strata = labels if kind in ("classification", "regression") else torch.zeros(len(labels), dtype=torch.int64)
    offsets = list(itertools.accumulate((tensor.nbytes for tensor in leaves(first)), initial=0))
    starts = iter(offsets)
    stored = tree_map(
        lambda t: OnDisk(file, torch.arange(len(labels)), tuple(t.shape), t.dtype, next(starts), offsets[-1]), first
    )
    sizes = {split: len(of) for split, of in given.items()}
    contents = Contents.of_tensors(stored)
    if redraws:
        contents = replace(contents, hashes=telling_copies(input_hashes(_under_one_seed(datasets)), contents.hashes))
    assigned, lineage = holdout.assign(strata, sizes, contents)
    target = RegressionTarget.fit("target", labels[assigned["train"]]) if kind == "regression" else None
    splits = splits_of(stored, target.labels(labels) if target else labels, assigned)
    pixels = [tensor.dtype for tensor in leaves(first)] == [torch.uint8]
    mean, std = pixel_moments(splits["train"]) if pixels and leaves(first)[0].ndim == 3 else ((0.0,), (1.0,))
    image = _entries(raw_inputs)[0]
    if isinstance(image, Image.Image) and images.is_deep(image) and max(std) < _FAINT and not legacy:
        raise UserError("The Dataset's 16-bit images would be nearly blank in 8 bits. Let it give tensors of floats.")

    def redraw(samples: Tensor, seeds: Sequence[int]) -> tuple[Any, Tensor]:
        drawn = []
        for sample, seed in zip(assigned["train"][samples].tolist(), seeds, strict=True):
            seed_host(seed)
            where = f"Sample {sample} of the train set"
            raw, label = inputs_and_label(datasets["train"][sample], where)
            inputs = tensors(raw, where)
            if _describe(inputs, dtypes=False) != _describe(first, dtypes=False):
                raise UserError(f"{where} is now {_describe(inputs)}. For shapes that vary, give data.collate.")
            label = 0.0 if label is None else classes.index(label) if isinstance(label, str) else label
            drawn.append((tree_map(Tensor.to, inputs, first), read_label(label, where).reshape(labels.shape[1:])))  # type: ignore[union-attr]
        inputs, own = tree_map(lambda *rows: torch.stack(rows), *drawn)
        return inputs, target.labels(own.double()) if target else own.to(labels.dtype)

    label_key = next(filter(head[1].__contains__, LABEL_KEYS), None) if isinstance(head[1], Mapping) else None
    is_spread = isinstance(head[1], tuple | list) and len(head[1]) > 2
    data = DataSet(
        **splits,
        classes=classes,
        mean=mean,
        std=std,
        target=target,
        # Of a tensor, we cannot know how a file became it.
        white=255 if isinstance(image, Image.Image) else None,
        digest=digest.digest(),
        keeps_dtypes=not pixels,
        custom_labels=kind == "custom",
        vocabulary=sentences.vocabulary if sentences and text_columns else None,
        largest_id=largest_id,
        text_columns=text_columns,
        lineage=lineage,
        redraw=redraw if redraws else None,
        join=partial(_joined, label_key, is_spread),
    )
    if kind == "custom" and (task == "language" or (task == "auto" and not has_loss)):
        return _as_language(data, label_key, getattr(datasets["train"], "vocab_size", None), task == "language")
    return data


def _under_one_seed(datasets: Mapping[str, Any]) -> Iterator[Any]:
    for split, dataset in datasets.items():
        seed_host(0)
        for sample in _samples(dataset, split):
            yield sample
            seed_host(0)


def _joined(key: str | None, is_spread: bool, inputs: Any, labels: Tensor) -> Any:
    return inputs | {key: labels} if key else (*inputs, labels) if is_spread else (inputs, labels)


def is_random(dataset: Any) -> bool:
    """Whether reading a sample draws from a global generator, as even a rare transform does, or gives other values."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return False
    before = host_generators()
    for index in np.linspace(0, len(dataset) - 1, min(len(dataset), _READ_TWICE), dtype=int).tolist():
        with suppress(UserError, OSError):  # which the reading of all samples reports in their order
            once, again = (leaves(_tensors(inputs_and_label(dataset[index], "")[0], "")) for _ in range(2))
            if not all(map(torch.equal, once, again)):
                return True
    return host_generators() != before


def _samples(dataset: Any, split: str) -> Iterator[Any]:
    iterable = isinstance(dataset, IterableDataset)
    if not iterable and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UserError(f"data._target_ gave a {type(dataset).__name__}. It must give a torch Dataset or a DataLoader.")
    count = 0
    try:
        for sample in dataset if iterable else map(dataset.__getitem__, range(len(dataset))):
            yield sample
            count += 1
    except OSError as error:
        raise UserError(f"Cannot read sample {count} of the {split} set: {error}") from error
    if not count:
        raise UserError(f"The {split} set of data._target_ is empty. Check its arguments.")


def _is_branch(value: Any) -> bool:
    """Whether a value is several inputs, as a tuple of arrays is. A list of numbers, or of like arrays, is one."""
    if isinstance(value, tuple):
        return any(isinstance(entry, Tensor | np.ndarray | Mapping | Image.Image) for entry in value)
    shapes = {tuple(entry.shape) for entry in value if hasattr(entry, "shape")} if isinstance(value, list) else ()
    return isinstance(value, Mapping) or len(shapes) > 1


def _entries(inputs: Any) -> list[Any]:
    if not _is_branch(inputs):
        return [inputs]
    return [leaf for entry in (inputs.values() if isinstance(inputs, Mapping) else inputs) for leaf in _entries(entry)]


def _tensors(inputs: Any, where: str) -> Any:
    entries = _entries(inputs)
    if not entries or (len(entries) > 1 and any(isinstance(entry, Image.Image) for entry in entries)):
        raise UserError(f"{where} has no input, or a PIL image among several. Give tensors.")

    def convert(value: Any, place: str) -> Any:
        if not _is_branch(value):
            return _tensor(value, place)
        if isinstance(value, Mapping):
            return {str(key): convert(entry, f"{place}, at {key!r},") for key, entry in value.items()}
        return tuple(convert(entry, place) for entry in value)

    return convert(inputs, where)


def _tensor(value: Any, where: str) -> Tensor:
    try:
        if isinstance(value, Image.Image):
            channels = 1 if Image.getmodebase(value.mode) == "L" else 3
            value = images.pixels(value, (channels, value.height, value.width))
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{where} has an unusable input ({str(error).partition('.')[0]}). Give a tensor, an array, a number or a "
            "PIL image, or leave it out."
        ) from error
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UserError(f"{where} has a sparse or nested input. Give a dense tensor, and convert it in the model.")
    if not tensor.isfinite().all():
        raise UserError(f"{where} has an input that is not finite. Let the Dataset fill it in or leave it out.")
    is_python_float = tensor.dtype == torch.float64 and not isinstance(value, Tensor | np.ndarray | np.generic)
    return tensor.float() if is_python_float else tensor


def _describe(inputs: Any, dtypes: bool = True) -> str:
    def one(path: Sequence[object], tensor: Tensor) -> str:
        dtype = f"{str(tensor.dtype).removeprefix('torch.')} " * dtypes
        return f"{'.'.join(map(str, path))}{': ' * bool(path)}{dtype}{list(tensor.shape)}"

    return ", ".join(itertools.starmap(one, leaves_by_path(inputs).items()))


def token_ids(inputs: Any) -> Any:
    """Find the token ids among a model's inputs: `input_ids`, or else the first."""
    return inputs["input_ids"] if isinstance(inputs, dict) and "input_ids" in inputs else leaves(inputs)[0]


def with_token_ids(inputs: Any, ids: Tensor) -> Any:
    old = token_ids(inputs)
    return tree_map(lambda rows: ids if rows is old else rows, inputs)


def _is_whole(rows: Any) -> bool:
    return not (rows.dtype.is_floating_point or rows.dtype.is_complex or rows.dtype == torch.bool)


def _as_language(data: DataSet, label_key: str | None, vocab_size: int | None, chosen: bool) -> DataSet:
    """`data` with the next tokens as labels. Unless the task was `chosen`, data of another kind is left as it is.

    A Dataset may give next-token pairs, or dicts that follow Hugging Face's convention.
    """
    given = token_ids(data.train.inputs)
    labels = data.train.labels
    if not (labels.ndim == 2 and tuple(given.shape) == labels.shape and _is_whole(given) and _is_whole(labels)):
        if not chosen:
            return data
        raise UserError(
            f"task=language needs ids and labels that are whole numbers along one axis of one length. The Dataset has "
            f"{given.dtype} {list(given.shape[1:])} and {labels.dtype} {list(labels.shape[1:])}."
        )

    def all_ids(inputs: Any) -> Tensor:
        rows = token_ids(inputs)  # which may be on the disk
        return rows.index_select(0, torch.arange(rows.shape[0])).long()

    shifts = _needs_shift(all_ids(data.train.inputs), labels.long(), label_key, chosen)
    if shifts is None:
        return data
    if shifts:
        log.info("           Each position predicts the next one's label, as in transformers.")

    def with_next_tokens(split: str, inputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
        targets = F.pad(labels[:, 1:].long(), (0, 1), value=IGNORED) if shifts else labels.long()
        return with_token_ids(inputs, _unpadded(all_ids(inputs), targets, split)), targets

    data = data.mapped(with_next_tokens)
    largest = max(int(each.max()) for inputs, own in data.splits.values() for each in (token_ids(inputs), own))
    if vocab_size is not None and largest >= vocab_size:
        raise UserError(f"The Dataset has the id {largest:,}, and its vocab_size is {vocab_size:,}. Raise that.")
    vocabulary = Vocabulary(vocab_size or largest + 1)
    return replace(data, custom_labels=False, keeps_dtypes=True, vocabulary=vocabulary, largest_id=largest)


def _needs_shift(ids: Tensor, labels: Tensor, label_key: str | None, chosen: bool) -> bool | None:
    """Whether each label stands at its own token, and not at the one before. None if they may be something else."""
    counted = labels != IGNORED
    if ((labels == ids) | ~counted).all():
        if label_key is None:
            raise UserError(
                "The Dataset's labels equal its inputs, so the model would learn to copy. Give (ids[:-1], ids[1:]), "
                "or a dict with input_ids and labels, which is shifted for you."
            )
        return True
    if label_key != "labels":
        return False
    inner = counted[:, :-1] & counted[:, 1:]  # the last label of a padded sample is none of its inputs
    if inner.any() and (labels[:, :-1] == ids[:, 1:])[inner].all():
        log.info("           The labels are the next tokens already, so they are not shifted again.")
        return False
    return True if chosen else None


def _unpadded(ids: Tensor, labels: Tensor, split: str) -> Tensor:
    """Inputs that end in padding get the id 0 there, which no earlier position sees."""
    if (labels == IGNORED).all():
        raise UserError(f"No label of the {split} set counts: all are {IGNORED}. Check the Dataset's padding.")
    trailing = ((ids == IGNORED) & (labels == IGNORED)).flip(1).cumprod(1).flip(1).bool()
    ids = ids.masked_fill(trailing, 0)
    if (least := min(int(ids.min()), int(labels.masked_fill(labels == IGNORED, 0).min()))) < 0:
        raise UserError(
            f"The {split} set has the id {least}. Pad labels with {IGNORED}, and inputs with any id of the vocabulary."
        )
    return ids
