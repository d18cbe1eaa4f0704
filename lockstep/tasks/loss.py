"""A loss as a sum and a count, in which form micro-batches and ranks add up exactly."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError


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
