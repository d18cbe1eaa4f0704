"""Batches as a function of the step."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lockstep.core.batch import IGNORED, Batch, BatchShard, EvalBatch, EvalSplit, Inputs
from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers, permutation, permuted
from lockstep.core.transfer import upload
from lockstep.core.trees import leaves, tree_map
from lockstep.core.world import ALONE, World
from lockstep.data.augment import Augmentation
from lockstep.data.cache import OnDisk
from lockstep.data.dataset import DataSet, Split
from lockstep.data.sampling import Indices, Sampler, Stream

_MOST_LOGITS = 2**25  # of one member, in a pass that scores a language model


class BatchSource(Protocol):
    """Lockstep's own loader, or a user's. A batch follows from its step, so a checkpoint needs no state of theirs."""

    batch_size: int
    batch_sizes: set[int]  # that an epoch has
    steps_per_epoch: int

    def batch(self, step: int) -> Batch:
        """This rank's part of the batch of a step, counting from 1."""

    def of_members(self, members: range) -> "BatchSource":
        """Some members' batches, whole. What there is to score stays that of all."""

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        """What there is to score, by name."""


class BatchLoader:
    """Gives each stream its batches, of which a rank loads only its part. The last batch of an epoch may be short."""

    def __init__(
        self,
        data: DataSet,
        sampler: Sampler,
        streams: Sequence[Stream],
        batch_size: int,
        augmentation: Augmentation,
        world: World = ALONE,
        whole_batches: bool = False,
        drop_last: bool = False,
    ) -> None:
        """`whole_batches` is for an engine that deals out the training samples itself."""
        self._sharing = ALONE if whole_batches else world
        self._data = data
        self._sampler = sampler
        self._augmentation = augmentation
        self._device = data.train.labels.device
        self._world = world
        self.batch_size = min(batch_size, sampler.slots)
        self.steps_per_epoch = sampler.steps_per_epoch(self.batch_size, drop_last)
        self.batch_sizes = {self.batch_size, (not drop_last and sampler.slots % self.batch_size) or self.batch_size}
        self._full_batch = self.batch_size == sampler.slots
        self._streams = streams[:1] if len(set(streams)) == 1 else streams  # alike, they share one row of a batch
        self._smooths = any(stream.label_smoothing for stream in streams)
        self._soft = bool(augmentation.mixup) or self._smooths
        self._serve(self._streams)
        self._on_disk = [rows for rows in leaves(data.train.inputs) if isinstance(rows, OnDisk) and not data.redraw]

    def _serve(self, rows: Sequence[Stream]) -> None:
        self._rows = rows
        self._seeds, self._folds = _columns(rows)
        smoothing = [stream.label_smoothing for stream in rows]
        self._smoothing = torch.tensor(smoothing, device=self._device)[:, None, None] if self._smooths else None
        self._epoch: tuple[int, Indices, Tensor] | None = None
        self._constant: Batch | None = None

    def batch(self, step: int) -> Batch:
        if self._constant:
            return self._constant
        epoch, shard, window = self._position(step)
        slots, samples = self._drawn(epoch, window)
        inputs, targets = self._load(samples, epoch, slots)
        if self._augmentation.mixup:
            partners = self._partners(epoch, slots)
            other_inputs, other_targets = self._load(self._samples(partners), epoch, partners)
            shares = upload(self._augmentation.partner_shares(self._seeds, epoch, slots), self._device)
            inputs, targets = tree_map(partial(_mixed, shares), (inputs, targets), (other_inputs, other_targets))
        if self._smoothing is not None:
            counted = targets.sum(-1, keepdim=True) > 0  # an ignored label has no probability to spread
            targets = targets * (1 - self._smoothing) + self._smoothing * counted / len(self._data.classes)
        targets = self._for_task(targets)
        batch = Batch(self._data.given(inputs, targets), targets, shard)
        if self._full_batch and not (self._augmentation or self._data.redraw):
            self._constant = batch
        elif self._on_disk:
            self._prefetch(step + 1)
        return batch

    def _position(self, step: int) -> tuple[int, BatchShard, slice]:
        """A step's epoch, this rank's part of its batch, and where that lies in the epoch."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        first = index * self.batch_size
        shard = BatchShard(min(self.batch_size, self._sampler.slots - first), self._sharing)
        return epoch, shard, slice(first + shard.samples.start, first + shard.samples.stop)

    def _partners(self, epoch: int, slots: Indices) -> Indices:
        """They come from the whole epoch, so that a sample's mix does not depend on the batch around it."""
        return integers(self._sampler.slots, self._seeds, Purpose.PARTNER, epoch, slots)

    def _prefetch(self, step: int) -> None:
        epoch, _, window = self._position(step)
        slots, samples = self._drawn(epoch, window)
        wanted = [samples, self._samples(self._partners(epoch, slots))] if self._augmentation.mixup else [samples]
        for rows in self._on_disk:
            rows.prefetch([each.flatten() for each in wanted])

    def of_members(self, members: range) -> "BatchLoader":
        part = copy.copy(self)
        part._sharing = ALONE
        part._serve(self._streams if len(self._streams) == 1 else [self._streams[member] for member in members])
        return part

    def _drawn(self, epoch: int, positions: slice) -> tuple[Indices, Tensor]:
        """The slots at some positions of an epoch, and their samples."""
        if self._data.is_windows:
            numbers = np.arange(positions.start, positions.stop)
            slots = permuted(numbers, self._sampler.slots, self._seeds, Purpose.ORDER, epoch)
            return slots, self._samples(slots)
        order, samples = self._order(epoch)
        return order[:, positions], samples[:, positions]

    def _order(self, epoch: int) -> tuple[Indices, Tensor]:
        """The slots of an epoch in order, and their samples. Within a full batch there is no order to shuffle."""
        if self._epoch is None or self._epoch[0] != epoch:
            if self._full_batch:
                slots = np.tile(np.arange(self._sampler.slots), (len(self._rows), 1))
            else:
                slots = permutation(self._sampler.slots, self._seeds, Purpose.ORDER, epoch)
            self._epoch = epoch, slots, self._samples(slots)
        return self._epoch[1:]

    def _samples(self, slots: Indices) -> Tensor:
        return torch.from_numpy(self._sampler.samples_at(slots, self._seeds, self._folds))

    def _load(self, samples: Tensor, epoch: int, slots: Indices) -> tuple[Inputs, Tensor]:
        if redraw := self._data.redraw:
            seeds = integers(2**62, self._seeds, Purpose.TRANSFORM, epoch, slots).ravel().tolist()
            taken = tree_map(partial(upload, device=self._device), redraw(samples.flatten(), seeds))
        else:
            taken = self._data.train.take(samples.flatten())
        inputs, labels = tree_map(lambda t: t.unflatten(0, samples.shape), taken)
        inputs = tree_map(lambda images: self._augmentation.move(images, self._seeds, epoch, slots), inputs)
        inputs = tree_map(lambda images: self._augmentation.resize(images, epoch), inputs)
        return self._data.prepare(inputs), self._probabilities(labels)

    def _probabilities(self, labels: Tensor) -> Tensor:
        """Only for classes that are to be mixed or smoothed."""
        classes = len(self._data.classes)
        return (
            (labels[..., None] == torch.arange(classes, device=self._device)).float()
            if classes and self._soft
            else labels
        )

    def _for_task(self, targets: Tensor) -> Tensor:
        return (targets[..., 1] if self._soft else targets.float()) if self._data.binary else targets

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        """What there is to score: the validation and test splits, and the training samples that members never see."""
        batch_size = _scored_at_once(self._data, self.batch_size, batch_size)
        held_out = {"val": self._data.val, "test": self._data.test}
        splits = {name: partial(self._scored, split, batch_size) for name, split in held_out.items() if split}
        if self._sampler.resamples:
            name = "out_of_bag" if self._sampler.bootstrap else "out_of_fold"
            splits[name] = partial(self._scored, self._data.train, batch_size, only_unseen=True)
        return dict(splits)

    def _scored(self, split: Split, batch_size: int, only_unseen: bool = False) -> Iterator[EvalBatch]:
        unseen = torch.from_numpy(self._sampler.unseen(*_columns(self._streams))) if only_unseen else None
        if unseen is not None and self._data.lineage.seen is not None:
            unseen &= ~torch.from_numpy(self._data.lineage.seen)
        for start in range(self._world.rank * batch_size, split.size, self._world.size * batch_size):
            stop = min(start + batch_size, split.size)
            samples = torch.arange(start, stop)
            if self._data.classes:
                samples = samples[split.labels[start:stop].cpu() != IGNORED]
            if len(samples):
                yield EvalBatch(*self._data.examples(split, samples), None if unseen is None else unseen[:, samples])


def _columns(streams: Sequence[Stream]) -> tuple[Indices, Indices]:
    """Their seeds and their folds."""
    return np.array([[stream.seed] for stream in streams]), np.array([[stream.fold] for stream in streams])


def _mixed(shares: Tensor, own: Tensor, partner: Tensor) -> Tensor:
    if not own.is_floating_point():
        raise UserError(f"data.mixup cannot blend values of {own.dtype}, such as token ids or masks. Set it to 0.")
    return own.lerp(partner, shares.view(*shares.shape, *[1] * (own.ndim - 2)).to(own))


def _logits_per_sample(data: DataSet) -> int:
    if data.vocabulary and data.task == "language":
        return data.train.labels.shape[1] * data.vocabulary.size
    return max(1, len(data.classes))


def _scored_at_once(data: DataSet, batch_size: int, eval_batch_size: int) -> int:
    """A language model's logits are large, so it scores no more samples at once than it trains on."""
    if data.task != "language":
        return eval_batch_size
    return max(1, min(eval_batch_size, batch_size, _MOST_LOGITS // _logits_per_sample(data)))


def bytes_per_member(data: DataSet, batch_size: int, eval_batch_size: int) -> int:
    """What loading and scoring hold for each member: an epoch's order, a batch and its copies, and the scores."""
    order = 0 if data.is_windows else data.train.size
    batch = min(batch_size, data.train.size) * (math.prod(data.input_shape) + max(1, len(data.classes)))
    scored = min(_scored_at_once(data, batch_size, eval_batch_size), data.test.size)
    return 8 * 4 * order + 4 * 3 * batch + 4 * 4 * _logits_per_sample(data) * scored
