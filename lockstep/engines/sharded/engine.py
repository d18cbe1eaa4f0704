"""One model whose weights, gradients and moments are divided among the ranks. No device ever has the whole of them.

FSDP2 or DeepSpeed moves the data. Each rank updates its flat piece of each tensor, with norms and amaxes taken over all
pieces. So clipping, the loss scale and the checkpoint are those of a single process.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.errors import UserError
from lockstep.core.pieces import Divided, Pieces, gather_on_host, joined, slice_of
from lockstep.core.torch_private import recomputing_when_compiled
from lockstep.core.world import World
from lockstep.engines.data_parallel import BufferAverage, all_reduce
from lockstep.engines.engine import JointPredict, Predict, one_member
from lockstep.engines.functional import FunctionalModel, InitialState, Number
from lockstep.engines.plain import ModelEngine, Result
from lockstep.engines.step import Gradients, MicroBatch, autograd, multiply
from lockstep.modules.noise import StepSeeds
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.storage import Packed, Stored, unpack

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


class ShardedEngine(ModelEngine):
    _is_whole = False

    def __init__(
        self,
        model: FunctionalModel,
        shards: Shards,
        member: InitialState,
        shapes: Mapping[str, torch.Size],
        seeds: StepSeeds,
        example: Inputs,
    ) -> None:
        """The member's state is made of the `shards`' pieces, of parameters that have these `shapes`.

        A rank that has run out of batches to score passes the `example` through the model, to serve the others.
        """
        self._shards = shards
        super().__init__(model, member, seeds)
        self._shapes = shapes
        self._example = example
        self._call_order = CallOrder(self._network.model, shards.gathering, World.current())
        self._unseen: list[QuantizerInputs] = []
        self._network.register_forward_pre_hook(partial(_with_operands, self._unseen))
        self._widen()

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | self._shards.pieces

    def _passes(
        self,
        batch: Batch,
        step: int,
        use: Callable[[Gradients], Result],
        operands: QuantizerInputs | None = None,
        joint: bool = False,
    ) -> Result:
        """The library always joins the gradients, and shows them only within its `step`."""
        shard = batch.shard
        buffers = BufferAverage(self._network.model.named_buffers, shard.own / shard.total) if joint else None
        gradients = self._accumulate(self._differentiate, batch, step, operands)
        if buffers:
            gradients = all_reduce(gradients, {}, buffers, shard.world)
            buffers.average_new(shard.world)
        return self._shards.step(lambda means: use(gradients._replace(weights=means)))

    def _differentiate(self, part: MicroBatch) -> Gradients:
        def backward(loss: Tensor) -> None:
            self._call_order.check()
            self._model.check_frozen()
            self._shards.backward(loss, part.is_last)

        return autograd(self._model, part, self._forward, backward)

    def _forward(self, inputs: Inputs, operands: QuantizerInputs) -> Tensor:
        """A hook adds the operands, unseen by the library. That would wrap the probe, which then gets no `.grad`."""
        self._unseen[:] = [operands]
        with without_saved_weights() if self._shards.gathering else nullcontext():
            return self._shards.forward(inputs)

    @torch.no_grad()
    def _update(self, train: Callable[..., Any], observe: bool, gradients: Gradients) -> dict[str, Number]:
        means, observed = gradients
        # The libraries average. Making up for that in the loss would move the gradients before they are quantised.
        multiply(means, World.current().size)
        loss, counted = (torch.as_tensor(value, device=self._state.alive.device) for value in observed[:2])
        metrics = super()._update(train, observe, Gradients(means, observed._replace(loss=loss, counted=counted)))
        self._widen()
        return metrics

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        metrics = super().step(batch, step, observe)
        names = [name for name in self._state.weights if f"gradient/{name}" in metrics]
        captured = {f"gradient/{name}": self._divided(name, metrics[f"gradient/{name}"][0]) for name in names}
        return metrics | gather_on_host(captured, everywhere=True)

    def _widen(self) -> None:
        """Copy the weights that a storage level has rounded into the library's buffers, which are fp32."""
        self._write({name: weight for name, weight in self._state.weights.items() if isinstance(weight, Packed)})

    @torch.no_grad()
    def _write(self, weights: Mapping[str, Stored], publish: bool = False) -> None:
        for name, weight in weights.items():
            self._shards.pieces[name].copy_(unpack(weight))
        if weights and publish:
            self._shards.publish()

    @contextmanager
    def _swapped(self, weights: Mapping[str, Stored]) -> Iterator[None]:
        trained = {name: self._shards.pieces[name].detach().clone() for name in weights}
        try:
            self._write(weights, publish=True)
            yield
            self._call_order.check()
        finally:
            self._write(trained, publish=True)

    def predictor(self) -> Predict:
        return JointPredict(super().predictor(), self._example, World.current())

    def _divided(self, name: str, values: Tensor) -> Divided:
        """This rank's values of something that is shaped like a parameter or a buffer, with the member axis."""
        if name not in self._shards.starts:
            return values.detach()[None]
        shape = torch.Size([1, *self._shapes[name]])
        if self._shards.shard_group.size == 1 or not shape.numel():
            return values.detach().view(shape)
        return Pieces(shape, {self._shards.starts[name]: values.detach()})

    def own_weights(self) -> dict[str, Divided]:
        tensors = self._model.export(self._current()._replace(average=self._state.scored_weights(self._optimizer)))
        divided = {alias: self._divided(name, tensors[alias]) for alias, name in self._model.aliases.items()}
        return divided | one_member(self._model.extra_entries())

    def own_state(self) -> dict[str, Divided]:
        return {path: self._divided(_owner(path), tensor) for path, tensor in self._own_row().items()}

    def weights(self) -> dict[str, Tensor]:
        return gather_on_host(self.own_weights(), everywhere=True)

    def state(self) -> dict[str, Tensor]:
        return gather_on_host(self.own_state(), everywhere=True)

    def load(self, state: Mapping[str, Divided]) -> None:
        def own(name: str, tensor: Divided) -> Tensor:
            if name not in self._shards.starts:
                return joined(tensor)[0]
            return slice_of(tensor, self._shards.starts[name], len(self._shards.pieces[name]))

        self._load_row({path: own(_owner(path), tensor) for path, tensor in state.items()})
        self._widen()
        self._shards.publish()


def _with_operands(operands: list[QuantizerInputs], _network: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*arguments, *operands)


def _owner(path: str) -> str:
    """The name of the parameter or buffer whose shape an entry of the state has, if it has one's."""
    match path.split("/"):
        case ["weights" | "working" | "average" | "buffers", name] | ["weights" | "working", name, "data"]:
            return name
        case ["moments", _, name] | ["moments", _, name, "data"]:
            return name
    return ""
