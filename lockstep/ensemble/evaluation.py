"""A user's function of a model and a batch, run where an engine makes its predictions.

An engine predicts one tensor of floats, so the function's results are collected beside it.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.containers import map_leaves
from lockstep.core.errors import UserError
from lockstep.engines.stack.kernels.rules import InDims, members_first
from lockstep.ensemble.batches import LossSignature, is_dense
from lockstep.modules.spec import is_16_bit


class Evaluation:
    def __init__(self, function: Callable[[Any, Any], Any], batch: Any, loss: LossSignature, widens: bool) -> None:
        """The function stands in for the `loss`. With `widens`, a batch in 16 bits becomes fp32."""
        if not callable(function) or isinstance(function, nn.Module):
            raise UserError("evaluate takes a function such as `lambda model, batch: model(batch)`, and then a batch.")
        self._function = function
        self._batch = batch
        self._loss = loss
        self._widens = widens
        self._forms: list[Any] = []  # of each call's result, with None for every tensor
        self._parts: list[list[Tensor]] = []  # each call's tensors, with a row for every member that it served

    def run(self, predict: Callable[[Inputs], object]) -> None:
        """Add the results of the members that `predict` runs or, if it fails, none."""
        size = sum(value.nbytes for value in _leaves(self._batch) if is_dense(value))
        # A stack takes fewer members at a time the more samples it is given, and a training batch counts as one.
        samples = max(1, size // (self._loss.template.bytes or size or 1))
        done = len(self._parts)
        self._loss.stand_ins.append(self._call)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # where vmap loops over the members
                predict((torch.empty(samples, 0),))
        except Exception:
            del self._forms[done:], self._parts[done:]
            raise
        finally:
            self._loss.stand_ins.pop()

    def results(self) -> Any:
        shapes = [[rows.shape[1:] for rows in part] for part in self._parts]
        if any(each != shapes[0] for each in shapes) or any(form != self._forms[0] for form in self._forms):
            raise UserError("The members' results differ in their shapes or their entries, so they cannot be stacked.")
        joined = map(torch.cat, zip(*self._parts, strict=True))
        return map_leaves(lambda _: next(joined), self._forms[0])

    def result_of(self, model: nn.Module) -> Any:
        return self._function(model, map_leaves(self._copied, self._batch))

    def _call(self, model: nn.Module) -> Tensor:
        result = self.result_of(model)
        self._forms.append(map_leaves(lambda _: None, result))
        some_weight = next(model.parameters())
        return _Collect.apply(self._parts.append, some_weight, *map(_as_tensor, _leaves(result)))

    def _copied(self, value: Any) -> Any:
        """A model may change its input in place."""
        if not is_dense(value):
            return value
        return value.detach().to(torch.float32 if self._widens and is_16_bit(value) else value.dtype, copy=True)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if not isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
        raise UserError(f"The function must give tensors or numbers, and gave a {type(value).__name__}.")
    return torch.tensor(value)


class _Collect(torch.autograd.Function):
    """Hands tensors out of vmap, with the members first. A weight among its arguments makes vmap use the rule."""

    @staticmethod
    def forward(keep: Callable[[list[Tensor]], None], weight: Tensor, *tensors: Tensor) -> Tensor:
        keep([tensor[None] for tensor in tensors])
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: InDims, *arguments: Any) -> tuple[Tensor, None]:
        keep, _, *tensors = members_first(info.batch_size, in_dims, *arguments)
        keep(tensors)
        return torch.zeros(()), None
