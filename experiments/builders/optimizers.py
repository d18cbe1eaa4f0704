"""The `optimizer` group, and a scheduler of the user's."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lockstep.core.errors import UserError
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.optimizer import (
    AnyOptimizer,
    BuiltInOptimizer,
    CustomOptimizer,
    Optimizer,
    ScheduleSection,
)
from lockstep.optim import Lamb, Muon
from lockstep.optim.groups import GroupOverride, MakeOptimizer, built_in, regrouped
from lockstep.optim.scheduled import MakeScheduler
from lockstep.vendors.apex import as_apex

_DEFAULT_RATE = 0.001  # of optimizer=custom; any other comes from the command or from a config file
_CONSTRUCTORS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}
# What a factory gets, by the name of its argument. A first argument of any other name gets the parameters.
_FROM_THE_MODEL: dict[str, Callable[[nn.Module], Any]] = {
    "model": lambda model: model,
    "named_parameters": lambda model: list(model.named_parameters()),
}


def build_optimizer(chosen: AnyOptimizer, vendors: bool = True) -> MakeOptimizer:
    """Without `vendors`, torch's own stands in for apex's."""
    make = _custom(chosen) if isinstance(chosen, CustomOptimizer) else _built_in(chosen, vendors)
    if not chosen.groups:
        return make
    overrides = [GroupOverride(**group.model_dump()) for group in chosen.groups]
    excludes = isinstance(chosen, Optimizer) and chosen.exclude_bias_and_norm
    return partial(regrouped, make, overrides, exclude_bias_and_norm=excludes)


def check_rate_is_used(jobs: Iterable[Config], new_model: Callable[[], nn.Module]) -> None:
    """Refuse an `optimizer.lr` that was given, if the user's factory sets the same rates without regard to it."""
    with_a_rate = (
        job.optimizer for job in jobs if "optimizer.lr" in job.typed_keys or job.optimizer.lr != _DEFAULT_RATE
    )
    given = next((each for each in with_a_rate if isinstance(each, CustomOptimizer)), None)
    if given is None:
        return

    def settings(lr: float) -> list[Any]:
        """An optimizer may keep its rate under another name, or outside its groups."""
        optimizer = _custom(given.model_copy(update={"lr": lr}))(new_model())
        return [
            {key: value for key, value in held.items() if isinstance(value, float) or key == "lr"}
            for held in (*optimizer.param_groups, vars(optimizer))
        ]

    if settings(given.lr) == settings(given.lr / 2 or _DEFAULT_RATE):
        raise UserError(
            f"{given.target} sets its own rates, so optimizer.lr={given.lr} would change nothing. "
            "Let it use an argument called lr, or drop optimizer.lr."
        )


def _built_in(chosen: BuiltInOptimizer, vendors: bool) -> MakeOptimizer:
    arguments = chosen.model_dump(exclude={"name", "backend", "groups"})
    if "beta1" in arguments:
        arguments["betas"] = arguments.pop("beta1"), arguments.pop("beta2")
    if chosen.name == "muon":
        arguments["flatten"] = None if chosen.flatten == "auto" else chosen.flatten
        return partial(Muon, **arguments)
    make = partial(built_in, _CONSTRUCTORS[chosen.name], **arguments)
    return partial(as_apex, make) if chosen.backend == "apex" and vendors else make


def _custom(chosen: CustomOptimizer) -> MakeOptimizer:
    factory = import_target("optimizer", chosen)
    parameters = inspect.signature(factory).parameters
    first, *others = list(parameters) or [""]
    further = [name for name in others if name in _FROM_THE_MODEL and name not in (chosen.model_extra or {})]
    arguments = arguments_for("optimizer", factory, chosen, {"lr": chosen.lr} | dict.fromkeys(further), positional=1)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments.setdefault("lr", chosen.lr)

    def make(model: nn.Module) -> torch.optim.Optimizer:
        subject = _FROM_THE_MODEL[first](model) if first in _FROM_THE_MODEL else list(model.parameters())
        try:
            optimizer = factory(subject, **arguments | {name: _FROM_THE_MODEL[name](model) for name in further})
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"{chosen.target} refuses its arguments: {error}\nIts first is the list of parameters, unless that "
                "argument is called model or named_parameters."
            ) from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"{chosen.target} gave a {type(optimizer).__name__}. It must give a torch.optim.Optimizer.")
        return optimizer

    return make


def build_scheduler(section: ScheduleSection, higher_is_better: bool) -> MakeScheduler | None:
    if section.target is None:
        return None
    factory = import_target("schedule", section)
    mode = "max" if higher_is_better else "min"
    follows_a_score = inspect.isclass(factory) and issubclass(factory, ReduceLROnPlateau)
    arguments = arguments_for("schedule", factory, section, {"mode": mode} if follows_a_score else {}, positional=1)

    def make(optimizer: torch.optim.Optimizer) -> Any:
        try:
            scheduler = factory(optimizer, **arguments)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{section.target} refuses its arguments: {error}") from error
        if not isinstance(scheduler, LRScheduler):
            raise UserError(f"{section.target} gave a {type(scheduler).__name__}. It must give a torch LRScheduler.")
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != mode:
            raise UserError(
                f"The scheduler gets the run's metric, which needs mode={mode!r}. Give it that, or set metric."
            )
        return scheduler

    return make


def scheduler_period(section: ScheduleSection) -> Literal["step", "epoch"]:
    """A scheduler whose lengths are called steps counts those, as OneCycleLR and those of transformers do."""
    if section.every != "auto":
        return section.every
    return "step" if any("steps" in name or name == "step_size_up" for name in section.arguments) else "epoch"
