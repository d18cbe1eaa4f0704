"""Recording the outputs of a model's layers, for a comparison with another copy of it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lockstep.core.torch_private import is_in_transform

Hook = Callable[[str, Any], Any]  # takes a module's name and its output, and may give another output
_GRADIENT = " gradient"  # after the key of an output
_ROUNDING = 0.02  # a larger difference in a gradient is a fault, which must go on to the weights to be seen


def hooked(model: nn.Module, hook: Hook) -> ExitStack:
    """Call `hook` after every module until this context ends. Those in TorchScript take no hooks."""

    def named(name: str, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        return hook(name, output)

    hooks = ExitStack()
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule | ParametrizationList):
            hooks.enter_context(module.register_forward_hook(partial(named, name)))
    return hooks


class ActivationRecorder:
    """A hook that keeps every layer's output, in the order of execution. Later calls are numbered: `layer#2`.

    The values of the outputs that are in `replacing` go on to the next layer in place of the model's own.

    For the modules in `backward`, the backward pass adds the gradient that reaches the output to what `take` gave last.
    One in `replacing` goes on in its place if the two differ only by rounding.
    """

    def __init__(self, replacing: Mapping[str, Tensor] | None = None, backward: Collection[str] = ()) -> None:
        self.replacing = replacing or {}
        self._backward = backward
        self._activations: dict[str, Tensor] = {}
        self._taken: dict[str, Tensor] = {}
        self._zeros: dict[tuple[Any, ...], Tensor] = {}
        self._starts_transformed = False

    def __call__(self, name: str, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if not (name and isinstance(first, Tensor) and first.is_floating_point()):
            return None
        if is_in_transform() and not self._starts_transformed:  # the model's own `torch.func`, which no tensor leaves
            return None
        key = name
        calls = 1
        while key in self._activations:
            calls += 1
            key = f"{name}#{calls}"
        self._activations[key] = first.detach().clone()  # the next layer may work in place
        if first is not output and type(output) is not tuple:
            return None
        passed = first
        if key in self.replacing and self.replacing[key].shape == first.shape:
            passed = first + (self.replacing[key].to(first) - first).detach().nan_to_num(0, 0, 0)
        if name in self._backward and passed.requires_grad:
            passed = self._with_gradient_recorded(key + _GRADIENT, passed)
        return passed if first is output else (passed, *output[1:])

    def _with_gradient_recorded(self, key: str, output: Tensor) -> Tensor:
        """A compiled pass takes no hooks. It adds a zero that an eager pass has left, which gets the same gradient."""
        place = (key, *output.shape)
        if torch.compiler.is_dynamo_compiling():
            return output + self._zeros[place] if place in self._zeros else output
        if place not in self._zeros:
            self._zeros[place] = torch.zeros(output.shape, dtype=output.dtype, device=output.device, requires_grad=True)
            self._zeros[place].register_hook(partial(self._keep_gradient, key))
        output.register_hook(partial(self._keep_gradient, key))
        return output

    def _keep_gradient(self, key: str, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        self._taken[key] = grad.detach().clone()
        if key not in self.replacing or self.replacing[key].shape != grad.shape:
            return None
        theirs = self.replacing[key].to(grad)
        return theirs if (theirs - grad).double().norm() <= _ROUNDING * grad.double().norm() else None

    def take(self) -> dict[str, Tensor]:
        self._taken = self._activations
        self._activations = {}
        self._starts_transformed = is_in_transform()
        return self._taken
