"""What goes into a script's models and comes out of their layers, in the passes that lead up to a step.

Only passes that build a graph count. An evaluation does not, and neither does a recomputation during a backward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from . import digests
from .arithmetic import Roundoff, roundoff_of
from .draws import Draws, random_state
from .store import BATCH, Document
from .watch import AfterCall, unwrapped

_MOST_CALLS = 6  # of one layer that are kept apart in a step; later ones are added to the last


@contextmanager
def unnoticed() -> Iterator[None]:
    """Keep our own operations from autograd, and from a script's dispatch modes, which may count or replay them."""
    with torch.no_grad(), _disable_current_modes():
        yield


@dataclass
class _Site:
    """A model's argument, a tensor of the batch that a DataLoader gave before it, or a layer's output."""

    module: nn.Module
    argument: str | None
    after: nn.Module | None  # the last layer with parameters of its own that was called before it
    roundoff: float
    widths: set[int] = field(default_factory=set)
    calls: list[Document] = field(default_factory=list)


class Passes:
    def __init__(self, roundoff: Roundoff, led_draws: Callable[[], Document]) -> None:
        self._roundoff, self._led_draws = roundoff, led_draws
        self.draws = Draws()
        self._open: list[nn.Module | None] = []  # the calls under way; None for one that does not count
        self._sites: dict[tuple[int, str | None], _Site] = {}
        self._last_layer: nn.Module | None = None
        self._events = 0
        self._state = _random_state()
        self._drew = False  # since the pass began
        self._batch: Any = None

    def fetched(self, batch: Any) -> None:
        """A batch counts if a pass begins before the next is fetched, which leaves out those of an evaluation."""
        self._batch = batch

    def before(self, called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], depth: int) -> AfterCall | None:
        module = unwrapped(called)
        if getattr(module, "_is_replica", False) or depth > len(self._open):  # in another thread
            return None
        del self._open[depth:]
        counts = self._open[-1] is not None if depth else self._begin(module, args, kwargs)
        is_repeated = bool(depth) and self._open[-1] is module  # its wrapper has just been called
        self._open.append(module if counts else None)
        return (lambda output: self._end(module, output)) if counts and not is_repeated else None

    def take(self, keys: Mapping[int, str], store: Callable[[Tensor], str]) -> Document:
        """Give what has been seen since the last time. `keys` names the modules by their ids."""
        sites = [
            {
                "module": keys.get(id(site.module)),
                "argument": site.argument,
                "after": keys.get(id(site.after)),
                "roundoff": site.roundoff,
                "widths": sorted(site.widths),
                "calls": [{**call, "sums": store(call["sums"])} for call in site.calls],
            }
            for site in self._sites.values()
            if site.argument or id(site.module) in keys
        ]
        self._note_draws()
        draws = self.draws.take(any(call["drew"] for site in self._sites.values() for call in site.calls))
        seen = {"sites": sites, "drew": self._drew, "random_state": self._state, "draws": draws}
        self._sites, self._last_layer, self._drew = {}, None, False
        return seen

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note the arguments of a call that the script makes itself, and say whether it counts."""
        if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
            return False
        given = [found for name, value in (*enumerate(args), *kwargs.items()) for found in _tensors(value, str(name))]
        continues = any(tensor.grad_fn is not None for _, tensor in given)
        if not continues and next(module.parameters(), None) is None:  # a transform of the data
            return False
        if not continues:
            with unnoticed():
                self.draws.begin([list(tensor.shape) for _, tensor in given[:1]], self._led_draws())
            self._state, self._drew, self._last_layer = _random_state(), False, None
        batch, self._batch = self._batch, None
        for argument, tensor in (*given, *_tensors(batch, BATCH)):
            if tensor.grad_fn is None:
                self._add(module, argument, tensor)
        return True

    def _end(self, module: nn.Module, output: Any) -> None:
        self._note_draws()
        if (
            tensor := next((found for _, found in _tensors(output, "") if found.is_floating_point()), None)
        ) is not None:
            self._roundoff.note(tensor.dtype)
            self._add(module, None, tensor)
        if any(parameter is not None for parameter in module._parameters.values()):
            self._last_layer = module

    def _note_draws(self) -> None:
        before, self._state = self._state, _random_state()
        self._drew |= before != self._state

    def _add(self, module: nn.Module, argument: str | None, tensor: Tensor) -> None:
        new = _Site(module, argument, self._last_layer, roundoff_of(tensor.dtype))
        site = self._sites.setdefault((id(module), argument), new)
        site.widths.add(tensor.numel() // len(tensor))
        with unnoticed():
            sums = digests.features(tensor)
            if not (tensor.is_floating_point() or tensor.is_complex()):
                sums = torch.cat([sums, digests.histogram(tensor)])
            call = {"rows": len(tensor), "size": tensor.numel(), "sums": sums}
            if len(site.calls) == _MOST_CALLS:
                last = site.calls.pop()
                call = (
                    {key: value + last[key] for key, value in call.items()} if len(sums) == len(last["sums"]) else call
                )
        self._events += 1
        site.calls.append({**call, "order": self._events, "drew": self._drew, "random_state": self._state})


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """The ordinary tensors with a first axis in a nested value, and where they are."""
    if type(value) is Tensor:
        if value.ndim and value.layout == torch.strided and not (value.is_nested or value.is_meta) and value.numel():
            yield path, value
    elif isinstance(value, Mapping):
        for key, child in value.items():
            yield from _tensors(child, f"{path}.{key}")
    elif isinstance(value, (tuple, list)):
        for index, child in enumerate(value):
            yield from _tensors(child, f"{path}.{index}")
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from _tensors({name: getattr(value, name, None) for name in value.__dataclass_fields__}, path)


def _random_state() -> int:
    with unnoticed():
        return random_state()
