"""One model whose weights, gradients and moments are divided among the ranks. No device ever has the whole of them.

FSDP2 or DeepSpeed moves the data. Each rank updates its flat piece of each tensor, with norms and amaxes taken over all
pieces. So clipping, the loss scale and the checkpoint are those of a single process.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.pieces import Divided, Pieces, gather_on_host, joined, slice_of
from lockstep.core.world import World
from lockstep.engines.data_parallel import BufferAverage, all_reduce
from lockstep.engines.engine import JointPredict, Predict, one_member
from lockstep.engines.functional import FunctionalModel, InitialState, Number
from lockstep.engines.plain import ModelEngine, Result
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.sharded.shards import CallOrder, Shards, without_saved_weights
from lockstep.engines.step import Gradients, MicroBatch, autograd
from lockstep.engines.update import multiply
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.storage import Packed, Stored, unpack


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
