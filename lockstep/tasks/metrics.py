"""Metrics that do not add up batch by batch, and so need the answers for a whole split."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError, describe


@dataclass(frozen=True)
class Metric:
    """A function of (answers, targets), both as `Task.answers` gives them, on the host."""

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
