"""Dropout and other noise in a stack. Each member draws from a generator of its own, just what it would draw alone.

vmap makes one draw for all members, from the global generator, so a member's numbers would depend on its place in the
stack. Below vmap, a random operation has the member axis first, and here it is made row by row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import OpOverload, TorchDispatchMode
from lockstep.engines.stack import narrow
from lockstep.engines.stack.vmapping import CannotVmap
from lockstep.modules.noise import StepSeeds

# The operations to which vmap gives that axis: in front of their size, or of their tensors.
_OF_A_SIZE = {"rand", "randn", "randint"}
_OF_TENSORS = {
    *("bernoulli", "bernoulli_", "native_dropout", "rand_like", "randn_like", "randint_like", "normal", "normal_"),
    *("uniform_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_", "poisson"),
}


class Generators:
    """A generator for each of some members. In a step, each starts as the global one does in its solo run."""

    def __init__(self, seeds: Sequence[StepSeeds], members_last: bool = False) -> None:
        self.members_last = members_last  # the layout of what is drawn
        self.turn: Tensor | None = None  # what the step's latest draw returned as such
        self._seeds = seeds
        self._by_device: dict[torch.device, list[torch.Generator]] = {}
        self._step = 0
        self._seeded: set[torch.device] = set()

    def __len__(self) -> int:
        return len(self._seeds)

    def on(self, device: torch.device) -> list[torch.Generator]:
        if device not in self._by_device:
            self._by_device[device] = [torch.Generator(device) for _ in self._seeds]
        if device not in self._seeded:
            self._seeded.add(device)
            for generator, seeds in zip(self._by_device[device], self._seeds, strict=True):
                generator.manual_seed(seeds.at(self._step))
        return self._by_device[device]

    def rewind(self) -> None:
        """Let the next pass draw what the step's first did."""
        self._seeded.clear()
        self.turn = None

    @contextmanager
    def in_step(self, step: int) -> Iterator[None]:
        """Serve the draws of `drawing_by_member`, whether they run eagerly or in a compiled graph."""
        self._step = step
        self.rewind()
        previous = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(previous)


@contextmanager
def as_global(generator: torch.Generator) -> Iterator[None]:
    """Let the global generator stand in for this one, around code that cannot be given a generator."""
    device = generator.device
    module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    module.set_rng_state(generator.get_state())
    yield
    generator.set_state(module.get_rng_state())


class _Draw:
    """One member's part of a random operation, with gaps for its tensors."""

    def __init__(self, operation: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name = operation.overloadpacket.__name__
        self._operation = operation
        self._kwargs = kwargs
        self._args = [Tensor if isinstance(arg, Tensor) else arg for arg in args]
        self._takes_generator = any(argument.name == "generator" for argument in operation._schema.arguments)
        self.in_place = name.endswith("_")
        if name in _OF_A_SIZE:
            self._args[-1] = args[-1][1:]
        elif name not in _OF_TENSORS or Tensor not in self._args:
            raise CannotVmap(f"vmap cannot give each member its own numbers from {name}")

    def __repr__(self) -> str:
        return f"{self._operation}{self._args}{self._kwargs}"

    def __call__(self, tensors: Sequence[Tensor], **generator: torch.Generator) -> Sequence[Tensor]:
        given = iter(tensors)
        args: list[Any] = [next(given) if arg is Tensor else arg for arg in self._args]
        if self.in_place:
            args[0] = torch.empty_like(args[0])
        drawn = self._operation(*args, **self._kwargs, **generator)
        return [drawn] if isinstance(drawn, Tensor) else drawn

    def for_all(self, generators: Sequence[torch.Generator], tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._operation is torch.ops.aten.bernoulli.p:  # dropout's, which is worth saving a copy
            masks = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
            for mask, generator in zip(masks, generators, strict=True):
                mask.bernoulli_(self._args[1], generator=generator)
            return [masks]
        drawn = map(self._by, generators, _rows(tensors, len(generators)))
        return [torch.stack(rows) for rows in zip(*drawn, strict=True)]

    def _by(self, generator: torch.Generator, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._takes_generator:
            return self(tensors, generator=generator)
        with as_global(generator):
            return self(tensors)

    def device(self, tensors: Sequence[Tensor]) -> torch.device:
        return self._kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))


is_drawing = ContextVar("is_drawing", default=False)  # by member, at the moment
_in_use: ContextVar[Generators] = ContextVar("generators")
_draws: dict[str, _Draw] = {}  # by their descriptions, since a graph can hold text but no object


def _rows(tensors: Sequence[Tensor], members: int) -> list[list[Tensor]]:
    """A tensor of fewer axes than another is the same for all members."""
    most = max((tensor.ndim for tensor in tensors), default=0)
    columns = [tensor.unbind() if tensor.ndim == most else [tensor] * members for tensor in tensors]
    return [[column[member] for column in columns] for member in range(members)]


@torch.library.custom_op("lockstep::draw_by_member", mutates_args=())
def _draw_by_member(description: str, members: int, last: bool, tensors: list[Tensor], turn: Tensor) -> list[Tensor]:
    """Each draw takes the `turn` that the one before returned, so that no compiler reorders or merges them."""
    draw = _draws[description]
    drawn = draw.for_all(_in_use.get().on(draw.device(tensors)), tensors)
    return [*map(narrow.members_last if last else Tensor.contiguous, drawn), turn.clone()]


@_draw_by_member.register_fake
def _(description: str, members: int, last: bool, tensors: list[Tensor], turn: Tensor) -> list[Tensor]:
    drawn = [row.new_empty(members, *row.shape) for row in _draws[description](_rows(tensors, members)[0])]
    return [*map(narrow.members_last if last else Tensor.contiguous, drawn), turn.clone()]


def _is_random(operation: OpOverload, kwargs: dict[str, Any]) -> bool:
    if operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:  # which takes no dropout
        return False
    return torch.Tag.nondeterministic_seeded in operation.tags and kwargs.get("generator") is None


class _DrawByMember(TorchDispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func, kwargs):
            return func(*args, **kwargs)
        draw = _Draw(func, args, kwargs)
        _draws[repr(draw)] = draw
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        own = _in_use.get()
        turn = torch.zeros(()) if own.turn is None else own.turn
        *drawn, own.turn = _draw_by_member(repr(draw), len(own), own.members_last, tensors, turn)
        if draw.in_place:
            return args[0].copy_(drawn[0])
        return drawn[0] if len(drawn) == 1 else tuple(drawn)


class _DropoutInMemoryOrder(TorchFunctionMode):
    """A CPU lays a mask out like its input, which nn.MultiheadAttention transposes. vmap's dropout does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and _is_permuted(args[0]):
            (values,) = args
            kept = 1 - kwargs["p"]
            mask = torch.empty_like(values).bernoulli_(kept).div_(kept)
            return values.mul_(mask) if kwargs["inplace"] else values * mask
        return func(*args, **kwargs)


def _is_permuted(values: Tensor) -> bool:
    strides = [stride for stride, size in zip(values.stride(), values.shape, strict=True) if size > 1 and stride]
    return values.is_cpu and strides != sorted(strides, reverse=True)


@contextmanager
def drawing_by_member() -> Iterator[None]:
    """Around a vmapped forward pass, within `Generators.in_step`. It slows every operation a little."""
    previous = is_drawing.set(True)
    try:
        with _DrawByMember(), _DropoutInMemoryOrder():
            yield
    finally:
        is_drawing.reset(previous)


class NoOtherDraws(TorchDispatchMode):
    """For a trial: refuses the draws that `drawing_by_member` does not reach."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_random(func, kwargs or {}):
            raise CannotVmap("the backward pass draws random numbers")
        return func(*args, **(kwargs or {}))
