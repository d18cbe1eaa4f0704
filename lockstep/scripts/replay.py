"""A script's loss as a function that can be called again.

A script computes its loss in its own loop, which cannot be called. So the modules that it calls, and the torch
functions through which their outputs then go, are recorded and replayed.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.autocast import autocast_dtype
from lockstep.core.containers import map_tensors
from lockstep.scripts.inside.watch import AfterCall


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    has_grad: bool
    autocast: torch.dtype | None
    random_states: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)


class Recording(TorchFunctionMode):
    """Tensors are known by their identity, and kept alive for that."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._generators: list[Any] = [torch, *([torch.get_device_module(device)] if device.type != "cpu" else [])]
        self._calls: list[_Call] = []
        self._known: dict[int, Tensor] = {}
        self._constants: dict[int, Tensor] = {}  # copies of what came from elsewhere, such as the batch
        self._is_inside = False  # a call that is recorded as a whole

    def before_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> AfterCall | None:
        """A module that runs without gradients, as a teacher does, gives a constant."""
        return self._begin(module, args, kwargs) if torch.is_grad_enabled() and not self._is_inside else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside or not any(map(self._is_followed, _tensors((args, kwargs)))):
            return func(*args, **kwargs)
        end = self._begin(func, args, kwargs)
        result = None
        try:
            result = func(*args, **kwargs)
        finally:
            end(args[0] if func is Tensor.__setitem__ else result)
        return result

    def _is_followed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known or isinstance(tensor, nn.Parameter)

    def _begin(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> AfterCall:
        self._is_inside = True
        for tensor in _tensors((args, kwargs)):
            if not self._is_followed(tensor):
                self._known[id(tensor)] = tensor
                self._constants[id(tensor)] = _copy(tensor)
        states = [generator.get_rng_state() for generator in self._generators]
        arguments = map_tensors(lambda tensor: tensor, (args, kwargs))  # the script may empty a dict afterwards
        call = _Call(function, arguments, torch.is_grad_enabled(), autocast_dtype(self._device), states)

        def end(result: Any) -> None:
            call.outputs = _tensors(result)
            self._known |= {id(tensor): tensor for tensor in call.outputs if not isinstance(tensor, nn.Parameter)}
            self._calls.append(call)
            self._is_inside = False

        return end

    def replay(self, loss: Tensor) -> Tensor:
        """Make again the calls on which `loss` depends, with the random numbers that they had."""
        needed = {id(loss)}
        calls = []
        for call in reversed(self._calls):
            if needed.intersection(map(id, call.outputs)):
                needed |= self._known.keys() & map(id, _tensors(call.arguments))
                calls.append(call)
        values = {key: _copy(tensor) for key, tensor in self._constants.items() if key in needed}

        def value_of(tensor: Tensor) -> Tensor:
            return values.get(id(tensor), tensor)

        for call in reversed(calls):
            args, kwargs = map_tensors(value_of, call.arguments)
            for generator, state in zip(self._generators, call.random_states, strict=True):
                generator.set_rng_state(state)
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(call.has_grad))
                stack.enter_context(torch.autocast(self._device.type, call.autocast, call.autocast is not None))
                result = call.function(*args, **kwargs)
            outputs = _tensors(args[0] if call.function is Tensor.__setitem__ else result)
            values |= dict(zip(map(id, call.outputs), outputs, strict=True))
        return values[id(loss)]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _tensors(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nested)
    return found
