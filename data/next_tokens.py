"""A user's Dataset whose labels are tokens: next-token pairs, or dicts that follow Hugging Face's convention."""

import logging
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.core.errors import UserError
from lockstep.core.trees import leaves, tree_map
from lockstep.data.dataset import DataSet
from lockstep.data.vocabulary import Vocabulary

log = logging.getLogger("lockstep.data")


def token_ids(inputs: Any) -> Any:
    """Find the token ids among a model's inputs: `input_ids`, or else the first."""
    return inputs["input_ids"] if isinstance(inputs, dict) and "input_ids" in inputs else leaves(inputs)[0]


def with_token_ids(inputs: Any, ids: Tensor) -> Any:
    old = token_ids(inputs)
    return tree_map(lambda rows: ids if rows is old else rows, inputs)


def is_whole(rows: Any) -> bool:
    return not (rows.dtype.is_floating_point or rows.dtype.is_complex or rows.dtype == torch.bool)


def as_language(data: DataSet, label_key: str | None, vocab_size: int | None, chosen: bool) -> DataSet:
    """`data` with the next tokens as labels. Unless the task was `chosen`, data of another kind is left as it is."""
    given = token_ids(data.train.inputs)
    labels = data.train.labels
    if not (labels.ndim == 2 and tuple(given.shape) == labels.shape and is_whole(given) and is_whole(labels)):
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
