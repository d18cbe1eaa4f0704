"""A sample of a user's Dataset: its inputs, its label and the task that follows, and the hash by which it is known."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.core.errors import UserError
from lockstep.data.splitting import OFTEN, hash_of

MAX_CLASSES = 100_000
LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Labels(NamedTuple):
    values: Tensor
    classes: tuple[str, ...]
    kind: str  # classification, regression, custom or unlabelled


def inputs_and_label(sample: Any, where: str) -> tuple[Any, Any]:
    """A sample's inputs, and its label or None."""
    if isinstance(sample, Mapping):
        keys = [key for key in LABEL_KEYS if key in sample]
        if len(keys) > 1:
            raise UserError(f"{where} has both {keys[0]!r} and {keys[1]!r}, and either could be its label. Rename one.")
        return {key: value for key, value in sample.items() if key not in keys}, sample[keys[0]] if keys else None
    if not isinstance(sample, tuple | list):
        return sample, None
    if len(sample) > 2:
        return tuple(sample[:-1]), sample[-1]
    if not sample or sample[-1] is None:
        raise UserError(f"{where} is empty, or ends with None. Let it be (input, label).")
    return sample[0], sample[1] if len(sample) == 2 else None


def read_label(label: Any, where: str) -> str | Tensor:
    """A class's name, or a tensor."""
    if isinstance(label, str):
        return label
    try:
        values = label.detach().cpu().clone() if isinstance(label, Tensor) else torch.from_numpy(np.array(label))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{where} has a label of type {type(label).__name__}. Give a class's name, a number or one array. "
            "For any other, name a function that makes a batch, as data.collate."
        ) from error
    if not values.isfinite().all():
        raise UserError(f"{where} has a label that is not finite. Let the Dataset fill it in or leave it out.")
    return values


def stack_labels(labels: list[Any], dataset: Any, task: str) -> Labels:
    """Stack the labels and decide the task. With `auto`, one whole number is a class, and one float a quantity."""
    if labels[0] is None:
        return Labels(torch.zeros(len(labels)), (), "unlabelled")
    if all(isinstance(label, str) for label in labels):
        distinct, numbers = np.unique(labels, return_inverse=True)
        return _classes(torch.from_numpy(numbers).long(), distinct.tolist())
    if any(isinstance(label, str) for label in labels) or len({label.is_floating_point() for label in labels}) > 1:
        raise UserError("The Dataset's labels mix whole numbers, floats or text. Let them all be of one type.")
    single = task != "custom" and all(label.numel() == 1 for label in labels)
    if task == "objective":  # which gets labels as they are. Only classes stay so, and tell a model its size
        single = all(label.ndim == 0 and label.dtype == torch.int64 and 0 <= label < MAX_CLASSES for label in labels)
        single = single and any(labels)
    if not single:
        shapes = sorted({tuple(label.shape) for label in labels})
        if len(shapes) > 1:
            first, second = map(list, shapes[:2])
            raise UserError(f"The Dataset has labels shaped {first} and {second}. Pad them to one shape.")
        return Labels(torch.stack(labels), (), "custom")

    values = torch.stack([label.reshape(()) for label in labels])
    if task == "regression" or (task == "auto" and values.is_floating_point()):
        return Labels(values.double(), (), "regression")
    whole = values.long()
    wrong = (values != whole) | (((whole < 0) | (whole >= MAX_CLASSES)) & (whole != IGNORED))
    if wrong.any():
        sample = int(wrong.nonzero()[0])
        raise UserError(
            f"Sample {sample} of the Dataset has the label {values[sample].item()}. A class's number is from 0 to "
            f"{MAX_CLASSES - 1:,}, or {IGNORED} to be ignored. For other labels, set task=regression or task=custom."
        )
    names = getattr(dataset, "classes", None)
    return _classes(whole, names if isinstance(names, list | tuple) else range(int(whole.max()) + 1))


def _classes(numbers: Tensor, names: Any) -> Labels:
    classes = tuple(map(str, names))
    if len(set(classes)) < max(len(classes), int(numbers.max()) + 1, 2):
        raise UserError(
            f"The Dataset has {len(set(classes))} distinct classes, and labels up to {int(numbers.max())}. "
            "It needs at least two, and in `classes`, if it has that, a name for each."
        )
    return Labels(numbers, classes, "classification")


def input_values(sample: Any) -> list[np.ndarray]:
    """All of a sample but a label of one number."""
    inputs, label = inputs_and_label(sample, "A sample")
    return list(values_in(inputs if is_number(label) else sample))


def is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0)


def input_hashes(samples: Iterable[Any]) -> np.ndarray:
    return np.array([hash_of(input_values(sample)) for sample in samples], np.uint64)


def telling_copies(under_one_seed: np.ndarray, as_drawn: np.ndarray) -> np.ndarray:
    """Under one seed, copies get the same transforms. But so do samples that are generated from little else."""
    return as_drawn if OFTEN * len(np.unique(under_one_seed)) <= len(as_drawn) else under_one_seed


def values_in(value: Any) -> Iterator[np.ndarray]:
    """The numbers and texts in a sample, whatever holds them."""
    if isinstance(value, Tensor):
        yield value.detach().cpu().to_dense().real.double().numpy().ravel()
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from values_in(entry)
    elif hasattr(value, "to_dict"):  # as a graph of PyTorch Geometric has
        yield from values_in(value.to_dict())
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield array.ravel()
    elif hasattr(value, "__dict__"):
        yield from values_in(vars(value))
