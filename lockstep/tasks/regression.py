"""Regression on a standardised target. Members vote by averaging their predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.tasks.task import Loss, Scores, Task, Totals, by_member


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

    def total_shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        return {"members": (2, members), "vote": (6,)}

    def add(self, totals: Totals, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        guesses = outputs[..., 0].double()
        truth = labels.double()
        totals["members"] += by_member(voting, (guesses - truth).square())
        voters = voting.sum(0)
        mean = guesses.where(voting, 0).sum(0) / voters
        spread = ((guesses - mean).where(voting, 0).square().sum(0) / (voters - 1).clamp(min=1)).sqrt()
        error = (mean - truth).abs()
        terms = torch.stack([torch.ones_like(truth), error.square(), error, spread, truth, truth.square()])
        totals["vote"] += terms[:, voters > 0].sum(1)

    def scores(self, totals: Totals) -> Scores:
        count = totals["vote"][0]
        losses = totals["members"][1] / totals["members"][0]
        loss, error, spread, truth, truth_squared = totals["vote"][1:] / count
        vote = {
            "count": int(count),
            "loss": loss.item(),
            "rmse": loss.sqrt().item() * self.unit,
            "mae": error.item() * self.unit,
            "r2": (1 - loss / (truth_squared - truth.square())).item(),
        }
        if len(losses) > 1:
            vote["disagreement"] = spread.item() * self.unit
        return Scores(vote, {"loss": losses.tolist(), "rmse": (losses.sqrt() * self.unit).tolist()})
