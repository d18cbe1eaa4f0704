"""One member's state, gradients and predictions, as functions that a stack can vmap."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from lockstep.core.batch import BatchShard, Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import tree_map
from lockstep.core.world import ALONE, World
from lockstep.engines.state import State
from lockstep.engines.step import MicroBatch, Observed, StepSettings, accumulate, times
from lockstep.modules.tensors import named_tensors, preserved, stored_state_dict
from lockstep.optim.groups import ParamGroup
from lockstep.precision.network import Network
from lockstep.precision.stochastic import pass_key, rounding_seed
from lockstep.precision.storage import FP8, Packed, Stored, store, store_all, store_like, unpack
from lockstep.precision.tape import Operands


class Leaves(NamedTuple):
    """What a loss is differentiated by, and the key of the pass."""

    weights: dict[str, Tensor]
    sinks: dict[str, Packed]  # take the gradients of packed weights
    probe: Tensor
    key: Tensor | None = None  # of stochastic rounding


class Gradients(NamedTuple):
    weights: dict[str, Stored]  # of those that a pass has reached, still multiplied by the loss scale and the count
    observed: Observed


Differentiate = Callable[[State, Leaves, Inputs, Tensor, Tensor], Gradients]  # state, leaves, inputs, targets, factor


@dataclass(frozen=True)
class Learner:
    """The network and the settings that all members of a functional engine share. A `State` has the rest."""

    network: Network
    settings: StepSettings
    groups: list[ParamGroup] | None  # None where each member keeps its own optimizer
    clips: bool = False  # whether any member does

    @torch.no_grad()
    def start(
        self,
        tensors: Mapping[str, Tensor],
        seed: int = 0,
        replica: int = 0,
        shard_group: World = ALONE,
        update_device: torch.device | None = None,
    ) -> State:
        """The state before the first step. It takes over a model's parameters and buffers, or a rank's pieces.

        An `update_device` other than the network's gets the weights, the moments and the counters.
        """
        network = self.network
        level = network.precision.level
        device = update_device or network.device
        buffers = {name: t.detach().to(network.device) for name, t in tensors.items() if name not in network.shapes}
        trained = {name: tensors[name].detach().to(device) for name in network.shapes}
        master = dict.fromkeys(network.packed, level.master) if level else {}
        stored = store_all([(weight, master.get(name)) for name, weight in trained.items()], shard_group)
        weights = dict(zip(trained, stored, strict=True))

        def counter() -> Tensor:
            return torch.zeros((), dtype=torch.int64, device=device)

        moments: dict[str, dict[str, Stored]] = {}
        parameter_steps = {}
        for rule, names in self.groups or ():
            for name in filter(trained.__contains__, names):
                for moment in rule.moments:
                    dtype = level.moments.get(moment) if level else None
                    moments.setdefault(moment, {})[name] = store(torch.zeros_like(trained[name]), dtype)
                if rule.counts_steps:
                    parameter_steps[name] = counter()
        return State(
            weights=weights,
            working=self._working(weights, shard_group),
            buffers=buffers,
            moments=moments,
            parameter_steps=parameter_steps,
            average={name: unpack(w).clone() for name, w in weights.items()} if self.settings.ema else {},
            history=network.new_history(),
            loss_scale=network.precision.loss_scaling.start(device),
            steps=counter(),
            updates=counter(),
            alive=torch.ones((), dtype=torch.bool, device=device),
            rounding_seed=rounding_seed(seed, device, replica),
        )

    def _working(self, weights: dict[str, Stored], shard_group: World = ALONE) -> dict[str, Any]:
        level = self.network.precision.level
        dtype = level.working if level else None
        names = self.network.packed if dtype else []
        return dict(zip(names, store_all([(unpack(weights[name]), dtype) for name in names], shard_group), strict=True))

    def leaves(self, state: State, readings: int) -> Leaves:
        zero = torch.zeros((), dtype=FP8, device=self.network.device) if self.network.packed else torch.empty(())
        weights = {name: w for name, w in state.weights.items() if isinstance(w, Tensor)}
        packed = {name: w for name, w in state.weights.items() if isinstance(w, Packed)}
        sinks = {name: Packed(zero.expand(w.data.shape), torch.zeros_like(w.step)) for name, w in packed.items()}
        return Leaves(weights, sinks, self.network.probe(readings))

    def operands(self, state: State, leaves: Leaves) -> Operands:
        packed = state.working or {name: w for name, w in state.weights.items() if isinstance(w, Packed)}
        return Operands(state.history.scales, leaves.probe, packed, leaves.sinks, leaves.key)

    def outputs(self, state: State, leaves: Leaves, inputs: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Call the network with this state's tensors in place of its own. Also gives the buffers as it leaves them."""
        tensors = {f"model.{name}": tensor for name, tensor in (leaves.weights | state.buffers).items()}
        outputs = functional_call(self.network, tensors, (inputs, self.operands(state, leaves)))
        return outputs, {name: tensors[f"model.{name}"] for name in state.buffers}

    def gradients(
        self,
        differentiate: Differentiate,
        shard: BatchShard,
        state: State,
        inputs: Inputs,
        targets: Tensor,
        readings: int | None = None,
    ) -> Gradients:
        """This rank's term of the batch's gradients."""
        network = self.network
        leaves = self.leaves(state, int(network.precision.delayed) if readings is None else readings)
        grads: dict[str, Stored] = {}

        def add(part: MicroBatch) -> Observed:
            key = pass_key(state.rounding_seed, state.steps, part.number, shard.world) if network.stochastic else None
            factor = times(state.loss_scale.value, part.share)
            own, observed = differentiate(state, leaves._replace(key=key), part.inputs, part.targets, factor)
            for name, grad in own.items():
                grads[name] = store_like(unpack(grads[name]) + unpack(grad), grad) if name in grads else grad
            return observed

        observed = accumulate(add, inputs, targets, shard, self.settings.micro_batch, bool(network.recorder))
        return Gradients(grads, observed)

    def predict(self, state: State, inputs: Inputs) -> Tensor:
        """Run the model in evaluation mode, with the averaged weights if there are any."""
        state = state._replace(
            buffers=tree_map(torch.clone, state.buffers)
        )  # which an observer moves in evaluation too
        with preserved(self.network.model), self.network.evaluating():
            if state.average:
                weights = {name: store_like(state.average[name], weight) for name, weight in state.weights.items()}
                state = state._replace(weights=weights, working=self._working(weights))
            return self.outputs(state, self.leaves(state, 0), inputs)[0]

    @property
    def aliases(self) -> dict[str, str]:
        """Each key of the plain model's `state_dict` that is a parameter or a buffer, and that tensor's first name."""
        model = self.network.model
        names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        found = {key: names[id(t)] for key, t in model.state_dict(keep_vars=True).items() if id(t) in names}
        packed = {id(layer.module): layer.weight_name for layer in self.network.layers.values()}
        for path, module in model.named_modules(remove_duplicate=False):
            if packed.get(id(module)) in self.network.packed:
                found[f"{path}.weight".lstrip(".")] = packed[id(module)]
        return found

    @torch.no_grad()
    def export(self, state: State) -> dict[str, Tensor]:
        """The tensors of the plain model's `state_dict`."""
        tensors = state.buffers | (state.average or {name: unpack(w) for name, w in state.weights.items()})
        return {alias: tensors[name] for alias, name in self.aliases.items()}

    def extra_entries(self) -> dict[str, Tensor]:
        """What else the network's own model has in its `state_dict`."""
        aliases = self.aliases
        return {key: tensor for key, tensor in stored_state_dict(self.network.model).items() if key not in aliases}

    def check_frozen(self) -> None:
        """Refuse a weight that was unfrozen after the start, since the state has no moments for it."""
        for name, weight in self.network.model.named_parameters():
            if weight.requires_grad and name not in self.network.shapes:
                raise UserError(
                    f"The model has unfrozen {name}, which a layout, a precision.level, FSDP2 and ZeRO cannot follow. "
                    "Train it without those."
                )
