"""The share of the tokens that a low precision sends to other experts than the same pass would without it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import is_in_backward, pytree
from lockstep.modules.noise import generators_preserved
from lockstep.modules.tensors import preserved
from lockstep.precision.context import QuantizerContext
from lockstep.precision.spared import Router

_VALUES = (Tensor, bool, int, float, str, type(None))
_SORTING = {torch.topk, Tensor.topk}
_PICKING = {torch.argmax, Tensor.argmax, torch.max, Tensor.max}


class Choices(TorchFunctionMode):
    """Notes what each router's block chooses: its last top-k over the experts or, without one, all its maxima."""

    def __init__(self, routers: Mapping[str, Router]) -> None:
        super().__init__()
        self._routers = routers
        self._running: dict[str, list[Tensor]] = {}  # the choices so far, in the blocks that have been entered
        self._entered: dict[str, nn.Module] = {}  # each of those blocks, or the part that stands in for it
        self._chosen: dict[str, list[Tensor]] = {}  # for each call of a block, [tokens, experts a token]

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, (block, part, _) in self._routers.items():
                for module in {block, part}:
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            stack.enter_context(self)
            yield

    def take(self) -> dict[str, Tensor]:
        """By router, the experts of each token since the last time."""
        chosen, self._chosen = self._chosen, {}
        return {name: torch.cat(calls) for name, calls in chosen.items()}

    def _enter(self, name: str, module: nn.Module, *_: Any) -> None:
        block = self._routers[name].block
        if module is block or self._entered.get(name) is not block:
            self._entered[name] = module
            self._running[name] = []

    def _leave(self, name: str, module: nn.Module, *_: Any) -> None:
        if self._entered.get(name) is not module:
            return
        del self._entered[name]
        if choices := self._running.pop(name):
            self._chosen.setdefault(name, []).append(torch.cat(choices, -1).sort().values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func in _SORTING or func in _PICKING) and args and args[0].ndim:
            experts = args[0].shape[-1]
            tokens = args[0].numel() // max(experts, 1)
            indices = result[1] if isinstance(result, tuple) else result
            is_by_token = indices.dtype == torch.int64 and indices.shape[: args[0].ndim - 1] == args[0].shape[:-1]
            for name, choices in self._running.items():
                if is_by_token and tokens and args[0].is_floating_point() and experts in self._routers[name].shape:
                    earlier = [] if func in _SORTING else [each for each in choices if len(each) == tokens]
                    choices[:] = [*earlier, indices.reshape(tokens, -1)]
        return result


def differ(plain: Tensor, low: Tensor) -> Tensor:
    """1 for each token that has got another set of experts, and 0 for the others."""
    return (plain != low).any(-1).float()


@contextmanager
def measuring(
    model: nn.Module, routers: Mapping[str, Router], context: QuantizerContext
) -> Iterator[dict[str, list[Tensor]]]:
    """In a user's own loop: before each call of the model, make it plainly too. Yields `differ` for each, by router."""
    choices = Choices(routers)
    found: dict[str, list[Tensor]] = {}
    plain: dict[str, Tensor] = {}
    outermost: list[nn.Module] = []  # of the running modules that hold all the routers

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        # Any other argument, such as a cache of keys and values, might be changed by a second pass.
        is_repeatable = all(isinstance(leaf, _VALUES) for leaf in pytree.tree_leaves((args, kwargs)))
        if outermost or is_in_backward() or not is_repeatable:
            return
        outermost.append(module)
        args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        device = next(model.parameters()).device
        choices.take()
        with torch.no_grad(), context.plainly(), preserved(model), generators_preserved(device):
            module(*args, **kwargs)
        torch.clear_autocast_cache()  # whose copies of the weights were made uncounted, and without gradients
        plain.update(choices.take())

    def after(module: nn.Module, *_: Any) -> None:
        if outermost and outermost[0] is module and not context.is_plain:
            for router, low in choices.take().items():
                if router in plain:
                    found.setdefault(router, []).append(differ(plain.pop(router), low))
            outermost.clear()

    blocks = {router.block for router in routers.values()}
    with ExitStack() as stack:
        if blocks:
            stack.enter_context(choices.noting())
        for module in model.modules():
            if blocks and blocks <= set(module.modules()):
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(module.register_forward_hook(after, always_call=True))
        yield found
