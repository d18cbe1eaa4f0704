"""Between a user's batch and loss, and the engines.

Only the loss knows which axis of a batch runs over samples, so the engines get the whole batch as one sample.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, BatchShard
from lockstep.core.containers import map_leaves
from lockstep.core.errors import UserError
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
            if not is_dense(value):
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


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _check_rows(value: Any, members: int) -> None:
    if isinstance(value, SCALARS):
        return
    if not is_dense(value):
        raise UserError(
            f"With per_member=True the batch is divided among the members, which its {type(value).__name__} cannot "
            "be. Give dense tensors, in tuples, lists, dicts or dataclasses."
        )
    if value.shape[:1] != (members,):
        raise UserError(
            f"With per_member=True every tensor needs a first axis of {members}, a row for each member, and one is "
            f"shaped {list(value.shape)}. Join the members' batches with torch.stack."
        )


@dataclass(frozen=True, kw_only=True)
class LossSignature(Signature):
    """Calls a model through the user's loss, whose value is then the model's only output."""

    loss: LossFunction
    widens: bool = False  # a model in 16 bits gives the loss its outputs in fp32
    template: Template = field(default_factory=Template)
    stand_ins: list[Callable[[nn.Module], Tensor]] = field(default_factory=list)  # for the loss, during an evaluation

    def outputs(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        with model.register_forward_hook(widened) if self.widens else nullcontext():
            if self.stand_ins:
                return self.stand_ins[-1](model)
            loss = self.loss(model, self.template.fill(inputs))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor shaped {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise UserError(f"The loss must give a tensor of one number, such as the batch's mean, and gave {found}.")
        return loss.reshape(())
