"""Batches as a function of the step."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.augment import Augmentation
from data.dataset import DataSet, Split
from data.sampling import Indices, Sampler, Stream
from lockstep.batch import Batch
from lockstep.evaluation import EvalBatch, EvalSplit
from lockstep.randomness import Purpose, integers, permutation


class Feed:
    """Gives each stream its batches from a data set on the device. The last batch of an epoch may be short."""

    def __init__(
        self, data: DataSet, sampler: Sampler, streams: Sequence[Stream], batch_size: int, augmentation: Augmentation
    ) -> None:
        self._data, self._sampler, self._augmentation = data, sampler, augmentation
        self._device = data.train.labels.device
        self.batch_size = min(batch_size, sampler.slots)
        self.steps_per_epoch = math.ceil(sampler.slots / self.batch_size)
        self._rows = streams[:1] if len(set(streams)) == 1 else streams  # alike, they share one row of a batch
        self._seeds = np.array([[stream.seed] for stream in self._rows])
        self._folds = np.array([[stream.fold] for stream in self._rows])
        smoothing = [stream.label_smoothing for stream in self._rows]
        self._smoothing = torch.tensor(smoothing, device=self._device)[:, None, None] if any(smoothing) else None
        self._epoch: tuple[int, Indices, Tensor] | None = None
        self._constant: Batch | None = None

    def batch(self, step: int) -> Batch:
        """The batch of a step, counting from 1."""
        if self._constant:
            return self._constant
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        window = slice(index * self.batch_size, (index + 1) * self.batch_size)
        order, samples = self._order(epoch)
        slots = order[:, window]
        inputs, targets = self._load(samples[:, window], epoch, slots)
        if self._augmentation.mixup:
            # A partner comes from the whole epoch, so that a sample's mix does not depend on the batch around it.
            partners = integers(self._sampler.slots, self._seeds, Purpose.PARTNER, epoch, slots)
            other_inputs, other_targets = self._load(self._samples(partners), epoch, partners)
            shares = self._augmentation.partner_shares(self._seeds, epoch, slots).to(self._device)
            inputs = inputs.lerp(other_inputs, shares.view(*shares.shape, *[1] * (inputs.ndim - 2)))
            targets = targets.lerp(other_targets, shares[..., None])
        if self._smoothing is not None:
            targets = targets * (1 - self._smoothing) + self._smoothing / len(self._data.classes)
        batch = Batch(inputs, targets)
        if self.steps_per_epoch == 1 and not self._augmentation:
            self._constant = batch
        return batch

    def _order(self, epoch: int) -> tuple[Indices, Tensor]:
        """The slots of an epoch in order, and their samples. Within a full batch there is no order to shuffle."""
        if self._epoch is None or self._epoch[0] != epoch:
            if self.steps_per_epoch == 1:
                slots = np.tile(np.arange(self._sampler.slots), (len(self._rows), 1))
            else:
                slots = permutation(self._sampler.slots, self._seeds, Purpose.ORDER, epoch)
            self._epoch = epoch, slots, self._samples(slots)
        return self._epoch[1:]

    def _samples(self, slots: Indices) -> Tensor:
        return torch.from_numpy(self._sampler.samples_at(slots, self._seeds, self._folds)).to(self._device)

    def _load(self, samples: Tensor, epoch: int, slots: Indices) -> tuple[Tensor, Tensor]:
        inputs, labels = (t.index_select(0, samples.flatten()).unflatten(0, samples.shape) for t in self._data.train)
        inputs = self._augmentation.move(inputs, self._seeds, epoch, slots)
        return self._data.normalize(inputs), F.one_hot(labels, len(self._data.classes)).float()

    def splits(self, batch_size: int) -> dict[str, EvalSplit]:
        """What there is to score: the validation and test splits, and the training samples that members never see."""
        splits = {"test": lambda: eval_batches(self._data, self._data.test, batch_size)}
        if val := self._data.val:
            splits = {"val": lambda: eval_batches(self._data, val, batch_size), **splits}
        if self._sampler.resamples:
            splits["out_of_bag" if self._sampler.bootstrap else "out_of_fold"] = lambda: self._unseen(batch_size)
        return dict(splits)

    def _unseen(self, batch_size: int) -> Iterator[EvalBatch]:
        masks = torch.from_numpy(self._sampler.unseen(self._seeds, self._folds)).split(batch_size, dim=1)
        for batch, mask in zip(eval_batches(self._data, self._data.train, batch_size), masks, strict=True):
            yield batch._replace(unseen=mask)


def eval_batches(data: DataSet, split: Split, batch_size: int) -> Iterator[EvalBatch]:
    for inputs, labels in zip(split.inputs.split(batch_size), split.labels.split(batch_size), strict=True):
        yield EvalBatch(data.normalize(inputs), labels)


def bytes_per_member(data: DataSet, batch_size: int, eval_batch_size: int) -> int:
    """What a feed and an evaluation hold for each member: an epoch's order, a batch and its copies, and the scores."""
    classes = len(data.classes)
    batch = min(batch_size, data.train.size) * (math.prod(data.input_shape) + classes)
    return 8 * 4 * data.train.size + 4 * 3 * batch + 4 * 4 * classes * min(eval_batch_size, data.test.size)
