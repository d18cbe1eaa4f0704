"""In a script's process: the models that it trains, found before they run, and how they are to be quantised."""

import functools
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.core.errors import UserError
from lockstep.scripts.inside.reports import ARGUMENTS, ERROR, stop
from lockstep.scripts.inside.watch import models_with


class TrainedModels:
    """A model is trained if an optimizer has one of its parameters. So a separate teacher or moving average is not."""

    def __init__(self, on_optimizer: Callable[[], object]) -> None:
        self._new: list[Tensor] = []
        self._taken = WeakIdKeyDictionary()
        add_param_group = Optimizer.add_param_group

        @functools.wraps(add_param_group)
        def add_and_note(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            add_param_group(optimizer, param_group)
            new = [weight for weight in optimizer.param_groups[-1]["params"] if weight not in self._taken]
            if any(weight.ndim > 1 or not self._taken for weight in new):  # a later temperature is no model
                self._new += new
                on_optimizer()

        Optimizer.add_param_group = add_and_note  # type: ignore[method-assign, assignment]

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def take_new(self) -> list[nn.Module]:
        """Those whose optimizers have been made since the last call."""
        if not self._new:
            return []
        models, self._new = models_with(self._new), []
        self._taken.update({weight: True for model in models for weight in model.parameters()})
        return models


def as_one(models: list[nn.Module]) -> nn.Module:
    """The layers of several models have the name of their model's class in front, as in `Generator.main.0`."""
    if len(models) == 1:
        return models[0]
    names = [type(model).__name__ for model in models]
    unique = [name + (str(names[:at].count(name)) if names.count(name) > 1 else "") for at, name in enumerate(names)]
    return nn.ModuleDict(dict(zip(unique, models, strict=True)))


def quantize_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    return pickle.loads(Path(settings["reports"], ARGUMENTS).read_bytes())


@contextmanager
def mistakes_reported(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        stop(settings, ERROR, str(error))
