"""Data without targets, where an output of the model is the loss."""

import torch
from torch import Tensor

from lockstep.tasks.task import MetricAccumulator, Scores


class OwnLoss:
    output_shape = None

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A single number is taken for the mean over the samples. Anything else is summed, and divided by them."""
        return outputs if outputs.ndim == 0 else outputs.sum() / len(targets)

    def accumulator(self, members: int) -> MetricAccumulator:
        return _MetricAccumulator(members=(2, members), count=())


class _MetricAccumulator(MetricAccumulator):
    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        losses = torch.stack([OwnLoss().loss(own, labels) for own in outputs])
        self._add_members(voting, losses[:, None].expand_as(voting))
        self.totals["count"] += voting.any(0).sum()

    def scores(self) -> Scores:
        samples, losses = self.totals["members"]
        vote = {"count": int(self.totals["count"]), "loss": (losses.sum() / samples.sum()).item()}
        return Scores(vote, {"loss": (losses / samples).tolist()})
