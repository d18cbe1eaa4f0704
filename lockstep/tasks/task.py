"""What all tasks have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.tasks.loss import Loss, UserLoss
from lockstep.tasks.metrics import Metric


@dataclass(frozen=True)
class Scores:
    """How some members did on one split. NaN where nothing was counted."""

    vote: dict[str, Any]  # of all together: `count`, `loss`, and what else the task reports
    members: dict[str, list[float]]  # of each alone, for the headline scores

    @property
    def headline(self) -> dict[str, float]:
        """The joint values of the scores that each member has too, such as the loss and the accuracy."""
        return {key: self.vote[key] for key in self.members}


class MetricAccumulator(ABC):
    """Adds up metrics batch by batch. All that it knows is in `totals`, so those of several ranks add too."""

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


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """What the labels mean: the loss that is trained, and the metrics that are reported."""

    user_loss: UserLoss | None = None  # trained in place of the task's own, which is still what is scored
    metric: Metric | None = None  # scored beside the task's own

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        """What the model may give for one sample. Empty for anything."""
        return ()

    @property
    def counts(self) -> bool:
        """Whether a loss's count can be other than 1, so that an engine must divide by it."""
        return self.user_loss is not None

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        """The loss of one micro-batch."""

    def read_out(self, outputs: Tensor) -> Tensor:
        """Bring outputs [members, samples, ...] into one form, whichever of `output_shapes` they have."""
        return outputs

    def for_metrics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Reduce the outputs, on their device, to what the accumulator needs. Only that goes to the host."""
        return self.read_out(outputs)

    def answers(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the result of `read_out`, and its labels, to what a `Metric` takes. Members vote by their mean."""
        return outputs, labels

    @abstractmethod
    def accumulator(self, members: int) -> MetricAccumulator: ...
