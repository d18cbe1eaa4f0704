"""`lockstep.Ensemble`."""

import logging
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch
from lockstep.core.errors import UserError, some
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.trees import select, under
from lockstep.engines.compiling import missing_tool
from lockstep.engines.engine import DELAYED_SCALES, MODEL_STATE, load_model_state
from lockstep.engines.stack.constants import model_snapshot, snapshot
from lockstep.engines.stack.engine import StackedEngine
from lockstep.ensemble.assembly import SLOWER, Factory, UserSchedule, assemble
from lockstep.ensemble.objective import Evaluation, LossFunction, LossSignature
from lockstep.ensemble.optimizers import MakeMemberOptimizer, MemberOptimizers
from lockstep.migration.checkpoints import has_other_layers
from lockstep.modules.attributes import first_difference
from lockstep.modules.noise import generators_preserved
from lockstep.modules.tensors import fit_buffers, is_lazy, materialize, named_tensors
from lockstep.optim.scheduled import OPTIMIZER_STATE, ScheduledOptimizer
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.policy import precision_named
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.training.engine_choice import Execution
from lockstep.training.members import ModelFactory
from lockstep.training.setup import Job, ModelSetup

log = logging.getLogger(__name__)

_CHANGES = "changed_settings"  # in a state, if the user has changed an optimizer's settings
_TURNS = "turns_for_speed"  # in a state: whether the members took them
_DEVICE_CHECK_EVERY = 100  # steps, since asking an accelerator who has diverged makes the host wait
_NAMED = 8  # diverged members, in one message


class Ensemble:
    """Many seeds or hyperparameters of one model, trained in one step. Each member trains as in a loop of its own.

    The first step tries the model and the loss. Where vmap cannot take them the members take turns, to the same
    result, and a warning says why. On a CPU they also take turns, without a warning, if they are so large that vmap
    would be slower.

    Args:
        make_model: A function that builds a new model, on the device where it is to train.
        loss: A function from a model and a batch to a tensor of one number.
        make_optimizer: A function from a model and its member's number `k` to any torch optimizer. It is called more
            than once for a member. A rate that you or a scheduler set in the latest optimizer holds from the next
            step on.
        seeds: A seed for each member. Member `k` is `torch.manual_seed(seeds[k]); make_model()`.
        precision: A name of the `precision` group, such as "bf16" or "fp8".
        schedule: A function from the number of steps taken to a factor for every learning rate, as for `LambdaLR`.
        clip_norm: The largest norm of one member's gradients, as for `clip_grad_norm_`.
        compile: Whether to compile the vmapped step, for batches that are shaped like the first.
        allow_side_effects: Whether to go on although the loss changes a value outside the model, such as a counter.

    Example:
        >>> ensemble = Ensemble(
        ...     lambda: nn.Linear(4, 2),
        ...     lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
        ...     lambda model, k: torch.optim.AdamW(model.parameters(), lr=0.001 * (k + 1)),
        ...     seeds=range(64),
        ... )
        >>> losses = ensemble.step({"x": torch.randn(8, 4), "y": torch.randint(2, (8,))})
        >>> best = ensemble.member(losses.argmin())
    """

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        loss: LossFunction,
        make_optimizer: MakeMemberOptimizer,
        seeds: Iterable[int],
        *,
        precision: str = "fp32",
        schedule: Callable[[int], float] | None = None,
        clip_norm: float | None = None,
        compile: bool = False,
        allow_side_effects: bool = False,
    ) -> None:
        self._seeds = _checked_seeds(seeds)
        _check_options(loss, make_optimizer, schedule, clip_norm)
        factory = Factory(make_model, self._seeds[0])
        self._device = factory.device
        self._widens = factory.widens
        self._optimizers = MemberOptimizers(make_optimizer)
        chosen = precision_named(precision, self._device)
        if compile and (missing := missing_tool(chosen.on(self._device))):
            raise UserError(f"compile=True needs {missing}. Install that, or leave compile out.")
        self._loss = LossSignature(loss=loss, widens=chosen.half is not None)
        self._stateless = None if allow_side_effects else loss
        self._setup = ModelSetup(
            model=factory,
            objective=self._loss,
            jobs=[Job(partial(self._optimizers.make, k), seed, clip_norm) for k, seed in enumerate(self._seeds)],
            precision=chosen,
            device=self._device,
            compile=bool(compile),
        )
        self._schedule = UserSchedule(schedule, self._device) if schedule else None
        self._models = ModelFactory(self._setup, None)
        self._execution: Execution | None = None  # from the first step on
        self._constants: Any = None  # of the first step, if that was compiled
        self._has_run_eagerly = False
        self._state: dict[str, Tensor] = {}  # as it was loaded or last read, until the next step
        self._took_turns: bool | None = None  # for speed, once a first step has chosen
        self._steps = 0
        self._reported: set[int] = set()

    def __len__(self) -> int:
        return len(self._seeds)

    @property
    def in_turn(self) -> str | None:
        """Why the members take turns, or None. It is known after the first step."""
        return self._execution.in_turn if self._execution else None

    @property
    def diverged(self) -> dict[int, int]:
        """The members whose loss or gradients stopped being finite, each with that step, counting from 1."""
        if self._execution:
            steps = self._execution.engine.diverged_at()
        else:
            steps = (self._state["steps"] + 1) * ~self._state["alive"] if self._state else torch.zeros(0)
        return {k: step for k, step in enumerate(steps.tolist()) if step}

    def step(self, batch: Any, *, per_member: bool = False) -> Tensor:
        """Make one update of every member.

        Args:
            batch: Whatever the loss takes.
            per_member: Whether every tensor in the batch has a first axis with a row for each member. Otherwise all
                members get the same batch.

        Returns:
            Each member's loss before the update, shaped [members]. That of a diverged member is NaN.
        """
        rows = len(self) if per_member else None
        taken = self._loss.template.take_apart(batch, rows, self._device, self._widens)
        if self._schedule:
            self._schedule.move_to(self._steps)
        with generators_preserved(self._device), torch.enable_grad():
            execution = self._execution or self._start(taken)
            self._optimizers.follow(execution)
            if execution.compiled and not self._is_as_compiled(execution.network.model):
                taken = taken._replace(irregular=True)
            losses = execution.engine.step(taken, self._steps + 1, observe=True)["train/loss"]
        self._steps += 1
        self._state = {}
        dead = execution.engine.diverged_at().to(self._device) > 0
        if (self._device.type == "cpu" or self._steps % _DEVICE_CHECK_EVERY == 0) and dead.sum() > len(self._reported):
            self._report_divergence()
        return losses.to(self._device).masked_fill(dead, math.nan)

    def evaluate(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Call a function with every member, in evaluation mode, without gradients and in the ensemble's precision.

        It changes nothing of the training. A diverged member has its weights from before it diverged.

        Args:
            function: It maps a model and a batch to a tensor or a number, or to tuples, lists and dicts of them.
                One call may serve many members, so return what you need and keep nothing.
            batch: Whatever the function takes. All members get the same.

        Returns:
            What the function returns, with a first axis for the members in each tensor. A number becomes a tensor too.
        """
        evaluation = Evaluation(function, batch, self._widens)
        with generators_preserved(self._device):
            try:
                if self._execution:  # there is none until the loss has had a batch
                    return evaluation.joined([self._loss.evaluate(evaluation, self._execution.engine.predictor())])
            except Exception:  # what vmap cannot take, or a fault that the first member then shows alone
                if not (self._execution and isinstance(self._execution.engine, StackedEngine)):
                    raise
            return evaluation.joined([select(self._evaluate_copy(k, evaluation), None) for k in range(len(self))])

    def _evaluate_copy(self, k: int, evaluation: Evaluation) -> tuple[Tensor, ...]:
        model = self._copy_of(k)
        if is_lazy(model):
            materialize(model, partial(evaluation.result_of, model))
        network = PrecisionWrapper(model, self._loss, self._setup.precision.on(self._device), self._device)
        scales = network.new_history().scales
        if self._state and self._keep_stored_layers({DELAYED_SCALES: scales[None]}):
            return self._evaluate_copy(k, evaluation)
        scales = self._state[DELAYED_SCALES][k].to(self._device) if self._state else scales
        with network.evaluating():
            return self._loss.evaluate(evaluation, lambda x: network(x, QuantizerInputs(scales, network.probe(0))))

    def member(self, k: int) -> nn.Module:
        """Copy one member out of the ensemble.

        Args:
            k: The member's position among the seeds.

        Returns:
            A new model from `make_model`, with a copy of the weights and buffers that the member has now.
        """
        if not -len(self) <= operator.index(k) < len(self):
            raise UserError(f"There is no member {k}. They are numbered from 0 to {len(self) - 1}.")
        k = operator.index(k) % len(self)
        with generators_preserved(self._device):
            model = self._copy_of(k)
        if self._state and not self._state["alive"][k]:
            log.warning(f"Member {k} diverged at step {self.diverged[k]}. These are its weights from before that.")
        return model

    def _copy_of(self, k: int) -> nn.Module:
        model = self._models.create(k)
        # A needless call would replace an optimizer or a scheduler that the user keeps.
        is_needed = not self._execution or k in self._optimizers.needed
        optimizer = ScheduledOptimizer(model, self._models.job(k).optimizer) if is_needed else None
        if state := self._current_state():
            _fill_model(model, optimizer, select(state, k), self._device)
        return model

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of all that training has changed, as a flat dict of tensors for `torch.save` or safetensors."""
        state = self._current_state() | {"seeds": torch.tensor(self._seeds), "step": torch.tensor(self._steps)}
        if self._execution:
            self._optimizers.follow(self._execution)
        if self._optimizers.changes:
            state[_CHANGES] = serialize(self._optimizers.changes)
        if self._took_turns is not None:
            state[_TURNS] = torch.tensor(self._took_turns)
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Resume a training, as if it had never stopped.

        Args:
            state: The `state_dict` of an ensemble that was built with the same arguments.
        """
        if not isinstance(state, Mapping) or not {"seeds", "step"} <= state.keys():
            raise UserError("This is not the state_dict of an Ensemble, which has the entries seeds and step.")
        if state["seeds"].tolist() != self._seeds:
            raise UserError("This state is of an ensemble with other seeds. Build it with state['seeds'].")
        own = {name: tensor.to("cpu", copy=True) for name, tensor in state.items() if name not in ("seeds", "step")}
        changes = deserialize(own.pop(_CHANGES)) if _CHANGES in own else {}
        took_turns = bool(own.pop(_TURNS)) if _TURNS in own else self._took_turns if own else None
        if self._execution:
            self._optimizers.follow(self._execution)
        if own and self._execution:
            self._load(self._execution, own)
        elif own:
            with generators_preserved(self._device):
                _check_fits_model(own, self._models.create(0))
        if not own or changes != self._optimizers.changes or took_turns != self._took_turns:
            self._execution = None  # the next step builds the engine and the optimizers again
        self._took_turns = took_turns
        self._optimizers.changes = changes
        self._state = own
        self._steps = int(state["step"])
        self._reported = set()

    def _start(self, batch: Batch) -> Execution:
        self._models, execution = assemble(self._setup, self._schedule, batch, self._took_turns, self._stateless)
        if self._state and self._keep_stored_layers(execution.engine.state()):
            return self._start(batch)
        self._optimizers.start()
        if self._state:
            self._load(execution, self._state)
        self._execution = execution
        self._took_turns = execution.in_turn == SLOWER
        self._constants = None
        return execution

    def _keep_stored_layers(self, own: dict[str, Tensor]) -> bool:
        """Quantise format 2's layers, if the loaded training began with others than `own` has. Say whether it did."""
        precision = self._setup.precision
        if began_with_others := not precision.named_only and has_other_layers(self._state, own):
            self._setup = replace(self._setup, precision=precision.as_in_format_2())
        return began_with_others

    def _load(self, execution: Execution, state: dict[str, Tensor]) -> None:
        _check_fits_engine(state, execution.engine.state())
        execution.engine.load(state)

    def _current_state(self) -> dict[str, Tensor]:
        if self._execution and not self._state:
            self._state = self._execution.engine.state()
            self._report_divergence()
        return self._state

    def _is_as_compiled(self, model: nn.Module) -> bool:
        """A compiled step would go on with the Python values that it was traced with."""
        constants = self._loss.template.constants(), snapshot(self._loss.loss), model_snapshot(model)
        self._constants = self._constants or constants
        if constants != self._constants and not self._has_run_eagerly:
            self._has_run_eagerly = True
            log.warning(
                f"Step {self._steps + 1} runs eagerly, as will any step whose batch is shaped unlike the first, or in "
                "which a Python value that it reads has changed. Give such values as tensors in the batch."
            )
        return constants == self._constants

    def _report_divergence(self) -> None:
        new = {k: step for k, step in self.diverged.items() if k not in self._reported}
        if new:
            self._reported.update(new)
            named = some((f"member {k} at step {step}" for k, step in new.items()), _NAMED)
            log.warning(f"Diverged and frozen, with a loss of NaN from then on: {named}.")


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    try:
        checked = [operator.index(seed) for seed in seeds]
    except TypeError:
        checked = []
    if not checked or not all(0 <= seed < 2**63 for seed in checked):
        raise UserError("seeds must list a whole number of 0 or more for each member: for instance, seeds=range(64).")
    return checked


def _check_options(loss: object, make_optimizer: object, schedule: object, clip_norm: object) -> None:
    if not callable(loss):
        raise UserError("loss must be a function of a model and a batch.")
    if not callable(make_optimizer) or isinstance(make_optimizer, type):
        raise UserError("make_optimizer must be a function such as `lambda model, k: Adam(model.parameters())`.")
    if schedule is not None and not callable(schedule):
        raise UserError("schedule must be a function such as `lambda step: 1 - step / 1000`, as LambdaLR takes.")
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise UserError(f"clip_norm must be a number above 0, or None, and is {clip_norm!r}.")


@torch.no_grad()
def _fill_model(
    model: nn.Module, optimizer: ScheduledOptimizer | None, row: dict[str, Tensor], device: torch.device
) -> None:
    """Give a member's new model its row of the state. Its optimizer may know better weights to score."""
    stored = under("weights/", row) | under("buffers/", row)
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(stored[name].shape)
    fit_buffers(model, under("buffers/", row), device)
    tensors = named_tensors(model)
    for name in stored.keys() - tensors.keys():
        raise UserError(f"The model creates {name} in its first pass, so it has no members before the first step.")
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided:
            tensor.copy_(stored[name])
    for name, parameter in model.named_parameters():  # `make_optimizer` may have frozen some
        parameter.requires_grad_(f"weights/{name}" in row)
    load_model_state(model, row, device)
    if optimizer and OPTIMIZER_STATE in row:
        optimizer.load(row)
        for name, weight in optimizer.evaluation_weights().items():
            tensors[name].copy_(weight)


def _check_fits_model(stored: dict[str, Tensor], model: nn.Module) -> None:
    """All that can be checked before there is an engine."""
    rows = under("weights/", stored) | under("buffers/", stored)
    for name, weight in model.named_parameters():
        if name not in rows or not (nn.parameter.is_lazy(weight) or rows[name].shape[1:] == weight.shape):
            raise UserError(f"This state is of another model: it has no {name} of the shape that make_model gives.")


def _check_fits_engine(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    if name := first_difference(_outline(own), _outline(stored)):
        raise UserError(
            f"This state is of an ensemble with another model, optimizer or precision: they differ in {name}. "
            "Build the ensemble as the one that was saved."
        )


def _outline(state: Mapping[str, Tensor]) -> dict[str, torch.Size | None]:
    """What training cannot change. It can create buffers, and moments for a weight that it unfreezes."""
    outline: dict[str, torch.Size | None] = {}
    for name, tensor in state.items():
        if name.startswith(("moments/", OPTIMIZER_STATE)):
            outline["/".join(name.split("/")[:2])] = None
        elif not name.startswith(("buffers/", "parameter_steps/", MODEL_STATE)):
            outline[name] = tensor.shape
    return outline
