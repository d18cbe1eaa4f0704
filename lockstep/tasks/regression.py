"""Regression on a standardised target. Members vote by averaging their predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.tasks.loss import Loss
from lockstep.tasks.task import MetricAccumulator, Scores, Task


@dataclass(frozen=True)
class Regression(Task):
    unit: float  # the target's standard deviation, which brings errors back to its own units
    mean: float = 0.0

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (1,), ()

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        targets = targets.reshape(outputs.shape)
        return self.user_loss(outputs, targets) if self.user_loss else Loss((outputs - targets).square().mean())

    def read_out(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1, 1)

    def answers(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., 0].double() * self.unit + self.mean, labels.double() * self.unit + self.mean

    def accumulator(self, members: int) -> MetricAccumulator:
        return _RegressionAccumulator(self.unit, members)


class _RegressionAccumulator(MetricAccumulator):
    def __init__(self, unit: float, members: int) -> None:
        super().__init__(members=(2, members), vote=(6,))
        self._unit = unit

    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        guesses = outputs[..., 0].double()
        truth = labels.double()
        self._add_members(voting, (guesses - truth).square())
        voters = voting.sum(0)
        mean = guesses.where(voting, 0).sum(0) / voters
        spread = ((guesses - mean).where(voting, 0).square().sum(0) / (voters - 1).clamp(min=1)).sqrt()
        error = (mean - truth).abs()
        terms = torch.stack([torch.ones_like(truth), error.square(), error, spread, truth, truth.square()])
        self.totals["vote"] += terms[:, voters > 0].sum(1)

    def scores(self) -> Scores:
        count = self.totals["vote"][0]
        losses = self.totals["members"][1] / self.totals["members"][0]
        loss, error, spread, truth, truth_squared = self.totals["vote"][1:] / count
        vote = {
            "count": int(count),
            "loss": loss.item(),
            "rmse": loss.sqrt().item() * self._unit,
            "mae": error.item() * self._unit,
            "r2": (1 - loss / (truth_squared - truth.square())).item(),
        }
        if len(losses) > 1:
            vote["disagreement"] = spread.item() * self._unit
        return Scores(vote, {"loss": losses.tolist(), "rmse": (losses.sqrt() * self._unit).tolist()})
