"""From a user's factories and a first batch to an engine, by the same trials and choice as in the commands."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.core.world import ALONE
from lockstep.engines.engine import StepSettings
from lockstep.engines.memory import Footprint, check_memory
from lockstep.engines.stack.constants import has_moved_on, snapshot
from lockstep.engines.stack.engine import StackedEngine
from lockstep.engines.step import forward_backward
from lockstep.ensemble.objective import LossFunction
from lockstep.modules.attributes import first_difference
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import generators_preserved
from lockstep.modules.spec import is_16_bit, seed_host, widened
from lockstep.modules.tensors import is_lazy, named_tensors
from lockstep.optim.scheduled import Schedule
from lockstep.precision.context import QuantizerInputs
from lockstep.tasks.objective import OwnLoss
from lockstep.training.engine_choice import Execution, Workload, build_engine
from lockstep.training.members import MemberFactory, ModelFactory
from lockstep.training.preflight.model import count_flops, inspect_model
from lockstep.training.setup import ModelSetup

log = logging.getLogger(__name__)

_ROUNDING = 1e-4  # by which a GPU's sums may differ from pass to pass
_STEPS = 10_000  # that a user's loop is taken to make
SLOWER = "vmap would be slower for members of this size"


class UserSchedule(Schedule):
    """A user's function of the step. Its value lies in a tensor, where a compiled step reads it anew each time."""

    def __init__(self, function: Callable[[int], float], device: torch.device) -> None:
        super().__init__()
        self._function = function
        self._on_host = 1.0
        self._on_device = torch.ones((), device=device)

    def move_to(self, done: int) -> None:
        self._on_host = float(self._function(done))
        if not 0 <= self._on_host < math.inf:
            raise UserError(f"schedule({done}) gave {self._on_host}. It must give a factor of 0 or more for the rates.")
        self._on_device.fill_(self._on_host)

    def at(self, done: Tensor | int, warmup_steps: Tensor | int) -> Tensor | float:
        return self._on_device if isinstance(done, Tensor) else self._on_host


def assemble(
    setup: ModelSetup, schedule: Schedule | None, batch: Batch, took_turns: bool | None, stateless: LossFunction | None
) -> tuple[ModelFactory, Execution]:
    """`took_turns` is what a resumed training chose for speed, since its first batch may have had other shapes.

    `stateless` is the loss, unless it may change values outside the model.
    """
    inputs, targets = batch.member(0)
    models, info = inspect_model(ModelFactory(setup, inputs), samples=1)
    if stateless:
        _check_stateless(stateless, models)
    settings = StepSettings(OwnLoss(), 1, schedule or Schedule(), reads_health=False)
    members = MemberFactory(models, info, settings, setup.precision.on(setup.device))
    if setup.precision.recipe:
        members = _with_converted_calls(members, inputs, targets)
    footprint = members.footprint(data=sum(tensor.nbytes for tensor in leaves(inputs)))
    if setup.size > 1:
        check_memory(footprint, setup.device, setup.size, fix="Give fewer seeds at a time.")

    def compiles(_: object, members: int) -> bool:
        return setup.compile is True and members > 1

    is_slower = _is_slower_stacked(members, footprint) if took_turns is None else took_turns
    in_turn = SLOWER if is_slower and setup.device.type == "cpu" and not setup.compile else None
    execution = build_engine(members, footprint, (inputs, targets), {1}, 1, compiles, ALONE, in_turn=in_turn)
    _say_what_is_slow(members, execution)
    return models, execution


def _is_slower_stacked(members: MemberFactory, footprint: Footprint) -> bool:
    """On a CPU, and without compiling. Small models are stacked however few they are."""
    quantized = bool(members.precision.recipe)
    workload = Workload(members.info, footprint, _STEPS, 1, 1, quantized, compiles=lambda _: False, stack="auto")
    return not workload.is_small and bool(workload.reason_for_turns(members.setup.size))


def _check_stateless(loss: LossFunction, models: ModelFactory) -> None:
    """Compare two passes on equal models. An earlier one has filled any cache, and a log may grow."""
    losses, snapshots = [], []
    for _ in range(2):
        model = models.for_trial()
        start_training(model, frozen_modules(model))
        losses.append(models.call(model).item())
        snapshots.append(snapshot(loss))
    if has_moved_on(*snapshots) or abs(losses[1] - losses[0]) > _ROUNDING * max(abs(losses[0]), 1):
        raise UserError(
            "The loss changes something outside the model as it runs. All members and the trial passes share that, so "
            "no member would train as it does alone. Keep it in a buffer of the model, or pass it in the batch. If the "
            "loss does not depend on it, give allow_side_effects=True."
        )


def _with_converted_calls(members: MemberFactory, inputs: Inputs, targets: Tensor) -> MemberFactory:
    """Count what really runs quantised, and warn if that is little."""
    network = members.network(members.prepared(0))
    operands = QuantizerInputs(network.new_history().scales, network.probe(0))
    counted = count_flops(
        network, partial(forward_backward, network, members.settings.task, inputs, targets, operands, 1.0)
    )
    assert counted
    if warning := network.coverage(counted, steps=1).warning():
        log.warning(warning)
    return replace(members, info=replace(members.info, calls=counted.calls))


def _say_what_is_slow(members: MemberFactory, execution: Execution) -> None:
    if execution.in_turn not in (None, SLOWER):
        log.warning(f"The members take turns: {execution.in_turn}.")
    elif isinstance(execution.engine, StackedEngine) and execution.functional.groups is None:
        log.warning(
            "The members' passes are vmapped, and their optimizers take turns: these optimizers, with these options, "
            "have no one rule that vmap could take."
        )
    if members.setup.compile and not execution.compiled:
        log.warning("The steps run eagerly: compile=True is for two or more members in one vmapped step.")


class Factory:
    """A user's `make_model`, held to what an ensemble needs. Gives a model for the seed that the host has just got."""

    def __init__(self, make_model: Callable[[], nn.Module], seed: int) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise UserError(
                f"make_model must be a function that builds a new model, such as `lambda: Net()`, and is a "
                f"{type(make_model).__name__}."
            )
        self._make_model = make_model
        with generators_preserved(torch.device("cpu")):
            model = make_model()
        self.device = _device_of(model)
        self.widens = any(map(is_16_bit, model.parameters()))
        del model
        self._shapes: dict[str, torch.Size] = {}
        pair = []
        for _ in range(2):
            with generators_preserved(self.device):
                seed_host(seed)
                pair.append(self())
        _check_twins(*pair)

    def __call__(self) -> nn.Module:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(torch.initial_seed())
        model = widened(self._make_model())
        shapes = {name: weight.shape for name, weight in model.named_parameters() if not nn.parameter.is_lazy(weight)}
        self._shapes = self._shapes or shapes
        if name := first_difference(self._shapes, shapes):
            raise UserError(f"The models from make_model differ in the shape of {name}. Members must have one shape.")
        return model


def _device_of(model: object) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError(f"make_model gave a {type(model).__name__}. It must give a torch.nn.Module.")
    devices = {weight.device for weight in model.parameters()}
    if len(devices) != 1:
        found = f"them on {' and '.join(sorted(map(str, devices)))}" if devices else "none"
        raise UserError(f"A member needs its parameters on one device, and the model from make_model has {found}.")
    return devices.pop()


def _check_twins(first: nn.Module, second: nn.Module) -> None:
    """Check that one seed gives equal and separate models, since trials and `member` build them again."""
    theirs = named_tensors(second)
    for name, tensor in named_tensors(first).items():
        if tensor is theirs.get(name):
            raise UserError(
                f"Every model from make_model has the very same {name}, and members can share nothing. "
                "Build it inside make_model, or take a copy.deepcopy there."
            )
    for name, weight in () if is_lazy(first) else first.named_parameters():
        if not torch.equal(weight, theirs[name]):
            raise UserError(
                f"make_model gave two different {name} for one seed. Let it draw from torch's global generator, and "
                "keep no count of its calls: it is called more than once for a member."
            )
