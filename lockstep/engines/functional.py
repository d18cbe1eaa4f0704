"""One member's state, and its model as a function of that state, which a stack can vmap."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves, tree_map
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Limits, StepSettings
from lockstep.modules.tensors import named_tensors, preserved, stored_state_dict
from lockstep.optim.groups import ParamGroup
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.delayed import History
from lockstep.precision.half import LossScale
from lockstep.precision.stochastic import rounding_seed
from lockstep.precision.storage import (
    FP8,
    NO_LEVEL,
    Packed,
    Stored,
    gradient_sinks,
    store,
    store_each,
    stored_dtype,
    unpack,
)
from lockstep.precision.wrapper import PrecisionWrapper

Number = Any  # a Python number where the host decides, and a tensor where the device does
# One member's limits under "member", and each parameter group's settings under its number.
Hyperparameters = dict[str, dict[str, Number]]


class State(NamedTuple):
    """All that one member's training changes. The fields belong to the stored format."""

    weights: dict[str, Stored]
    working: dict[str, Packed]  # level O3's FP8 copies
    buffers: dict[str, Tensor]  # and the frozen parameters
    moments: dict[str, dict[str, Stored]]  # by torch's name for each, and then by weight
    parameter_steps: dict[str, Tensor]  # the updates that reached each weight: the clock of its bias correction
    average: dict[str, Tensor]
    history: History
    loss_scale: LossScale
    counters: dict[str, Number]  # the `steps` taken, the `updates` among them that were not skipped, and `alive`
    rounding_seed: Tensor  # of stochastic rounding

    @property
    def alive(self) -> Number:
        return self.counters["alive"]

    def diverged_at(self) -> Tensor:
        return (self.counters["steps"] + 1) * ~self.alive

    def named(self) -> dict[str, Tensor]:
        """Its tensors, under their names in a checkpoint."""
        return {path.removeprefix("counters/"): tensor for path, tensor in named_leaves(self).items()}

    @torch.no_grad()
    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Copy such tensors back. Sparse buffers are constants, and are left alone."""
        for name, tensor in self.named().items():
            if tensor.layout == torch.strided:
                tensor.copy_(stored[name])

    def scored_weights(self, optimizer: ScheduledOptimizer | None) -> dict[str, Tensor]:
        """The weights that predictions use in place of the trained ones, if there are any."""
        if self.average or not optimizer:
            return self.average
        if not optimizer.in_place:
            optimizer.point_at({name: unpack(weight) for name, weight in self.weights.items()})
        return optimizer.evaluation_weights()


class InitialState(NamedTuple):
    """What an engine starts a member from."""

    state: State
    hyperparameters: Hyperparameters  # as floats, which are quicker to gather than tensors
    optimizer: ScheduledOptimizer | None  # its own, where no rules stand in for it


def hyperparameters_of(optimizer: ScheduledOptimizer, limits: Limits, by_rule: bool) -> Hyperparameters:
    own = {"clip_norm": limits.clip_norm or math.inf, "warmup_steps": limits.warmup_steps, "lr": optimizer.peak_rate}
    groups = optimizer.hyperparameters() if by_rule else []
    return {"member": own, **{str(number): group for number, group in enumerate(groups)}}


def commit(old: Any, new: Any, condition: Tensor | bool) -> None:
    """Write `new` into `old` if the condition holds. A condition that is a tensor stays on the device."""
    if not isinstance(old, Tensor):
        tree_map(partial(commit, condition=condition), old, new)
    elif isinstance(condition, Tensor) and old.dtype == FP8:  # which the compiler's `where` does not take
        old.copy_(torch.where(condition, new.view(torch.uint8), old.view(torch.uint8)).view(FP8))
    elif isinstance(condition, Tensor):
        old.copy_(torch.where(condition, new, old))
    elif condition:
        old.copy_(new)


@dataclass(frozen=True)
class FunctionalModel:
    """The network and the settings that all members of an engine share. A `State` has the rest."""

    network: PrecisionWrapper
    settings: StepSettings
    groups: list[ParamGroup] | None  # None where each member keeps its own optimizer
    clips: bool = False  # whether any member does
    shard_group: World = ALONE  # the ranks that each hold a flat piece of every weight
    starts: Mapping[str, int] = field(default_factory=dict)  # where in the weight this rank's begins

    @torch.no_grad()
    def start(
        self, tensors: Mapping[str, Tensor], seed: int = 0, replica: int = 0, update_device: torch.device | None = None
    ) -> State:
        """The state before the first step. It takes over a model's parameters and buffers, or a rank's pieces.

        An `update_device` other than the network's gets the weights, the moments and the counters.
        """
        network = self.network
        level = network.precision.level or NO_LEVEL
        device = update_device or network.device
        trained = {name: tensors[name].detach().to(device) for name in network.shapes}
        weights = trained | store_each(trained, dict.fromkeys(network.packed, level.master), self.shard_group)

        def counter() -> Tensor:
            return torch.zeros((), dtype=torch.int64, device=device)

        moments: dict[str, dict[str, Stored]] = {}
        parameter_steps = {}
        for rule, names in self.groups or ():
            for name in filter(trained.__contains__, names):
                for key in rule.moments:
                    moments.setdefault(key, {})[name] = store(torch.zeros_like(trained[name]), level.moments.get(key))
                if rule.counts_steps:
                    parameter_steps[name] = counter()
        return State(
            weights=weights,
            working=self._working(weights),
            buffers={name: t.detach().to(network.device) for name, t in tensors.items() if name not in trained},
            moments=moments,
            parameter_steps=parameter_steps,
            average={name: unpack(w).clone() for name, w in weights.items()} if self.settings.ema else {},
            history=network.new_history(),
            loss_scale=network.precision.loss_scaling.start(device),
            counters={"steps": counter(), "updates": counter(), "alive": counter() == 0},
            rounding_seed=rounding_seed(seed, device, replica),
        )

    def _working(self, weights: Mapping[str, Stored]) -> dict[str, Packed]:
        dtype = (self.network.precision.level or NO_LEVEL).working
        return store_each(weights, dict.fromkeys(self.network.packed if dtype else (), dtype), self.shard_group)

    def bind(self, state: State) -> State:
        """Make the network's own tensors those of the state, for ordinary autograd. Use the state that this returns."""
        own = named_tensors(self.network.model)
        tensors: dict[str, Any] = state.buffers | state.weights
        for name in own.keys() & tensors.keys():
            own[name].data = tensors[name]
        return state._replace(
            weights={name: own.get(name, weight) for name, weight in state.weights.items()},
            buffers={name: own.get(name, buffer) for name, buffer in state.buffers.items()},
        )

    def scoring(self, state: State, scored: Mapping[str, Tensor]) -> State:
        """The state with these weights in place of the trained ones, and stored as those are."""
        dtypes = {name: stored_dtype(state.weights.get(name)) for name in scored}
        weights = state.weights | store_each(scored, dtypes, self.shard_group)
        return state._replace(weights=weights, working=self._working(weights)) if scored else state

    def operands(self, state: State, readings: int | None = None) -> QuantizerInputs:
        """For a pass that takes so many readings of each matmul: by default, those that the scales need."""
        network = self.network
        packed: Any = {name: state.weights[name] for name in network.packed if not network.precision.stays_wide}
        probe = network.probe(int(network.precision.delayed) if readings is None else readings)
        return QuantizerInputs(
            state.history.scales, probe, packed and (state.working or packed), gradient_sinks(packed)
        )

    def outputs(self, state: State, operands: QuantizerInputs, inputs: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Call the network with this state's tensors in place of its own. Also gives the buffers as it leaves them."""
        tensors = {f"model.{name}": t for name, t in (state.weights | state.buffers).items() if isinstance(t, Tensor)}
        outputs = functional_call(self.network, tensors, (inputs, operands))
        return outputs, {name: tensors[f"model.{name}"] for name in state.buffers}

    def predict(self, state: State, inputs: Inputs) -> Tensor:
        """Run the model in evaluation mode, with the averaged weights if there are any."""
        buffers = tree_map(torch.clone, state.buffers)  # which an observer moves in evaluation too
        with preserved(self.network.model), self.network.evaluating():
            state = self.scoring(state._replace(buffers=buffers), state.average)
            return self.outputs(state, self.operands(state, 0), inputs)[0]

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
