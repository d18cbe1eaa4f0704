"""Between a user's batch and functions, and the engines.

Only the loss knows which axis of a batch runs over samples, so the engines get the whole batch as one sample.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, BatchShard
from lockstep.core.containers import map_leaves
from lockstep.core.errors import UserError
from lockstep.engines.engine import Predict
from lockstep.engines.stack.constants import SCALARS, snapshot
from lockstep.modules.calling import Signature
from lockstep.modules.spec import is_16_bit
from lockstep.tasks.objective import widened

LossFunction = Callable[[Any, Any], Tensor]  # of a model and a batch


class _Slot(int):
    """Stands in a template for the tensor of this number."""


class Template:
    """The current batch without its tensors, which the engines slice, copy and vmap."""

    def __init__(self) -> None:
        self.bytes = 0  # of one member's tensors
        self._empty: Any = None
        self._layouts: list[tuple[Any, ...]] = []

    def take_apart(self, batch: Any, members: int | None, device: torch.device, widens: bool) -> Batch:
        """With `members`, each tensor has a row for every member. With `widens`, 16 bits become fp32."""
        tensors: list[Tensor] = []

        def take(value: Any) -> Any:
            if members:
                _check_rows(value, members)
            if not _is_dense(value):
                return value
            rows = value.detach() if members else value.detach().unsqueeze(0)
            tensors.append((rows.float() if widens and is_16_bit(rows) else rows).unsqueeze(1))
            return _Slot(len(tensors) - 1)

        self._empty = map_leaves(take, batch)
        self._layouts = [(rows.shape, rows.stride(), rows.dtype) for rows in tensors]
        self.bytes = sum(rows.nbytes // len(rows) for rows in tensors)
        return Batch(tuple(tensors), torch.empty(1, 1, device=device), BatchShard(1))

    def fill(self, tensors: tuple[Tensor, ...]) -> Any:
        """One member's batch, as the user gave it."""
        return map_leaves(lambda value: tensors[value][0] if isinstance(value, _Slot) else value, self._empty)

    def constants(self) -> Any:
        """All of the batch that a compiled step takes for fixed."""
        return self._layouts, snapshot(self._empty)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _check_rows(value: Any, members: int) -> None:
    if isinstance(value, SCALARS):
        return
    if not _is_dense(value):
        raise UserError(
            f"With per_member=True the batch is divided among the members, which its {type(value).__name__} cannot "
            "be. Give dense tensors, in tuples, lists, dicts or dataclasses."
        )
    if value.shape[:1] != (members,):
        raise UserError(
            f"With per_member=True every tensor needs a first axis of {members}, a row for each member, and one is "
            f"shaped {list(value.shape)}. Join the members' batches with torch.stack."
        )


class Evaluation:
    """A user's function of a model and a batch, which stands in for the loss while an engine predicts."""

    def __init__(self, function: Callable[[Any, Any], Any], batch: Any, widens: bool) -> None:
        """With `widens`, a batch in 16 bits becomes fp32."""
        if not callable(function) or isinstance(function, nn.Module):
            raise UserError("evaluate takes a function such as `lambda model, batch: model(batch)`, and then a batch.")
        self.bytes = sum(value.nbytes for value in _leaves(batch) if _is_dense(value))
        self._function = function
        self._batch = batch
        self._widens = widens
        self._form: Any = None  # of a member's result: the result with None for every tensor, and their shapes

    def result_of(self, model: nn.Module) -> Any:
        return self._function(model, map_leaves(self._copied, self._batch))

    def __call__(self, model: nn.Module) -> tuple[Tensor, ...]:
        result = self.result_of(model)
        tensors = tuple(map(_as_tensor, _leaves(result)))
        form = map_leaves(lambda _: None, result), [tensor.shape for tensor in tensors]
        if form != (self._form or form):
            raise UserError("The members' results differ in their shapes or their entries, so they cannot be stacked.")
        self._form = form
        return tensors

    def joined(self, parts: Iterable[tuple[Tensor, ...]]) -> Any:
        """All members' results in the form that the function gives, from parts with a row for each of some."""
        remaining = map(torch.cat, zip(*parts, strict=True))
        return map_leaves(lambda _: next(remaining), self._form[0])

    def _copied(self, value: Any) -> Any:
        """A model may change its input in place."""
        if not _is_dense(value):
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


@dataclass(frozen=True, kw_only=True)
class LossSignature(Signature):
    """Calls a model through the user's loss, whose value is then the model's only output."""

    loss: LossFunction
    widens: bool = False  # a model in 16 bits gives the loss its outputs in fp32
    template: Template = field(default_factory=Template)
    stand_ins: list[Evaluation] = field(default_factory=list)  # for the loss

    def call(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        return self.outputs(model, inputs)

    def outputs(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        with model.register_forward_hook(widened) if self.widens else nullcontext():
            if self.stand_ins:
                return self.stand_ins[-1](model)
            loss = self.loss(model, self.template.fill(inputs))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor shaped {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise UserError(f"The loss must give a tensor of one number, such as the batch's mean, and gave {found}.")
        return loss.reshape(())

    def evaluate(self, evaluation: Evaluation, predict: Predict) -> tuple[Tensor, ...]:
        # A stack takes fewer members at a time the more samples it is given, and a training batch counts as one.
        samples = max(1, evaluation.bytes // (self.template.bytes or evaluation.bytes or 1))
        self.stand_ins.append(evaluation)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # where vmap loops over the members
                return predict((torch.empty(samples, 0),))
        finally:
            self.stand_ins.pop()
