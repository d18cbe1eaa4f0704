"""The tasks whose only metric is their loss: the model's own, a user's on any labels, or that of an objective.

An objective is a user's function of a model and a batch, which gives the loss and any further numbers.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lockstep.core.containers import copied, map_tensors
from lockstep.core.errors import UserError
from lockstep.modules.calling import Signature
from lockstep.modules.modes import in_mode
from lockstep.modules.spec import is_16_bit
from lockstep.tasks.task import Loss, Scores, Task, Totals

_TAKEN = {"loss", "count", "lr", "grad_norm", "loss_scale", "skipped_steps"}  # by a run's own records


@dataclass(frozen=True, kw_only=True)
class Objective(Signature):
    """Calls a model through `function`. The result is one vector, which vmap and a sharding library can pass on.

    It holds the loss, its count or NaN for a mean, and the numbers that have these `names`.
    """

    function: Callable[[nn.Module, Any], Any]
    names: tuple[str, ...] = ()
    widens: bool = False  # whether the model's outputs are in 16 bits, and reach the function in fp32

    def outputs(self, model: nn.Module, inputs: Any) -> Tensor:
        result = self._evaluate(model, inputs)
        total, count = total_and_count(result)
        numbers = [result.get(name, math.nan) for name in self.names if isinstance(result, Mapping)]
        numbers += [math.nan] * (len(self.names) - len(numbers))
        total = total.to(torch.promote_types(total.dtype, torch.float32))
        others = (torch.as_tensor(value).detach().to(total).reshape(()) for value in (count, *numbers))
        return torch.stack([total, *others])

    def further_numbers(self, model: nn.Module, inputs: Any) -> tuple[str, ...]:
        """Find their names by calling the function, in training and in evaluation."""
        results = [self._evaluate(in_mode(model, mode), copied(inputs)) for mode in (True, False)]
        entries = (entry for result in results if isinstance(result, Mapping) for entry in result.items())
        names = [name for name, value in entries if _is_number(value) and name != "loss"]
        if taken := _TAKEN.intersection(names):
            raise UserError(f"A run reports {min(taken)} itself, so no number beside the loss can have that name.")
        return tuple(dict.fromkeys(names))

    def _evaluate(self, model: nn.Module, inputs: Any) -> Any:
        with model.register_forward_hook(widened) if self.widens else nullcontext():
            return self.function(model, inputs)


@dataclass(frozen=True, kw_only=True)
class LossOnly(Task):
    """Labels of any shape, which only the user's loss understands: masks, several labels, several quantities."""

    by_batch: ClassVar[bool] = False  # whether no output belongs to one sample, whatever its shape

    names: tuple[str, ...] = ()  # of the loss's further numbers

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        assert self.user_loss
        return self.user_loss(outputs, targets)

    def total_shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        return {"members": (3 + len(self.names), members), "samples": ()}

    def add(self, totals: Totals, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        by_sample = not self.by_batch and outputs.shape[1:2] == voting.shape[1:]
        if not by_sample:  # one loss for the whole batch cannot leave out the samples that a member has trained on
            voting = voting & voting.all(1, keepdim=True)
        for member, (own, counted) in enumerate(zip(outputs, voting, strict=True)):
            if counted.any():
                loss = self.loss(own[counted], labels[counted]) if by_sample else self.loss(own, labels)
                terms = torch.tensor([float(term) for term in (loss.counted, loss.total, 1, *loss.numbers.values())])
                totals["members"][:, member] += counted.sum() * terms
        totals["samples"] += voting.any(0).sum()

    def scores(self, totals: Totals) -> Scores:
        counts, losses, samples, *numbers = totals["members"]
        ratios = {"loss": (losses, counts)} | {name: (numbers[at], samples) for at, name in enumerate(self.names)}
        vote = {name: (sums.sum() / over.sum()).item() for name, (sums, over) in ratios.items()}
        each = {name: (sums / over).tolist() for name, (sums, over) in ratios.items()}
        return Scores({"count": int(totals["samples"]), **vote}, each)


class OwnLoss(LossOnly):
    """Data without labels, where an output of the model is the loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        """A single number is taken for the mean over the samples. Anything else is summed, and divided by them."""
        return Loss(outputs if outputs.ndim == 0 else outputs.sum() / len(targets))


class ObjectiveTask(OwnLoss):
    """Reads the vector of an `Objective`."""

    by_batch = True

    @property
    def counts(self) -> bool:
        return True

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        count, *numbers = outputs[1:].detach().unbind()
        is_mean = count.isnan()
        total = torch.where(is_mean, outputs[0], outputs[0] / len(targets))
        return Loss(total, torch.where(is_mean, 1, count / len(targets)), dict(zip(self.names, numbers, strict=True)))


def total_and_count(result: Any) -> tuple[Tensor, Any]:
    """The loss in what an objective has returned, and its count. That of a mean is NaN."""
    loss = result.get("loss") if isinstance(result, Mapping) else result
    total, count = loss if isinstance(loss, tuple) and len(loss) == 2 else (loss, math.nan)
    if not (isinstance(total, Tensor) and _is_number(total) and _is_number(count)):
        found = f"a tensor shaped {list(total.shape)}" if isinstance(total, Tensor) else f"a {type(result).__name__}"
        raise UserError(
            f"The objective gave {found}. It must give the mean loss as a tensor, the pair of its sum and its count, "
            "or a dict with either as 'loss'."
        )
    return total.reshape(()), count


def widened(_model: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if is_16_bit(tensor) else tensor, outputs)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
