"""What FSDP2 and DeepSpeed have in common: what the sharded engine asks of them, and what a pass must mind."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.torch_private import recomputing_when_compiled
from lockstep.core.world import World

_Conversion = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sharding:
    """A library with its settings."""

    deepspeed: dict[str, Any] | None  # its JSON, or None for FSDP2
    reduce_micro_batches: bool = True  # or else FSDP2's gradients stay whole until an update's last one

    @property
    def zero_stage(self) -> int | None:
        return self.deepspeed["zero_optimization"]["stage"] if self.deepspeed else None

    @property
    def divides_weights(self) -> bool:
        """Whether weights are sharded too. They then come from rank 0's host, a block at a time."""
        return self.zero_stage in (None, 3)


class Shards(Protocol):
    """A network as a library has divided it."""

    shard_group: World  # the ranks that each hold a piece of a tensor
    pieces: dict[str, Tensor]  # this rank's run of each flattened parameter that is divided: the library's own memory
    starts: dict[str, int]  # where in the flattened parameter it begins; ZeRO-0 leaves each whole, and has none
    gathering: list[nn.Module]  # the modules whose every call is a message between the ranks

    def forward(self, inputs: Inputs) -> Tensor: ...

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. `last` is the update's last micro-batch."""

    def step(self, apply: Callable[[dict[str, Any]], Any]) -> Any:
        """Return what `apply` gives for the pieces of the gradients that there are, averaged over the ranks."""

    def publish(self) -> None:
        """Take notice of `pieces` that were changed outside a step."""


class CallOrder:
    """FSDP2 and ZeRO pair up the ranks' messages by their order, which ranks that call different layers would mix up.

    This compares the calls of the layers that have parameters: before each `gathering` one, and whenever it is asked.
    """

    def __init__(self, model: nn.Module, gathering: Collection[nn.Module], world: World) -> None:
        self._world = world
        self._calls: list[int] = []
        for number, module in enumerate(model.modules(), 1):
            if world.size > 1 and (module in gathering or any(True for _ in module.parameters(recurse=False))):
                module.register_forward_pre_hook(partial(self._note, number, module in gathering), prepend=True)

    def _note(self, number: int, gathers: bool, _module: nn.Module, _inputs: Any) -> None:
        if gathers or torch.is_grad_enabled():  # any other call leads to no message
            self._calls.append(number)
        if gathers:
            self.check()

    def check(self) -> None:
        digest = float(hash(tuple(self._calls)) % 2**31)
        self._calls.clear()
        highest, minus_lowest = self._world.max(torch.tensor([digest, -digest], dtype=torch.float64)).tolist()
        if highest != -minus_lowest:
            raise UserError(
                "The ranks have called different layers in one step, which FSDP2 and ZeRO cannot follow. "
                "Run the same command with engine=ddp."
            )


@contextmanager
def without_saved_weights() -> Iterator[None]:
    """Keep copies of gathered weights out of what a forward pass saves for the backward pass.

    A linear layer saves its weight's transpose or, under autocast, its 16-bit copy, and those would add up to the whole
    model. So they are made again once the weight has been gathered again. In a compiled block the compiler drops them.
    """
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack), recomputing_when_compiled():
        yield


def _pack(tensor: Tensor) -> tuple[Tensor, list[_Conversion]]:
    base = tensor._base
    if isinstance(base, nn.Parameter) and _is_transpose(tensor, base):
        return base, [Tensor.t]
    steps: list[_Conversion] = []
    node: Any = tensor.grad_fn
    while node is not None and node.name() in ("TBackward0", "ToCopyBackward0"):
        is_cast = node.name() == "ToCopyBackward0"
        steps.insert(0, partial(Tensor.to, dtype=node._input_metadata[0].dtype) if is_cast else Tensor.t)
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    if isinstance(weight, nn.Parameter) and weight.device == tensor.device and tensor._version == 0:
        return weight, steps
    return (tensor if tensor.is_leaf else tensor.detach()), []


def _is_transpose(view: Tensor, base: Tensor) -> bool:
    return base.ndim == 2 and view.shape == base.shape[::-1] and view.stride() == base.stride()[::-1]


def _unpack(packed: tuple[Tensor, list[_Conversion]]) -> Tensor:
    source, steps = packed
    tensor = source.detach()
    for step in steps:
        tensor = step(tensor)
    return tensor
