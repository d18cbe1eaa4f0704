"""One model in its own module, under ordinary autograd: on one rank, or under DDP."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lockstep.core.batch import Batch, Inputs
from lockstep.core.torch_private import host_norm
from lockstep.core.trees import select, tree_map, under
from lockstep.core.world import World
from lockstep.engines.compiling import compiled
from lockstep.engines.data_parallel import DataParallel
from lockstep.engines.engine import Engine, Predict, load_model_state, model_state, one_member
from lockstep.engines.functional import FunctionalModel, InitialState, Number, State
from lockstep.engines.observers import first_nonfinite, health, health_is_due
from lockstep.engines.step import Gradients, MicroBatch, accumulate, autograd, collect, decide, multiply, update
from lockstep.modules.attributes import ExtraState
from lockstep.modules.noise import StepSeeds
from lockstep.modules.tensors import fit_buffers, named_tensors, preserved, stored_state_dict, swapped
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.storage import Packed, Stored

Result = TypeVar("Result")


class ModelEngine(Engine):
    """Updates the model as a stack does a member, and so can store its tensors at a `precision.level`."""

    _is_whole = True  # whether this rank has room for a copy of the parameters

    def __init__(
        self,
        model: FunctionalModel,
        member: InitialState,
        seeds: StepSeeds,
        parallel: DataParallel | None = None,
        compile: bool = False,
    ) -> None:
        """`compile` is for the update. On a CPU that is a few percent of a step, and would double the wait."""
        self._model = model
        self._network = model.network
        self._parameters = dict(self._network.model.named_parameters())
        self._state = self._with_tensors(member.state)
        device = member.state.alive.device
        as_tensor = partial(torch.tensor, dtype=torch.float32, device=device)  # so one compiled update serves any value
        self._hyperparameters = tree_map(as_tensor, member.hyperparameters)
        self._optimizer = member.optimizer
        self._seeds = seeds
        self._parallel = parallel
        self._extra_state = ExtraState(self._network.model)
        self._operands = model.operands(self._state)
        self._host_sync = device.type == "cpu"
        self._apply = compiled(update) if compile and not (self._host_sync or self._optimizer) else update

    def _tensors(self) -> dict[str, Tensor]:
        return named_tensors(self._network.model)

    def _with_tensors(self, state: State) -> State:
        """The state with the model's tensors as they are now: a pass may have assigned new ones."""
        tensors = self._tensors()
        weights = {name: w if isinstance(w, Packed) else tensors[name] for name, w in state.weights.items()}
        return state._replace(weights=weights, buffers={n: t for n, t in tensors.items() if n not in weights})

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        readings = {}
        if observe and health_is_due(self._model, step):
            with preserved(self._network.model, parameters=self._is_whole):
                readings = health(self._model, self._state, partial(self._passes, batch, step, lambda own: own))
        train = partial(self._passes, batch, step, joint=True)
        metrics = train(partial(self._update, train, observe))
        if not observe:
            return {}
        device = self._network.device
        return one_member({name: torch.as_tensor(value, device=device) for name, value in (metrics | readings).items()})

    def _passes(
        self,
        batch: Batch,
        step: int,
        use: Callable[[Gradients], Result],
        operands: QuantizerInputs | None = None,
        joint: bool = False,
    ) -> Result:
        """Make a step's passes, and `use` the gradients: this rank's, or with `joint` those of the whole batch."""
        parallel = self._parallel if joint else None
        differentiate = partial(autograd, self._model)
        if parallel is None:
            return use(self._collect(self._accumulate(differentiate, batch, step, operands)))
        passes = partial(self._accumulate, batch=batch, step=step, operands=operands)
        return use(self._collect(parallel.gradients(passes, differentiate, self._state.weights, batch.shard)))

    def _accumulate(
        self,
        differentiate: Callable[[MicroBatch], Gradients],
        batch: Batch,
        step: int,
        operands: QuantizerInputs | None,
    ) -> Gradients:
        self._seeds.enter(step)
        # The keys of stochastic rounding cost a device less with a count that lies on the host.
        state = self._state._replace(counters={"steps": step - 1}) if self._network.stochastic else self._state
        return accumulate(self._model, differentiate, batch.shard, state, *batch.member(0), operands or self._operands)

    def _forward(self, inputs: Inputs, operands: QuantizerInputs) -> Tensor:
        return self._network(inputs, operands)

    def _collect(self, packed: Gradients) -> Gradients:
        return collect(self._model, self._state, packed)

    def _update(self, train: Callable[..., Any], observe: bool, gradients: Gradients) -> dict[str, Number]:
        """`train` makes the passes again."""
        arguments = (self._model, self._state, self._hyperparameters, gradients)
        return self._apply(*arguments, optimizer=self._optimizer, host_sync=self._host_sync)

    def _swapped(self, weights: Mapping[str, Stored]) -> AbstractContextManager[None]:
        return swapped(self._parameters, {name: w for name, w in weights.items() if name in self._parameters})  # type: ignore[misc]

    def predictor(self) -> Predict:
        scored = self._state.scored_weights(self._optimizer)
        state = self._model.scoring(self._state, scored)
        weights = {name: state.weights[name] for name in scored}
        operands = self._model.operands(state, 0)

        def predict(inputs: Inputs) -> Tensor:
            with preserved(self._network.model), self._swapped(weights), self._network.evaluating():
                return select(self._forward(inputs, operands), None)

        return predict

    def diverged_at(self) -> Tensor:
        return self._state.diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        weights = self._state.weights
        if self._is_whole:  # the frozen ones too
            weights = self._parameters | weights
        return first_nonfinite(self._network, weights, partial(self._passes, batch, step))

    def _check_ranks(self) -> None:
        if self._parallel and not self._network.recorder:  # parity judges each rank itself
            self._parallel.check_in_step()

    def weights(self) -> dict[str, Tensor]:
        self._check_ranks()
        state = self._current()._replace(average=self._state.scored_weights(self._optimizer))
        with self._swapped(state.average):
            packed = self._model.export(state) if self._network.packed else {}
            return one_member(packed | stored_state_dict(self._network.model))

    def _current(self) -> State:
        return self._with_tensors(self._state)

    def _own_row(self) -> dict[str, Tensor]:
        state = {name: tensor.to_dense() for name, tensor in self._current().named().items()}
        return state | model_state(self._extra_state) | (self._optimizer.state() if self._optimizer else {})

    def state(self) -> dict[str, Tensor]:
        self._check_ranks()
        return one_member(self._own_row())

    def load(self, state: dict[str, Tensor]) -> None:
        self._load_row(select(state, 0))

    def _load_row(self, row: dict[str, Tensor]) -> None:
        fit_buffers(self._network.model, under("buffers/", row), self._network.device)
        self._current().restore(row)
        if self._optimizer:
            self._optimizer.load(row)
        load_model_state(self._network.model, row, self._network.device)


class PlainEngine(ModelEngine):
    """The reference engine: `optimizer.step()` on the model's own parameters, with Python's numbers where it can."""

    _optimizer: ScheduledOptimizer

    def __init__(
        self, model: FunctionalModel, member: InitialState, seeds: StepSeeds, parallel: DataParallel | None = None
    ) -> None:
        super().__init__(model, member, seeds, parallel)
        self._hyperparameters = member.hyperparameters
        self._optimizer.work_in_place()
        self._needs_closure = self._optimizer.needs_closure
        self._scaling = self._network.precision.loss_scaling
        self._on_cpu = self._network.device.type == "cpu"
        # The host decides whether to step, unless that would make it wait for a device whose optimizer can skip.
        self._host_sync = self._on_cpu or not self._optimizer.can_skip
        self._state.counters.update(steps=0, updates=0, alive=True)
        if self._host_sync or not self._scaling.dynamic:  # or else only the device knows the scale and the rate
            self._state = self._state._replace(loss_scale=self._scaling.start(torch.device("cpu")))

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        if self._state.alive is False:
            return {"train/loss": torch.full((1,), math.nan)} if observe else {}
        return super().step(batch, step, observe)

    def _accumulate(self, *arguments: Any, **named: Any) -> Gradients:
        if self._network.precision.overflowed:
            self._network.precision.overflowed()  # lowers the flag that evaluation or the last update may have raised
        for weight in self._parameters.values():
            weight.grad = None
        return super()._accumulate(*arguments, **named)

    def _collect(self, packed: Gradients) -> Gradients:
        grads: dict[str, Stored] = {}
        for name, weight in self._parameters.items():
            if (grad := weight.grad) is not None:
                # torch's Adam takes no sparse gradient, and the optimizers that have rules treat zeros the same.
                if grad.is_sparse and self._optimizer.groups is not None:
                    grad = weight.grad = grad.to_dense()
                grads[name] = grad
        return Gradients(grads, packed.observed)

    def _norm(self, grads: Mapping[str, Any]) -> Number:
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads.values()]
        norm: Number = host_norm(values) if self._on_cpu else torch.nn.utils.get_total_norm(values)
        norm = float(norm) if self._host_sync else norm
        overflowed = self._network.precision.overflowed
        return norm + math.inf if overflowed and World.current().any(overflowed()) else norm

    def _update(self, train: Callable[..., Any], observe: bool, gradients: Gradients) -> dict[str, Number]:
        closure = self._closure(train, gradients) if self._needs_closure else None
        arguments = (self._model, self._state, self._hyperparameters, gradients, self._norm(gradients.weights))
        metrics = update(*arguments, self._optimizer, self._host_sync, closure, observe)
        return metrics | self._optimizer.statistics() if observe else {}

    def _closure(self, train: Callable[..., Any], first: Gradients) -> Callable[[], Tensor]:
        """For an optimizer such as LBFGS. Its first call reuses the gradients at hand, which the update has clipped."""
        clip_norm = self._hyperparameters["member"]["clip_norm"]
        waiting = [first]

        def loss(gradients: Gradients, clips: bool = True) -> Tensor:
            decision = decide(self._model, self._state, gradients.observed, self._norm(gradients.weights), clip_norm)
            multiply(gradients.weights, decision.factor if clips else 1.0)
            return torch.tensor(decision.metrics["train/loss"])

        return lambda: loss(waiting.pop(), clips=False) if waiting else torch.enable_grad()(train)(loss)

    def diverged_at(self) -> Tensor:
        if self._state.alive is True:  # `Ensemble` asks in every step
            return torch.zeros(1, dtype=torch.int64, device=self._network.device)
        return self._current().diverged_at()[None]

    def _current(self) -> State:
        own = self._state.counters
        counters = own if self._scaling.dynamic else own | {"updates": own["steps"]}
        on_device = {name: torch.as_tensor(value).to(self._network.device) for name, value in counters.items()}
        return super()._current()._replace(counters=on_device)

    def _load_row(self, row: dict[str, Tensor]) -> None:
        super()._load_row(row)
        self._state.counters.update({name: row[name].item() for name in self._state.counters})
