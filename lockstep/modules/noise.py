"""A model's dropout and other noise: finding it, and turning it off."""

import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.core.torch_private import NormBase, is_in_transform
from lockstep.modules.tensors import preserved

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def noisy_modules(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """Name the modules whose own code draws random numbers in this pass, and their like, which it may have skipped."""
    read = _generator_reader(model)
    state = read()
    running = [model]
    kinds: set[type] = set()

    def note_draws() -> None:
        nonlocal state
        before, state = state, read()
        kinds.update([type(running[-1])] if before != state else [])

    def enter(module: nn.Module, *_: Any) -> None:
        if not is_in_transform():  # where no generator can be read, so the module that has begun it answers
            note_draws()
            running.append(module)

    def leave(*_: Any) -> None:
        if not is_in_transform():
            note_draws()
            running.pop()

    with preserved(model, parameters=True), ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
        forward()
        note_draws()
    return [
        name
        for name, module in model.named_modules()
        if type(module) in kinds
        or (isinstance(module, nn.Dropout) and module.p and module.training)
        or (isinstance(module, torch.jit.ScriptModule) and kinds)
    ]


def all_but_norms(model: nn.Module) -> list[str]:
    """The modules to silence where no pass can show which are noisy."""
    return [name for name, module in model.named_modules() if not isinstance(module, NormBase)]


def silence(model: nn.Module, names: Iterable[str]) -> None:
    """Take these modules out of training mode, but not their children."""
    for module in map(model.get_submodule, names):
        if isinstance(module, nn.RNNBase):  # which cuDNN differentiates only while it trains
            module.dropout = 0.0
        else:
            module.training = False


def _generator_reader(model: nn.Module) -> Callable[[], list[Any]]:
    own = [each for each in _attributes(model) if isinstance(each, _GENERATORS)]
    device = _device(model)
    modules: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]

    def read() -> list[Any]:
        of_torch = [module.get_rng_state() for module in modules]
        of_torch += [each.get_state() for each in own if isinstance(each, torch.Generator)]
        others = [np.random.get_state(), *(each for each in own if not isinstance(each, torch.Generator))]
        return [random.getstate(), pickle.dumps(others), *(state.numpy().tobytes() for state in of_torch)]

    return read


def _attributes(model: nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in vars(module).values()]


def _device(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))
