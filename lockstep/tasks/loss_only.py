"""The tasks whose only metric is their loss."""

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
        return _LossAccumulator(self, members)


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    """Labels of any shape, which only the user's loss understands: masks, several labels, several quantities."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        assert self.user_loss
        return self.user_loss(outputs, targets)

    def accumulator(self, members: int) -> MetricAccumulator:
        return _LossAccumulator(self, members)


class _LossAccumulator(MetricAccumulator):
    def __init__(self, task: Task, members: int) -> None:
        super().__init__(members=(2, members), samples=())
        self._task = task

    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        by_sample = outputs.shape[1:2] == voting.shape[1:]
        if not by_sample:  # one loss for the whole batch cannot leave out the samples that a member has trained on
            voting = voting & voting.all(1, keepdim=True)
        for member, (own, counted) in enumerate(zip(outputs, voting, strict=True)):
            if counted.any():
                loss = self._task.loss(own[counted], labels[counted]) if by_sample else self._task.loss(own, labels)
                count_and_sum = torch.tensor([float(loss.counted), loss.total.item()])
                self.totals["members"][:, member] += counted.sum() * count_and_sum
        self.totals["samples"] += voting.any(0).sum()

    def scores(self) -> Scores:
        counts, losses = self.totals["members"]
        vote = {"count": int(self.totals["samples"]), "loss": (losses.sum() / counts.sum()).item()}
        return Scores(vote, {"loss": (losses / counts).tolist()})
