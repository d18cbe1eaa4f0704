"""Which modules can have their weights gathered just for their own calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lockstep.core.trees import leaves


class _Readers(TorchFunctionMode):
    """Notes, for each parameter, the modules that were running at every one of its uses."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        self.called: set[nn.Module] = set()
        self.always_inside: dict[int, set[nn.Module]] = {}

    def enter(self, module: nn.Module, _inputs: Any) -> None:
        self.running.append(module)
        self.called.add(module)

    def leave(self, _module: nn.Module, _inputs: Any, _output: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.dtype | torch.device):  # which a piece has too
            for weight in leaves((args, kwargs)):
                if isinstance(weight, nn.Parameter):
                    self.always_inside.setdefault(id(weight), set(self.running)).intersection_update(self.running)
        return result


@torch.no_grad()
def self_contained(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """Find the modules that `forward` calls, and whose parameters are neither tied nor read from outside them."""
    readers = _Readers()
    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(readers.enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(readers.leave))
        with readers:
            forward()
    paths: dict[int, list[str]] = {}
    for name, each in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        paths.setdefault(id(each), []).append(name)

    def keeps(module: nn.Module, weight: nn.Parameter) -> bool:
        inside = tuple(f"{path}." for path in paths[id(module)])
        is_tied = not all(path.startswith(inside) for path in paths[id(weight)])
        return not is_tied and module in readers.always_inside.get(id(weight), {module})

    return [
        name
        for name, module in model.named_modules()
        if name and module in readers.called and all(keeps(module, weight) for weight in module.parameters())
    ]
