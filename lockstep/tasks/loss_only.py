"""The tasks whose only metric is their loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.tasks.loss import Loss
from lockstep.tasks.task import MetricAccumulator, Scores, Task


class OwnLoss(Task):
    """Data without labels, where an output of the model is the loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        """A single number is taken for the mean over the samples. Anything else is summed, and divided by them."""
        return Loss(outputs if outputs.ndim == 0 else outputs.sum() / len(targets))

    def accumulator(self, members: int) -> MetricAccumulator:
        return LossAccumulator(self, members)


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    """Labels of any shape, which only the user's loss understands: masks, several labels, several quantities."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        assert self.user_loss
        return self.user_loss(outputs, targets)

    def accumulator(self, members: int) -> MetricAccumulator:
        return LossAccumulator(self, members)


class LossAccumulator(MetricAccumulator):
    def __init__(self, task: Task, members: int, names: Sequence[str] = (), by_batch: bool = False) -> None:
        """`names` are those of the loss's further numbers. With `by_batch`, no output belongs to one sample."""
        super().__init__(members=(3 + len(names), members), samples=())
        self._task = task
        self._names = names
        self._by_batch = by_batch

    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        by_sample = not self._by_batch and outputs.shape[1:2] == voting.shape[1:]
        if not by_sample:  # one loss for the whole batch cannot leave out the samples that a member has trained on
            voting = voting & voting.all(1, keepdim=True)
        for member, (own, counted) in enumerate(zip(outputs, voting, strict=True)):
            if counted.any():
                loss = self._task.loss(own[counted], labels[counted]) if by_sample else self._task.loss(own, labels)
                terms = torch.tensor([float(term) for term in (loss.counted, loss.total, 1, *loss.numbers.values())])
                self.totals["members"][:, member] += counted.sum() * terms
        self.totals["samples"] += voting.any(0).sum()

    def scores(self) -> Scores:
        counts, losses, samples, *numbers = self.totals["members"]
        ratios = {"loss": (losses, counts)} | {
            name: (sums, samples) for name, sums in zip(self._names, numbers, strict=True)
        }
        vote = {name: (sums.sum() / over.sum()).item() for name, (sums, over) in ratios.items()}
        each = {name: (sums / over).tolist() for name, (sums, over) in ratios.items()}
        return Scores({"count": int(self.totals["samples"]), **vote}, each)
