"""A model's dropout and other noise: seeding it for every step and rank, finding it, and turning it off."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from lockstep.core.randomness import Purpose, integers
from lockstep.core.torch_private import NormBase, is_in_transform
from lockstep.modules.attributes import fingerprint
from lockstep.modules.spec import host_generators, seed_host
from lockstep.modules.tensors import device_of, preserved

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class StepSeeds:
    def __init__(self, seed: int, device: torch.device, rank: int = 0) -> None:
        self.seed = seed
        self._first = int(integers(2**62, seed, Purpose.STEP, *([rank] if rank else []))[0])
        self._device = device

    def at(self, step: int) -> int:
        return self._first + step

    def enter(self, step: int) -> None:
        seed_all(self.at(step), self._device)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, for a user's own loop that draws its batches from them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def around_calls(model: nn.Module, enter: Callable[..., None], leave: Callable[..., None]) -> ExitStack:
    """A context with hooks before and after every module, except those in TorchScript, which takes none."""
    hooks = ExitStack()
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave))
    return hooks


def noisy_modules(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """Name the modules whose own code draws random numbers in this pass, and their like, which it may have skipped."""
    own = [value for module in model.modules() for value in vars(module).values() if isinstance(value, _GENERATORS)]
    device = device_of(model)

    def read() -> object:
        states = [each.get_state() if isinstance(each, torch.Generator) else each for each in own]
        of_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state()
        return host_generators(), fingerprint([of_device, *states])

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

    with preserved(model, parameters=True), around_calls(model, enter, leave):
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
