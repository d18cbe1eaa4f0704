"""What all tasks have in common: a loss as a sum and a count, which micro-batches and ranks add up, and scores."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError, describe

Totals = dict[str, Tensor]  # of the batches so far, in float64. Those of several ranks add too


class Loss(NamedTuple):
    """The loss of some samples is `total / counted`: a sum, over a count of labels or of their class weights.

    Both are divided by the number of labels, so that gradients have the usual size before the whole batch's count is
    known. The parts of a batch therefore add up weighted by their share of its samples.
    """

    total: Tensor
    counted: Tensor | float = 1.0
    numbers: dict[str, Tensor] = {}  # noqa: RUF012 - further means over the samples, which are only reported

    def mean(self) -> Tensor:
        return self.total * reciprocal(self.counted)


def reciprocal(count: Any) -> Any:
    """1 / count, or 1 for a count of 0: a batch in which nothing counts has no loss and no gradient."""
    return 1 / (count + (count == 0))


class UserLoss:
    """A user's function of (outputs, targets) that gives the mean loss, or the pair of its sum and its count."""

    def __init__(self, function: Callable[[Tensor, Tensor], Any], name: str = "The loss") -> None:
        self.name = name
        self.source = function
        self._like: Tensor | None = None
        if isinstance(function, nn.Module):
            if any(parameter.requires_grad for parameter in function.parameters()):
                raise UserError(f"{name} has parameters, which nothing would train. Move them to the model.")
            self._like = next((buffer for buffer in function.buffers() if buffer.is_floating_point()), None)
        self._function = _with_count(function) if _is_weighted_mean(function) else function

    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss:
        device = outputs.device
        if self._like is not None:  # evaluation and parity's reference have other devices and types
            outputs = outputs.to(self._like)
        targets = targets.to(outputs) if targets.is_floating_point() else targets.to(outputs.device)
        if type(self.source) is nn.BCELoss and targets.numel() == outputs.numel():  # as task=binary shapes them
            targets = targets.reshape(outputs.shape).to(outputs)
        result = self._function(outputs, targets)
        total, count = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(total, Tensor) or total.ndim:
            raise UserError(f"{self.name} must give one number, the mean over the batch, or the pair (sum, count).")
        if count is None:
            return Loss(total.to(device))
        count = count.detach().to(device) if isinstance(count, Tensor) else count
        return Loss(total.to(device) / targets.numel(), count / targets.numel())


def _is_weighted_mean(function: Any) -> bool:
    """Recognise torch's two losses that divide by the sum of the labels' weights, and not by their number."""
    forward = getattr(type(function), "forward", None)
    return forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward) and function.reduction == "mean"


def _with_count(loss: Any) -> Callable[[Tensor, Tensor], Any]:
    """Turn such a loss into a function that returns its sum and its count."""
    summed = copy.copy(loss)
    summed.reduction = "sum"

    def sum_and_count(outputs: Tensor, targets: Tensor) -> Any:
        if targets.is_floating_point():  # against probabilities, torch divides by the number of samples
            return loss(outputs, targets)
        counted = targets != loss.ignore_index
        weights = counted if loss.weight is None else loss.weight[torch.where(counted, targets, 0)] * counted
        return summed(outputs, targets), weights.sum()

    return sum_and_count


@dataclass(frozen=True)
class Metric:
    """A function of a whole split's answers and targets, as `Task.answers` gives them, which batches cannot add up."""

    name: str  # among the scores
    function: Callable[[Tensor, Tensor], Any]
    source: str  # for messages

    def __call__(self, answers: Tensor, targets: Tensor) -> float:
        """Compute the metric. It is NaN for no samples, and for the answers of a member that has diverged."""
        if not len(targets) or not answers.isfinite().all():
            return math.nan
        try:
            value = self.function(answers.clone(), targets.clone())
        except Exception as error:  # the user's own code may raise anything
            shapes = f"answers shaped {list(answers.shape)} and targets shaped {list(targets.shape)}"
            raise UserError(f"{self.source} fails on {shapes}: {describe(error)}") from error
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"{self.source} must give one number, and gave a {type(value).__name__}.") from error

    def of_members(self, answers: Tensor, targets: Tensor, voting: Tensor) -> tuple[float, list[float]]:
        """Score the members' mean answers, and each member's own. `voting` [members, samples] marks what counts."""
        each = [self(own[counted], targets[counted]) for own, counted in zip(answers, voting, strict=True)]
        if len(each) == 1:
            return each[0], each
        votes = voting.view(*voting.shape, *[1] * (answers.ndim - 2))
        mean = answers.where(votes, 0).sum(0) / votes.sum(0)
        counted = voting.any(0)
        return self(mean[counted], targets[counted]), each


def _auc(probabilities: Tensor, labels: Tensor) -> float:
    """The area under the ROC curve for the second of two classes. With more, the mean of each against the rest."""
    from sklearn.metrics import roc_auc_score  # which takes a while to import

    present = labels.unique().tolist()
    if len(present) < 2:
        return math.nan
    classes = torch.tensor([1] if probabilities.shape[1] == 2 else present)
    return roc_auc_score((labels[:, None] == classes).squeeze(1).numpy(), probabilities[:, classes].squeeze(1).numpy())


def _f1(probabilities: Tensor, labels: Tensor) -> float:
    """The F1 score of the second of two classes. With more, the mean over those that occur or are predicted."""
    from sklearn.metrics import f1_score

    average = "binary" if probabilities.shape[1] == 2 else "macro"
    return f1_score(labels.numpy(), probabilities.argmax(1).numpy(), average=average, zero_division=0)


BUILT_IN = {"auc": Metric("auc", _auc, "metric=auc"), "f1": Metric("f1", _f1, "metric=f1")}


@dataclass(frozen=True)
class Scores:
    """How some members did on one split. NaN where nothing was counted."""

    vote: dict[str, Any]  # of all together: `count`, `loss`, and what else the task reports
    members: dict[str, list[float]]  # of each alone, for the headline scores

    @property
    def headline(self) -> dict[str, float]:
        """The joint values of the scores that each member has too, such as the loss and the accuracy."""
        return {key: self.vote[key] for key in self.members}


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
        """Reduce the outputs, on their device, to what `add` needs. Only that goes to the host."""
        return self.read_out(outputs)

    def answers(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the result of `read_out`, and its labels, to what a `Metric` takes. Members vote by their mean."""
        return outputs, labels

    @abstractmethod
    def total_shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        """Of the sums from which the scores follow."""

    def no_totals(self, members: int) -> Totals:
        return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in self.total_shapes(members).items()}

    @abstractmethod
    def add(self, totals: Totals, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        """Count `outputs` [members, samples, ...] wherever `voting` [members, samples] is set."""

    @abstractmethod
    def scores(self, totals: Totals) -> Scores: ...


def by_member(voting: Tensor, *values: Tensor) -> Tensor:
    """How many samples each member votes on, and its sums of the `values` over those: [1 + values, members]."""
    return torch.stack([each.where(voting, 0).sum(-1, dtype=torch.float64) for each in (voting, *values)])
