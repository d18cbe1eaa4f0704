"""Batches as a function of the step. Members hold indices, never copies of the data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.core.batch import IGNORED, Batch, BatchShard, EvalBatch, EvalSplit, Inputs
from lockstep.core.containers import upload
from lockstep.core.errors import UserError
from lockstep.core.randomness import Purpose, integers, permutation, permuted
from lockstep.core.trees import leaves, tree_map
from lockstep.core.world import ALONE, World
from lockstep.data.augment import Augmentation
from lockstep.data.cache import OnDisk
from lockstep.data.dataset import DataSet, Split

Indices = NDArray[np.int64]
_MOST_LOGITS = 2**25  # of one member, in a pass that scores a language model


@dataclass(frozen=True)
class Stream:
    """What sets one member's batches apart."""

    seed: int  # of the order, the resample and the augmentation
    fold: int = 0
    label_smoothing: float = 0.0


@dataclass(frozen=True, eq=False)
class Sampler:
    """Which samples each member trains on. Its epoch is a run through its slots, each of which is one sample."""

    samples: int
    bootstrap: bool = False
    folds: int | None = None
    seed: int = 0  # of the folds
    groups: Indices | None = None  # each sample's. A fold or a resample takes whole groups

    def __post_init__(self) -> None:
        if self.folds and self.folds > self.samples:
            raise UserError(f"kfold cannot cut {self.samples} samples into {self.folds} folds. Lower ensemble.size.")
        if self.folds and self.groups is not None and self.folds > (count := len(self._sizes)):
            raise UserError(f"kfold cannot cut {count} groups into {self.folds} folds. Lower ensemble.size.")

    @property
    def resamples(self) -> bool:
        return self.bootstrap or self.folds is not None

    @property
    def slots(self) -> int:
        """So that all members step together, one whose fold is not the smallest sees a few samples twice."""
        return self.samples - int(np.diff(self._folded[1]).min()) if self.folds else self.samples

    def samples_at(self, slots: Indices, seeds: Indices, folds: Indices) -> Indices:
        """The samples in `slots` [members, any], given each member's seed and fold as a column."""
        if self.bootstrap and self.groups is not None:
            each = zip(seeds[:, 0], np.broadcast_to(slots, (len(seeds), slots.shape[1])), strict=True)
            return np.stack([self._resample(seed)[own] for seed, own in each])
        if self.bootstrap:  # one resample for good: drawing afresh every epoch would be no bootstrap
            return integers(self.samples, seeds, Purpose.BOOTSTRAP, slots)
        if self.folds:
            dealt, edges = self._folded
            start, stop = edges[folds], edges[folds + 1]
            return dealt[(stop + slots % (self.samples - (stop - start))) % self.samples]
        return slots

    def unseen(self, seeds: Indices, folds: Indices) -> NDArray[np.bool_]:
        """[members, samples]: the samples of whose group each member never trains on any."""
        mask = np.ones((len(seeds), self.samples), bool)
        np.put_along_axis(mask, self._group[self.samples_at(np.arange(self.slots)[None], seeds, folds)], False, axis=1)
        return mask[:, self._group]

    @cached_property
    def _group(self) -> Indices:
        """Each sample's group, numbered from 0."""
        return np.arange(self.samples) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @cached_property
    def _sizes(self) -> Indices:
        return np.bincount(self._group)

    @cached_property
    def _by_group(self) -> Indices:
        return np.argsort(self._group, kind="stable")

    @cached_property
    def _folded(self) -> tuple[Indices, Indices]:
        """The samples, fold after fold, and the edges of the folds. Each group goes to the emptiest, largest first."""
        assert self.folds
        dealt = permutation(self.samples, self.seed, Purpose.FOLDS)
        if self.groups is None:
            return dealt, np.arange(self.folds + 1) * self.samples // self.folds
        shuffled = permutation(len(self._sizes), self.seed, Purpose.FOLDS)
        fold_of = np.empty_like(shuffled)
        filled = np.zeros(self.folds, np.int64)
        for group in shuffled[np.argsort(-self._sizes[shuffled], kind="stable")]:
            fold_of[group] = filled.argmin()
            filled[fold_of[group]] += self._sizes[group]
        return dealt[np.argsort(fold_of[self._group[dealt]], kind="stable")], np.append(0, filled.cumsum())

    def _resample(self, seed: int) -> Indices:
        """The samples of groups that are drawn with replacement, until the slots are full."""
        slots = np.arange(self.samples)
        drawn = integers(len(self._sizes), seed, Purpose.BOOTSTRAP, slots)
        ends = self._sizes[drawn].cumsum()
        draw = np.searchsorted(ends, slots, side="right")
        return self._by_group[self._sizes.cumsum()[drawn[draw]] - (ends[draw] - slots)]


@dataclass(eq=False)
class BatchSource(ABC):
    """Lockstep's own loader, or a user's. A batch follows from its step, so a checkpoint needs no state of theirs."""

    is_regular: ClassVar[bool]  # whether every batch has one of the `batch_sizes`, and all samples one shape

    data: DataSet
    streams: Sequence[Stream]  # one for each member
    _: KW_ONLY
    world: World = ALONE  # the ranks that divide each batch, and the batches to score
    whole_batches: bool = False  # for an engine that deals out the training samples itself
    served: range | None = None  # the members that get training batches, if not all
    batch_size: int = field(init=False)
    batch_sizes: set[int] = field(init=False)  # that an epoch has
    steps_per_epoch: int = field(init=False)

    def __post_init__(self) -> None:
        self._sharing = ALONE if self.whole_batches else self.world
        are_alike = len(set(self.streams)) == 1  # and so share one row of a batch
        self._distinct = self.streams[:1] if are_alike else self.streams
        self._rows = self._distinct if are_alike or self.served is None else [self.streams[k] for k in self.served]

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """This rank's part of the batch of a step, counting from 1."""

    def samples_in(self, steps: int) -> int | None:
        """How many a member has trained on after so many steps. None if that is not known."""
        return steps * self.batch_size - steps // self.steps_per_epoch * (self.batch_size - min(self.batch_sizes))

    def of_members(self, members: range) -> Self:
        """Some members' batches, whole. What there is to score stays that of all."""
        return replace(self, served=members, whole_batches=True)

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        """What there is to score, by name."""
        return {name: partial(self._scored, of, batch_size) for name, of in self.data.splits.items() if name != "train"}

    @abstractmethod
    def _scored(self, split: Split, batch_size: int) -> Iterator[EvalBatch]: ...


@dataclass(eq=False)
class BatchLoader(BatchSource):
    """Gives each stream its batches, of which a rank loads only its part. The last batch of an epoch may be short."""

    is_regular = True

    sampler: Sampler
    most_samples: int  # in a batch
    augmentation: Augmentation
    drop_last: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._device = self.data.train.labels.device
        self.batch_size = min(self.most_samples, self.sampler.slots)
        whole, rest = divmod(self.sampler.slots, self.batch_size)
        short = {rest} if rest and not self.drop_last else set()
        self.batch_sizes = {self.batch_size, *short}
        self.steps_per_epoch = whole + len(short)
        self._full_batch = self.batch_size == self.sampler.slots
        smooths = any(stream.label_smoothing for stream in self.streams)
        smoothing = [stream.label_smoothing for stream in self._rows]
        self._smoothing = torch.tensor(smoothing, device=self._device)[:, None, None] if smooths else None
        self._soft = bool(self.augmentation.mixup) or smooths
        self._seeds, self._folds = _columns(self._rows)
        self._on_disk = [of for of in leaves(self.data.train.inputs) if isinstance(of, OnDisk) and not self.data.redraw]
        self._epoch: tuple[int, Indices, Tensor] | None = None
        self._constant: Batch | None = None

    def batch(self, step: int) -> Batch:
        if self._constant:
            return self._constant
        epoch, shard, window = self._position(step)
        slots, samples = self._drawn(epoch, window)
        inputs, targets = self._load(samples, epoch, slots)
        if self.augmentation.mixup:
            partners = self._partners(epoch, slots)
            other_inputs, other_targets = self._load(self._samples(partners), epoch, partners)
            shares = upload(self.augmentation.partner_shares(self._seeds, epoch, slots), self._device)
            inputs, targets = tree_map(partial(_mixed, shares), (inputs, targets), (other_inputs, other_targets))
        if self._smoothing is not None:
            counted = targets.sum(-1, keepdim=True) > 0  # an ignored label has no probability to spread
            targets = targets * (1 - self._smoothing) + self._smoothing * counted / len(self.data.classes)
        if self.data.binary:
            targets = targets[..., 1] if self._soft else targets.float()
        batch = Batch(self.data.given(inputs, targets), targets, shard)
        if self._full_batch and not (self.augmentation or self.data.redraw):
            self._constant = batch
        elif self._on_disk:
            self._prefetch(step + 1)
        return batch

    def _position(self, step: int) -> tuple[int, BatchShard, slice]:
        """A step's epoch, this rank's part of its batch, and where that lies in the epoch."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        first = index * self.batch_size
        shard = BatchShard(min(self.batch_size, self.sampler.slots - first), self._sharing)
        return epoch, shard, slice(first + shard.samples.start, first + shard.samples.stop)

    def _partners(self, epoch: int, slots: Indices) -> Indices:
        """They come from the whole epoch, so that a sample's mix does not depend on the batch around it."""
        return integers(self.sampler.slots, self._seeds, Purpose.PARTNER, epoch, slots)

    def _prefetch(self, step: int) -> None:
        epoch, _, window = self._position(step)
        slots, samples = self._drawn(epoch, window)
        wanted = [samples, self._samples(self._partners(epoch, slots))] if self.augmentation.mixup else [samples]
        for rows in self._on_disk:
            rows.prefetch([each.flatten() for each in wanted])

    def _drawn(self, epoch: int, positions: slice) -> tuple[Indices, Tensor]:
        """The slots at some positions of an epoch, and their samples."""
        if self.data.is_windows:
            numbers = np.arange(positions.start, positions.stop)
            slots = permuted(numbers, self.sampler.slots, self._seeds, Purpose.ORDER, epoch)
            return slots, self._samples(slots)
        order, samples = self._order(epoch)
        return order[:, positions], samples[:, positions]

    def _order(self, epoch: int) -> tuple[Indices, Tensor]:
        """The slots of an epoch in order, and their samples. Within a full batch there is no order to shuffle."""
        if self._epoch is None or self._epoch[0] != epoch:
            if self._full_batch:
                slots = np.tile(np.arange(self.sampler.slots), (len(self._rows), 1))
            else:
                slots = permutation(self.sampler.slots, self._seeds, Purpose.ORDER, epoch)
            self._epoch = epoch, slots, self._samples(slots)
        return self._epoch[1:]

    def _samples(self, slots: Indices) -> Tensor:
        return torch.from_numpy(self.sampler.samples_at(slots, self._seeds, self._folds))

    def _load(self, samples: Tensor, epoch: int, slots: Indices) -> tuple[Inputs, Tensor]:
        if redraw := self.data.redraw:
            seeds = integers(2**62, self._seeds, Purpose.TRANSFORM, epoch, slots).ravel().tolist()
            taken = tree_map(partial(upload, device=self._device), redraw(samples.flatten(), seeds))
        else:
            taken = self.data.train.take(samples.flatten())
        inputs, labels = tree_map(lambda t: t.unflatten(0, samples.shape), taken)
        inputs = tree_map(lambda images: self.augmentation.move(images, self._seeds, epoch, slots), inputs)
        inputs = tree_map(lambda images: self.augmentation.resize(images, epoch), inputs)
        if self._soft and self.data.classes:  # which are to be mixed or smoothed, as probabilities
            labels = (labels[..., None] == torch.arange(len(self.data.classes), device=self._device)).float()
        return self.data.prepare(inputs), labels

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        """Beside the validation and test splits, the training samples that members never see."""
        batch_size = _scored_at_once(self.data, self.batch_size, batch_size)
        splits = super().splits(batch_size)
        if self.sampler.resamples:
            name = "out_of_bag" if self.sampler.bootstrap else "out_of_fold"
            splits[name] = partial(self._scored, self.data.train, batch_size, only_unseen=True)
        return splits

    def _scored(self, split: Split, batch_size: int, only_unseen: bool = False) -> Iterator[EvalBatch]:
        unseen = torch.from_numpy(self.sampler.unseen(*_columns(self._distinct))) if only_unseen else None
        if unseen is not None and self.data.lineage.seen is not None:
            unseen &= ~torch.from_numpy(self.data.lineage.seen)
        for start in range(self.world.rank * batch_size, split.size, self.world.size * batch_size):
            stop = min(start + batch_size, split.size)
            samples = torch.arange(start, stop)
            if self.data.classes:
                samples = samples[split.labels[start:stop].cpu() != IGNORED]
            if len(samples):
                yield EvalBatch(*self.data.examples(split, samples), None if unseen is None else unseen[:, samples])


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
