"""The script's models, and a key for each of their modules and tensors that no wrapper changes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .store import Document
from .watch import alive, models_with, outermost, parameters_of, unwrapped

# What fixes the course of torch's schedulers. One that has none of these is judged by its rates.
_SCHEDULE = (
    *("step_size", "gamma", "milestones", "T_max", "T_0", "T_mult", "eta_min", "total_steps", "total_iters"),
    *("start_factor", "end_factor", "power", "factor", "patience", "threshold", "cooldown", "_milestones"),
)


class Inventory:
    """A key is the model's number, a slash and the name within it. A parameter of no model has no number."""

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.optimized: set[str] = set()  # the parameters that some optimizer holds
        self._loose: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}
        self._schedulers: list[LRScheduler] = []

    def keys_of(self, optimizer: Optimizer) -> list[str]:
        held = parameters_of(optimizer)
        if not all(id(parameter) in self._keys for parameter in held):
            self._search(held)
        keys = [self._keys[id(parameter)] for parameter in held]
        self.optimized.update(keys)
        return keys

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[int] = set()
        for number, model in enumerate(self.models):
            for name, module in _walk(model, "", seen):
                yield f"{number}/{name}", module

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """The `_parameters` or `_buffers` that hold values. A tied one has the first of its names."""
        found: dict[int, tuple[str, Tensor]] = {}
        for key, module in self.modules():
            for name, tensor in getattr(module, kind).items():
                if tensor is not None and not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized):
                    found.setdefault(id(tensor), (key + name if key.endswith("/") else f"{key}.{name}", tensor))
        return {**dict(found.values()), **(self._loose if kind == "_parameters" else {})}

    def describe_modules(self) -> Document:
        return {
            key: {
                "type": type(module).__name__.removeprefix("FSDP"),
                "settings": {name: value for name, value in vars(module).items() if _is_setting(name, value)},
                "parameters": [self._keys[id(p)] for p in module._parameters.values() if id(p) in self._keys],
            }
            for key, module in self.modules()
        }

    def describe_schedulers(self, optimizer: Optimizer) -> Document:
        """By class, for those of torch's own of which the optimizer has just one."""
        own = [each for each in self._schedulers if each.optimizer.param_groups is optimizer.param_groups]
        kinds = [type(each) for each in own]
        return {
            type(each).__name__: {"steps": each.last_epoch, "settings": settings}
            for each in own
            if kinds.count(type(each)) == 1 and (settings := _schedule(each))
        }

    def _search(self, stepped: list[Tensor]) -> None:
        """Find the trained models first, and then the others, such as a teacher or an average of the weights."""
        objects = alive((nn.Module, Optimizer, LRScheduler))
        self._schedulers = [found for found in objects if type(found).__module__ == LRScheduler.__module__]
        optimizers = [found for found in objects if isinstance(found, Optimizer) and "param_groups" in vars(found)]
        held = [*stepped, *(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))]
        roots = outermost([found for found in objects if isinstance(found, nn.Module)])
        others = sorted(
            (root for root in roots if any(True for _ in root.parameters())), key=lambda m: type(m).__name__
        )
        known = list(self.models)
        for model in [*models_with(held, roots), *others]:
            if all(model is not other for other in self.models):
                self._add(model, known if any(id(p) == id(stepped[0]) for p in model.parameters()) else [])
        self._keys = {id(parameter): key for key, parameter in self.tensors("_parameters").items()}
        for parameter in held:
            if id(parameter) not in self._keys and (not known or any(parameter is own for own in stepped)):
                key = self._keys[id(parameter)] = f"/parameter {len(self._loose)} of the optimizer"
                self._loose[key] = parameter
        self.optimized.update(self._keys[id(parameter)] for parameter in held if id(parameter) in self._keys)

    def _add(self, model: nn.Module, replaceable: list[nn.Module]) -> None:
        """A model that is built anew in the middle of the training, to load a checkpoint, takes the old one's place."""
        for number, old in enumerate(replaceable):
            if type(old) is type(model) and _shapes(old) == _shapes(model):
                self.models[number] = model
                return
        self.models.append(model)


def _walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = unwrapped(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for attribute, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{name}.{attribute}" if name else attribute, seen)


def _shapes(model: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in model.parameters()]


def _schedule(scheduler: LRScheduler) -> dict[str, list[float]]:
    settings = {name: vars(scheduler)[name] for name in _SCHEDULE if name in vars(scheduler)}
    for function in vars(scheduler).get("lr_lambdas", [])[:1]:
        if isinstance(function, partial):  # as are transformers' schedules
            settings |= {name: value for name, value in function.keywords.items() if isinstance(value, (int, float))}
    return {name.lstrip("_"): sorted(map(float, _values(value))) for name, value in settings.items()}


def _values(setting: Any) -> Iterable[Any]:
    if isinstance(setting, Counter):
        return setting.elements()
    return setting if isinstance(setting, (list, tuple)) else [setting]


def _is_setting(name: str, value: Any) -> bool:
    return name in ("training", "p", "dropout", "eps", "momentum", "track_running_stats") and isinstance(
        value, (int, float)
    )
