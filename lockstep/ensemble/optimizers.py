"""Following what a user changes between steps in the optimizers, and the models, that `make_optimizer` has seen.

A stack steps none of those objects. They are only referred to weakly, so those that the user has dropped cost nothing.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.engines.stack.engine import StackedEngine
from lockstep.modules.attributes import fingerprints, first_difference, hook_count
from lockstep.optim.groups import WITH_RULES, ParamGroup, common_groups, option_without_a_rule, rule_of
from lockstep.training.engine_choice import Execution

MakeMemberOptimizer = Callable[[Any, int], torch.optim.Optimizer]  # of a model and its member's number
Settings = dict[tuple[int, str], Any]  # by the number of a parameter group, and the key

_SETTINGS = {
    "weight_decay",
    "momentum",
    "betas",
    "eps",
    "max_weight_norm",
    "nesterov",
    "dampening",
    "amsgrad",
    "maximize",
}


@dataclass
class _Made:
    """What one call of `make_optimizer` was given and gave, as it was last seen."""

    member: int
    optimizer: weakref.ref[torch.optim.Optimizer]
    settings: Settings
    model: weakref.ref[nn.Module]
    attributes: dict[str, Any]
    is_spare: bool = False  # it served a trial, and a later call has given its member another


class MemberOptimizers:
    def __init__(self, make_optimizer: MakeMemberOptimizer) -> None:
        self.changes: dict[int, Settings] = {}  # that the user has made, by member
        self.needed: set[int] = set()  # the members whose model is not complete without a call of `make_optimizer`
        self._make_optimizer = make_optimizer
        self._made: list[_Made] = []

    def make(self, k: int, model: nn.Module) -> torch.optim.Optimizer:
        before = fingerprints(model), hook_count(model)
        optimizer = self._make_optimizer(model, k)
        if not hasattr(optimizer, "param_groups"):
            raise UserError(
                f"make_optimizer gave a {type(optimizer).__name__}. It must give one torch.optim.Optimizer."
            )
        attributes = fingerprints(model)
        if (attributes, hook_count(model)) != before or hasattr(optimizer, "eval"):
            self.needed.add(k)
        _write(optimizer, self.changes.get(k, {}))
        self._made.append(_Made(k, weakref.ref(optimizer), _read(optimizer), weakref.ref(model), attributes))
        return optimizer

    def start(self) -> None:
        """Call this once the engine is built: each member's latest optimizer is the one that counts."""
        latest = {made.member: made for made in self._made}
        for made in self._made:
            made.is_spare = made is not latest[made.member]

    def follow(self, execution: Execution) -> None:
        """Give the engine the settings that have changed since the last call."""
        self._made = [made for made in self._made if made.optimizer() or made.model()]
        changed = list(self._changed())
        for made, optimizer, changes in changed:
            if not made.is_spare:
                self.changes.setdefault(made.member, {}).update(changes)
                _give_to_stack(execution, made.member, optimizer)
        members = {made.member for made, *_ in changed}
        for made in self._made if changed else ():
            if made.member in members and not made.is_spare and (own := made.optimizer()):
                _write(own, dict(self.changes.get(made.member, {}).items() - made.settings.items()))
                made.settings = _read(own)
        for made, _, changes in changed:
            if not changes.items() <= self.changes.get(made.member, {}).items():
                raise UserError(
                    f"You have changed an optimizer that only served a trial of member {made.member}. make_optimizer "
                    "is called more than once for a member, so keep the latest: `optimizers[k] = optimizer`."
                )
        if isinstance(execution.engine, StackedEngine):
            self._check_models(execution.network.model)

    def _changed(self) -> Iterator[tuple[_Made, torch.optim.Optimizer, Settings]]:
        for made in self._made:
            if (optimizer := made.optimizer()) and (now := _read(optimizer)) != made.settings:
                yield made, optimizer, {key: value for key, value in now.items() if value != made.settings.get(key)}
                made.settings = now

    def _check_models(self, running: nn.Module) -> None:
        for made in self._made:
            if not made.is_spare and (model := made.model()) is not None:
                now = fingerprints(model)
                if now != made.attributes:
                    changed = {name: value for name, value in now.items() if value != made.attributes.get(name)}
                    shared = fingerprints(running)
                    if name := first_difference(changed, {name: shared.get(name) for name in changed}):
                        raise UserError(
                            f"You have changed {name} in the model of member {made.member}, and a vmapped step runs "
                            "one model for all members. Pass the value in the batch."
                        )


def _read(optimizer: torch.optim.Optimizer) -> Settings:
    """An optimizer without a rule may count in its groups, and is stepped itself. So only its rates are followed."""
    has_rule = type(optimizer) in WITH_RULES
    return {
        (number, key): value.item() if isinstance(value, Tensor) else tuple(value) if type(value) is list else value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key == "lr" or (has_rule and key in _SETTINGS)
    }


def _write(optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    for (number, key), value in settings.items():
        optimizer.param_groups[number][key] = value


def _give_to_stack(execution: Execution, member: int, optimizer: torch.optim.Optimizer) -> None:
    groups = execution.functional.groups
    if not (groups and isinstance(execution.engine, StackedEngine)):
        return
    pairs = list(zip(groups, optimizer.param_groups, strict=False))
    own = [ParamGroup(rule_of(optimizer, now) or group.rule, group.names) for group, now in pairs]
    if (
        len(groups) != len(optimizer.param_groups)
        or option_without_a_rule(optimizer)
        or common_groups([groups, own]) != groups
    ):
        raise UserError(
            f"The optimizer of member {member} has a term or a group that it lacked in the first step, and a vmapped "
            "step keeps its form. Start a weight decay or a momentum at a tiny value, and not at 0."
        )
    execution.engine.set_hyperparameters(member, [group.rule.hyperparameters(now) for group, now in pairs])
