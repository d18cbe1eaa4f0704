"""Any `torch.optim.Optimizer` as a function of its state, so that it can be skipped, stacked and checkpointed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from lockstep.core.errors import UserError

Create = Callable[[list[Tensor]], torch.optim.Optimizer]
MEMORY = "own"  # the name under which its state stands among a member's moments


class ForeignRule:
    """Each update builds the optimizer afresh and hands it its memory, as resuming from `state_dict` would."""

    def __init__(self, create: Create, weights: dict[str, Tensor]) -> None:
        """Two trial steps show what the optimizer remembers."""
        self._create, self._names = create, list(weights)
        optimizer, copies = self._over(weights, {name: torch.full_like(w, 1e-3) for name, w in weights.items()})
        groups, attributes = [dict(group) for group in optimizer.param_groups], _numbers(optimizer)
        for _ in range(2):
            optimizer.step()
        if hidden := [key for key, value in _numbers(optimizer).items() if attributes.get(key) != value]:
            raise UserError(
                f"{type(optimizer).__name__} counts in self.{hidden[0]}, which no checkpoint would hold. "
                "Keep that in self.state or in a parameter group."
            )
        self._counters = [
            [key for key, value in after.items() if key not in before or value is not before[key]]
            for before, after in zip(groups, optimizer.param_groups, strict=True)
        ]
        self._pattern, self._structure = self._flatten(optimizer, copies)

    def blank(self, device: torch.device) -> dict[str, Tensor]:
        return {path: torch.zeros_like(held, device=device) for path, held in _tensors(self._pattern).items()}

    def __call__(
        self, weights: dict[str, Tensor], grads: dict[str, Tensor], memory: dict[str, Tensor] | None, lr: float
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The new weights and the new memory. The first update has no memory."""
        optimizer, copies = self._over(weights, grads)
        if memory is not None:
            leaves = [_revived(memory[path], like) if path in memory else like for path, like in self._pattern.items()]
            remembered = tree_unflatten(leaves, self._structure)
            optimizer.state.update({copies[name]: state for name, state in remembered["state"].items()})
            for group, counters in zip(optimizer.param_groups, remembered["groups"], strict=True):
                group.update(counters)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        leaves_after, _ = self._flatten(optimizer, copies)
        if changed := leaves_after.keys() ^ self._pattern.keys():
            raise UserError(
                f"{type(optimizer).__name__} changes the form of its state while it trains, at {min(changed)}. "
                "Let it create all of its state in its first step."
            )
        return copies, _tensors(leaves_after)

    def _over(
        self, weights: dict[str, Tensor], grads: dict[str, Tensor]
    ) -> tuple[torch.optim.Optimizer, dict[str, Tensor]]:
        copies: dict[str, Tensor] = {}
        for name in self._names:
            copies[name] = torch.nn.Parameter(weights[name].detach().clone(memory_format=torch.contiguous_format))
            copies[name].grad = grads[name].clone(memory_format=torch.contiguous_format)
        return self._create(list(copies.values())), copies

    def _flatten(self, optimizer: torch.optim.Optimizer, copies: dict[str, Tensor]) -> tuple[dict[str, Any], Any]:
        groups = zip(optimizer.param_groups, self._counters, strict=True)
        remembered = {
            "state": {name: dict(optimizer.state[copy]) for name, copy in copies.items()},
            "groups": [{key: group[key] for key in keys} for group, keys in groups],
        }
        leaves, structure = tree_flatten_with_path(remembered)
        return {keystr(path): leaf for path, leaf in leaves}, structure


def _numbers(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}


def _tensors(leaves: dict[str, Any]) -> dict[str, Tensor]:
    """Without the leaves that are neither tensors nor numbers, which are taken to be constant."""
    return {
        path: leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, dtype=torch.float64)
        for path, leaf in leaves.items()
        if isinstance(leaf, Tensor | int | float)
    }


def _revived(held: Tensor, like: Any) -> Any:
    return held.to(like.device, copy=True) if isinstance(like, Tensor) else type(like)(held.item())
