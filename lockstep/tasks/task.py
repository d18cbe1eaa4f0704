"""What classification, regression and a model's own loss have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Criterion = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) -> the mean loss


@dataclass(frozen=True)
class Scores:
    """How some members did on one split. NaN where nothing was counted."""

    vote: dict[str, Any]  # of all together: `count`, `loss`, and what else the objective reports
    members: dict[str, list[float]]  # of each alone, for the headline scores

    @property
    def headline(self) -> dict[str, float]:
        return {key: self.vote[key] for key in self.members}


class MetricAccumulator(ABC):
    """Adds up scores batch by batch. All that it knows is in `totals`, so the accumulators of several ranks add too."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self.totals = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}

    @abstractmethod
    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        """Count `outputs` [members, samples, ...] wherever `voting` [members, samples] is set."""

    @abstractmethod
    def scores(self) -> Scores: ...

    def _add_members(self, voting: Tensor, *values: Tensor) -> None:
        for total, each in zip(self.totals["members"], (voting, *values), strict=True):
            total += each.where(voting, 0).sum(-1, dtype=torch.float64)


class Objective(Protocol):
    @property
    def output_shape(self) -> tuple[int, ...] | None:
        """What the model must give for a sample, or None for anything."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over a micro-batch."""

    def accumulator(self, members: int) -> MetricAccumulator: ...
