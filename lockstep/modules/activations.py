"""Recording the outputs of a model's layers, for a comparison with another copy of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

Hook = Callable[[str, Any], Any]  # takes a module's name and its output, and may give another output


def add_hooks(model: nn.Module, hook: Hook) -> list[RemovableHandle]:
    """Call `hook` after every module, except those in TorchScript, which takes no hooks."""

    def named(name: str, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        return hook(name, output)

    return [
        module.register_forward_hook(partial(named, name))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule | ParametrizationList)
    ]


@contextmanager
def hooked(model: nn.Module, hook: Hook) -> Iterator[None]:
    handles = add_hooks(model, hook)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class ActivationRecorder:
    """A hook that keeps every layer's output, in the order of execution. Later calls are numbered: `layer#2`.

    The values of the outputs that are in `replacing` go on to the next layer in place of the model's own.
    """

    def __init__(self, replacing: Mapping[str, Tensor] | None = None) -> None:
        self._activations: dict[str, Tensor] = {}
        self._replacing = replacing or {}

    def __call__(self, name: str, output: Any) -> Tensor | None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if not (name and isinstance(first, Tensor) and first.is_floating_point()):
            return None
        key, calls = name, 1
        while key in self._activations:
            calls += 1
            key = f"{name}#{calls}"
        self._activations[key] = first.detach().clone()  # the next layer may work in place
        if first is output and key in self._replacing and self._replacing[key].shape == output.shape:
            return output + (self._replacing[key].to(output) - output).detach().nan_to_num(0, 0, 0)
        return None

    def take(self) -> dict[str, Tensor]:
        activations = self._activations
        self._activations = {}
        return activations
