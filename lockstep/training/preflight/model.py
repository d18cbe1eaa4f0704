"""Trying the model: by itself, and in a step of the real training."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs, collated
from lockstep.core.errors import UserError
from lockstep.core.serialization import Unserializable, serialize
from lockstep.core.trees import leaves, select
from lockstep.data.loader import BatchSource
from lockstep.engines.memory import check_room_to_train
from lockstep.engines.sharded.engine import without_saved_weights
from lockstep.engines.step import forward_backward
from lockstep.modules.attributes import ExtraState
from lockstep.modules.calling import Signature
from lockstep.modules.info import ModelInfo, self_contained
from lockstep.modules.modes import in_mode, start_training
from lockstep.modules.tensors import stored_state_dict
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.coverage import Counted
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.tasks.objective import Objective
from lockstep.training.members import MemberFactory, ModelFactory
from lockstep.training.preflight.failures import ModelFails, as_a_mistake
from lockstep.training.preflight.loss import check_loss_adds_up, check_stateless, try_loss, try_metric
from lockstep.training.preflight.outputs import check_language_model, check_outputs, check_shape
from lockstep.training.setup import Setup


def try_model(setup: Setup, samples: int, notes: list[str]) -> tuple[Setup, ModelFactory, ModelInfo]:
    """A model that fails on its inputs as they are gets float32, if it can take that: NumPy's default is float64."""
    if setup.data.task == "language" and not setup.objective:
        setup.run_trial(partial(check_language_model, setup))
    try:
        return _try_in_fp32(setup, samples)
    except ModelFails as failure:
        if setup.data.source:  # whose batches are used as they are
            raise
        converted = replace(setup, data=replace(setup.data, keeps_dtypes=False))
        own, floats = (leaves(each.data.first_inputs(1)) for each in (setup, converted))
        changed = {str(a.dtype).removeprefix("torch.") for a, b in zip(own, floats, strict=True) if a.dtype != b.dtype}
        if not changed or any(values.is_complex() for values in own):
            raise
        try:
            found = _try_in_fp32(converted, samples)
        except ModelFails:
            raise failure from None
        notes.append(
            f"The model cannot take the inputs as {' and '.join(sorted(changed))}, so it gets them as float32."
        )
        return found


def _try_in_fp32(setup: Setup, samples: int) -> tuple[Setup, ModelFactory, ModelInfo]:
    inputs = setup.data.first_inputs(samples)

    def trial() -> tuple[bool, ModelInfo, Signature, tuple[str, ...]]:
        with as_a_mistake("The model fails", inputs):
            models, info = inspect_model(ModelFactory(setup, inputs), samples)
        if not (setup.objective or setup.data.task == "unlabelled"):
            return models.dry_run, info, Signature(), ()
        model = models.for_trial()
        own_call = Signature() if setup.objective else models.signature(model)
        return models.dry_run, info, own_call, _further_numbers(setup, models, model)

    dry_run, info, own_call, names = setup.run_trial(trial)
    if names:
        setup = replace(setup, objective=replace(setup.objective or Objective(function=own_call.outputs), names=names))
    return setup, ModelFactory(setup, inputs, dry_run, info.parameters), info


def _further_numbers(setup: Setup, models: ModelFactory, model: nn.Module) -> tuple[str, ...]:
    """The names of those that the objective returns beside its loss, or a model that computes its own in a dict."""
    if not setup.objective:
        with as_a_mistake("The model fails", models.example):
            result = models.outputs(model)
        is_one_loss = isinstance(result, Mapping) and getattr(result.get("loss"), "ndim", None) == 0
        if not is_one_loss or setup.output not in (None, "loss") or setup.functional or setup.layout:
            return ()
    objective = setup.objective or Objective(function=models.outputs)
    try:
        with as_a_mistake("The objective fails", models.example):
            return objective.further_numbers(model, models.to_trial(models.example))
    except ModelFails as failure:
        if model.training:
            raise
        raise ModelFails(
            f"{failure}\nThe model was in evaluation mode. If it needs the other, call model.train()."
        ) from failure


def inspect_model(models: ModelFactory, samples: int) -> tuple[ModelFactory, ModelInfo]:
    """Make a plain pass on the example. If that creates parameters, every later model gets a dry run."""
    model = models.for_trial()
    if not models.setup.divides_weights:
        check_room_to_train(model, 1)
    names = set(dict(model.named_parameters()))
    info = ModelInfo.of(model, partial(models.call, model), samples)
    if names != set(dict(model.named_parameters())) and not models.dry_run:
        return inspect_model(replace(models, dry_run=True), samples)

    def in_both_modes() -> None:
        models.outputs(in_mode(model, training=False))
        start_training(model, info.frozen)
        models.outputs(model)

    if models.setup.divides_weights:
        info = replace(info, self_contained=self_contained(model, in_both_modes))
    return replace(models, parameters=info.parameters), info


def try_training(
    setup: Setup,
    members: MemberFactory,
    loader: BatchSource,
    batch: tuple[Inputs, Tensor],
    samples: int,
    notes: list[str],
) -> Counted | None:
    """Try the loss, a step on so many `samples` of the first `batch`, and the metric. Return what ran quantised."""
    task = members.settings.task

    if setup.loss:
        try_loss(setup.loss, task, setup.data, collated(*batch)[1], setup.task_is_chosen or not setup.begins)
    counted = _try_step(setup, members, *collated(*select(batch, slice(samples))), notes)
    if task.metric:
        try_metric(task, setup.data, members.models)
    is_split = setup.accumulate > 1 or loader.world.size > 1 or (setup.layout and setup.layout.replicas > 1)
    if is_split and setup.trains and not (setup.split_loss or setup.capture):  # a parity check measures it itself
        check_loss_adds_up(members, loader)
    return counted


def _try_step(
    setup: Setup, members: MemberFactory, inputs: Inputs, targets: Tensor, notes: list[str]
) -> Counted | None:
    """Take a step in the real precision, evaluate and save, on a spare model."""
    models = members.models
    task = members.settings.task
    model = models.for_trial()
    if not setup.objective:
        check_outputs(setup, members, model, len(targets), notes)
    optimizer = members.optimizer(0, model)
    half = members.precision.half
    if setup.begins and half and not half.whole_model and all(w.dtype == torch.float64 for w in model.parameters()):
        raise UserError(
            "The model is in float64, which autocast leaves alone, so nothing would run in 16 bits. "
            "Build it in float32, or use precision=fp32 to keep its own type."
        )
    if setup.trains and not (setup.shard or members.precision.level):
        check_room_to_train(model, 1 + min((len(group.rule.moments) for group in optimizer.groups or ()), default=0))
    network = members.trial_network(model)
    extra_state = ExtraState(model)
    operands = QuantizerInputs(network.new_history().scales, network.probe(0))

    def forward(inputs: Inputs, operands: QuantizerInputs) -> Tensor:
        with without_saved_weights() if setup.divides_weights else nullcontext():
            return network(models.to_trial(inputs), operands).to(setup.device)

    def train() -> Tensor:
        network.zero_grad()
        with torch.enable_grad():
            return forward_backward(network, task, inputs, targets, operands, 1.0, forward).loss

    in_fewer_bits = ", in this precision," if network.precision.half or network.layers else ""
    with as_a_mistake(f"The model or its loss{in_fewer_bits} fails in training", inputs):
        counted = count_flops(network, train)
    if task.user_loss:
        with torch.no_grad():
            outputs = forward(inputs, operands)
            check_stateless(task.user_loss.name, task.user_loss.source, lambda: task.loss(outputs, targets).total)
    if setup.objective and not setup.allow_side_effects:  # whose result may move with the model's own buffers
        check_stateless("The objective", setup.objective.function, lambda: len(forward(inputs, operands)), False)
    if optimizer.groups is None and not setup.divides_weights:
        with as_a_mistake(f"{type(optimizer.optimizer).__name__} fails", inputs):
            optimizer.step(1.0, train if optimizer.needs_closure else None)
            optimizer.evaluation_weights()
    for size in {len(targets)} if setup.data.source else _eval_sizes(setup):
        held_out = setup.data.first_inputs(size)
        with as_a_mistake("The model fails in evaluation", held_out), network.evaluating():
            check_shape(setup.data, task, forward(held_out, operands), size, " in evaluation")
    try:
        dtypes = [tensor.new_zeros(1) for tensor in stored_state_dict(model).values()]
        serialize([dtypes, extra_state.read(), optimizer.state() if optimizer.groups is None else {}])
    except (Unserializable, KeyError, ValueError) as error:  # safetensors raises the last two for a dtype
        raise UserError(
            f"No checkpoint could hold the {error} in the state of the model or its optimizer. "
            "Keep tensors, numbers and text there, in lists and dicts."
        ) from error
    return counted


def _eval_sizes(setup: Setup) -> set[int]:
    """The batch sizes to try evaluation on. Two samples stand for any number above one."""
    size = setup.eval_batch_size
    resamples = setup.sampling in ("bootstrap", "kfold")
    splits = [split for name, split in setup.data.splits.items() if resamples or name != "train"]
    return {min(2, count) for split in splits for count in (min(size, split.size), split.size % size or size)}


def count_flops(network: PrecisionWrapper, train: Callable[[], object]) -> Counted | None:
    if not network.sites:
        train()
        return None
    with network.context.counting(network.model) as counted:
        train()
    return counted
