"""A user's torch Dataset, read once from end to end."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from lockstep.core.errors import UserError
from lockstep.data import images
from lockstep.data.cache import OnDisk, spooled
from lockstep.data.dataset import DataSet, Target, pixel_moments
from lockstep.data.splitting import Holdout

MAX_CLASSES = 100_000


def from_datasets(datasets: Mapping[str, Any], root: Path, holdout: Holdout) -> DataSet:
    """`datasets` has train, and may have test. Each gives (input, label) pairs."""
    given: dict[str, list[Any]] = {split: [] for split in datasets}
    pairs = ((split, *pair) for split, dataset in datasets.items() for pair in _pairs(dataset, split))
    head = next(pairs)
    first = _array(head[1], "Sample 0 of the train set")

    def arrays() -> Iterator[np.ndarray]:
        for split, sample, label in itertools.chain([head], pairs):
            where = f"Sample {len(given[split])} of the {split} set"
            array = _array(sample, where)
            if (array.shape, array.dtype) != (first.shape, first.dtype):
                raise UserError(
                    f"{where} is {array.dtype} {list(array.shape)}, and the first is {first.dtype} "
                    f"{list(first.shape)}. Let the Dataset give them all one shape and type."
                )
            given[split].append(_label(label, where))
            yield array

    file = spooled(root, arrays())
    labels, classes = _numbered([label for of in given.values() for label in of], datasets["train"])
    samples = holdout.assign(labels, {split: len(of) for split, of in given.items()})
    target = None if classes else Target.fit("target", labels[samples["train"]])
    stored = OnDisk(file, torch.arange(len(labels)), first.shape, torch.tensor(first).dtype)
    splits = stored.splits(target.labels(labels) if target else labels, samples)
    is_image = first.dtype == np.uint8 and first.ndim == 3
    mean, std = pixel_moments(splits["train"]) if is_image else ((0.0,), (1.0,))
    white = 255 if isinstance(head[1], Image.Image) else None  # of a tensor, we cannot know how a file became it
    return DataSet(
        splits["train"], splits["test"], classes, mean, std, splits.get("val"), target, white, digest=stored.digest()
    )


def _pairs(dataset: Any, split: str) -> Iterator[tuple[Any, Any]]:
    iterable = isinstance(dataset, IterableDataset)
    if not iterable and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UserError(f"data._target_ gave a {type(dataset).__name__}. It must give a torch Dataset with a length.")
    number = -1
    try:
        samples = dataset if iterable else map(dataset.__getitem__, range(len(dataset)))
        for number, sample in enumerate(samples):
            if not isinstance(sample, tuple | list) or len(sample) != 2:
                raise UserError(f"Sample {number} of the {split} set is not a pair. Let it be (input, label).")
            yield sample[0], sample[1]
    except OSError as error:
        raise UserError(f"Cannot read sample {number + 1} of the {split} set: {error}") from error
    if number < 0:
        raise UserError(f"The {split} set of data._target_ is empty. Check its arguments.")


def _array(sample: Any, where: str) -> np.ndarray:
    try:
        if isinstance(sample, Image.Image):
            channels = 1 if Image.getmodebase(sample.mode) == "L" else 3
            return images.pixels(sample, (channels, sample.height, sample.width))
        tensor = sample.detach().cpu() if isinstance(sample, Tensor) else torch.from_numpy(np.array(sample))
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} has an unusable input ({error}). Give a tensor, an array or a PIL image.") from error
    array = np.atleast_1d((tensor if tensor.dtype == torch.uint8 else tensor.float()).numpy())
    if not np.isfinite(array).all():
        raise UserError(f"{where} has an input that is not finite. Let the Dataset fill it in or leave it out.")
    return array


def _label(label: Any, where: str) -> int | float | str:
    if isinstance(label, Tensor | np.ndarray | np.generic) and len(label.reshape(-1)) == 1:
        label = label.item()
    is_class = isinstance(label, str) or (isinstance(label, int) and 0 <= label < MAX_CLASSES)
    if not is_class and not (isinstance(label, float) and np.isfinite(label)):
        raise UserError(
            f"{where} has the label {label!r}. Give a class's name, its number from 0 to {MAX_CLASSES - 1:,}, "
            "or one finite float to regress on."
        )
    return label


def _numbered(labels: list[Any], dataset: Any) -> tuple[Tensor, tuple[str, ...]]:
    """The labels as a tensor, and the names of the classes, of which a regression has none."""
    if all(isinstance(label, float) for label in labels):
        return torch.tensor(labels, dtype=torch.float64), ()
    if all(isinstance(label, str) for label in labels):
        names, labels = (found.tolist() for found in np.unique(labels, return_inverse=True))
    elif not all(isinstance(label, int) for label in labels):
        raise UserError("The Dataset's labels mix whole numbers, floats or text. Let them all be of one type.")
    elif not isinstance(names := getattr(dataset, "classes", None), list | tuple):
        names = range(max(labels) + 1)
    classes = tuple(map(str, names))
    if len(set(classes)) < max(len(classes), max(labels) + 1, 2):
        raise UserError(
            f"The Dataset has {len(set(classes))} distinct classes, and labels up to {max(labels)}. "
            "It needs at least two, and in `classes`, if it has that, a name for each."
        )
    return torch.tensor(labels, dtype=torch.int64), classes
