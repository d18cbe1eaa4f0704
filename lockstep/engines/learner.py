"""One member's state, gradients and predictions, as functions. One engine calls them; the other vmaps them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lockstep.core.batch import BatchShard
from lockstep.engines.state import State
from lockstep.modules.info import ModelInfo
from lockstep.optim.foreign import MEMORY, ForeignRule
from lockstep.optim.optimizer import Optimizer
from lockstep.precision.linear import Operands
from lockstep.precision.network import Network
from lockstep.precision.policy import Precision
from lockstep.precision.scaling import ROLES, History
from lockstep.precision.storage import FP8, Packed, Stored, pack, store, store_like, unpack
from lockstep.tasks.task import Objective


class Leaves(NamedTuple):
    """What a loss is differentiated by and, in the same shape, its gradients."""

    weights: dict[str, Tensor]
    sinks: dict[str, Packed]
    probes: dict[str, Tensor]  # one, or none if nothing is to be read

    def by_weight(self) -> dict[str, Stored]:
        return {**self.weights, **self.sinks}


class Pass(NamedTuple):
    """One micro-batch, forward and back."""

    loss: Tensor
    grads: Leaves  # of the loss times a factor
    outputs: dict[str, Tensor]  # of the layers, if the network is watched


class Gradients(NamedTuple):
    loss: Tensor
    weights: dict[str, Stored]  # still multiplied by the loss scale
    readings: dict[str, Tensor]  # for each micro-batch, [calls, roles, readings]
    outputs: dict[str, Tensor]  # by micro-batch and layer


Differentiate = Callable[[State, Leaves, Tensor, Tensor, Tensor], Pass]  # state, leaves, inputs, targets, factor


@dataclass(frozen=True)
class Learner:
    network: Network
    survey: ModelInfo
    precision: Precision
    optimizer: Optimizer
    objective: Objective
    micro_batch: int
    device: torch.device

    @classmethod
    def of(
        cls,
        model: nn.Module,
        survey: ModelInfo,
        precision: Precision,
        optimizer: Optimizer,
        objective: Objective,
        micro_batch: int,
        device: torch.device,
        watched: bool = False,
    ) -> "Learner":
        """Take over `model` as the pattern of all members."""
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in survey.trained)
        network = Network(model, survey.signature, precision, survey.calls, device, watched)
        return cls(network, survey, precision, optimizer, objective, micro_batch, device)

    @cached_property
    def delayed(self) -> bool:
        return self.precision.recipe is not None and self.precision.recipe.scaling == "delayed"

    @torch.no_grad()
    def start(self, tensors: dict[str, Tensor]) -> State:
        """The state before the first step, from a plain model's parameters and buffers, which it takes over."""
        level, recipe, packed = self.precision.level, self.precision.recipe, self.network.packed
        tensors = {name: tensor.detach().to(self.device) for name, tensor in tensors.items()}
        trained = {name: tensors.pop(name) for name in self.survey.trained}
        weights = {name: store(w, level.master if level and name in packed else None) for name, w in trained.items()}
        return State(
            weights=weights,
            working=self._working(weights),
            buffers=tensors,
            moments=self._moments(trained),
            average={name: unpack(w).clone() for name, w in weights.items()} if self.optimizer.ema else {},
            history=History.start(
                len(self.network.layers), recipe.history if recipe and self.delayed else 0, self.device
            ),
            loss_scale=self.precision.loss_scaling.start(self.device),
            steps=torch.zeros((), dtype=torch.int64, device=self.device),
            updates=torch.zeros((), dtype=torch.int64, device=self.device),
            alive=torch.ones((), dtype=torch.bool, device=self.device),
        )

    def _moments(self, weights: dict[str, Tensor]) -> dict[str, dict[str, Stored]]:
        rule, types = self.optimizer.rule, self.precision.level.moments if self.precision.level else {}
        if isinstance(rule, ForeignRule):
            return {MEMORY: {**rule.blank(self.device)}}
        return {
            moment: {name: store(torch.zeros_like(weight), types.get(moment)) for name, weight in weights.items()}
            for moment in rule.moments
        }

    def _working(self, weights: dict[str, Stored]) -> dict[str, Packed]:
        dtype = self.precision.level and self.precision.level.working
        return {name: pack(unpack(weights[name]), dtype) for name in self.network.packed} if dtype else {}

    def leaves(self, state: State, readings: int) -> Leaves:
        weights = {name: w for name, w in state.weights.items() if isinstance(w, Tensor)}
        sinks = {
            name: Packed(torch.zeros((), dtype=FP8, device=self.device).expand(w.data.shape), torch.zeros_like(w.step))
            for name, w in state.weights.items()
            if isinstance(w, Packed)
        }
        return Leaves(weights, sinks, {"probe": self._probe(readings)} if readings else {})

    def _probe(self, readings: int) -> Tensor:
        calls = sum(len(layer.rows) for layer in self.network.layers.values())
        return torch.zeros(calls, len(ROLES), readings, device=self.device)

    def operands(self, state: State, leaves: Leaves) -> Operands:
        packed = state.working or {name: w for name, w in state.weights.items() if isinstance(w, Packed)}
        probe = leaves.probes["probe"] if leaves.probes else self._probe(0)
        return Operands(state.history.scales, probe, packed, leaves.sinks)

    def outputs(self, state: State, leaves: Leaves, inputs: Tensor) -> Tensor:
        """Call the network with this state's tensors in place of its own."""
        tensors = {f"model.{name}": tensor for name, tensor in (leaves.weights | state.buffers).items()}
        return functional_call(self.network, tensors, (inputs, self.operands(state, leaves)))

    def gradients(
        self,
        state: State,
        inputs: Tensor,
        targets: Tensor,
        share: BatchShard,
        differentiate: Differentiate,
        readings: int | None = None,
    ) -> Gradients:
        """This rank's term of the gradients of the mean loss, however unevenly the batch falls into micro-batches."""
        leaves = self.leaves(state, int(self.delayed) if readings is None else readings)
        overflowed = self.precision.overflowed
        if share.total <= self.micro_batch and share.world.size == 1 and not overflowed and not self.network.tap:
            loss, grads, _ = differentiate(state, leaves, inputs, targets, state.loss_scale.value)
            return Gradients(loss, grads.by_weight(), grads.probes, {})
        total = Gradients(torch.zeros_like(state.loss_scale.value), {}, {}, {})
        if overflowed:
            overflowed()  # what evaluation or the last update has left
        for index, (samples, weight) in enumerate(share.cuts(self.micro_batch)):
            factor = state.loss_scale.value * weight
            loss, grads, outputs = differentiate(state, leaves, inputs[samples], targets[samples], factor)
            total = total._replace(loss=total.loss + loss * weight)
            for name, grad in grads.by_weight().items():
                total.weights[name] = store_like(unpack(total.weights[name]) + unpack(grad), grad) if index else grad
            total.readings.update((str(index), probe) for probe in grads.probes.values())
            total.outputs.update((f"{index}/{name}", output) for name, output in outputs.items())
        if overflowed and overflowed():  # from here on it is an overflow like any other, on every rank
            total.weights.update({name: unpack(grad) + torch.inf for name, grad in total.weights.items()})
        return total

    def by_layer(self, readings: dict[str, Tensor], reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """[layers, roles, readings], reduced over the micro-batches and over each layer's calls."""
        calls, layers = reduce(torch.stack(list(readings.values())), 0), self.network.layers.values()
        if len(calls) == len(layers):
            return calls
        return torch.stack([reduce(calls[layer.rows.start : layer.rows.stop], 0) for layer in layers])

    @torch.no_grad()
    def predict(self, state: State, inputs: Tensor) -> Tensor:
        """With the averaged weights, where there are any."""
        if state.average:
            weights = {name: store_like(state.average[name], weight) for name, weight in state.weights.items()}
            state = state._replace(weights=weights, working=self._working(weights))
        self.network.eval()
        outputs = self.outputs(state, self.leaves(state, 0), inputs)
        self.network.train()
        return outputs

    @torch.no_grad()
    def export(self, state: State) -> dict[str, Tensor]:
        """The plain model's `state_dict`."""
        tensors = state.buffers | (state.average or {name: unpack(w) for name, w in state.weights.items()})
        return {alias: tensors[name] for alias, name in self.survey.aliases.items()}
