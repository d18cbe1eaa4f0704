"""Trying a model before it trains, so that nothing fails after the last step.

Each trial uses up a model of its own. It may refuse and estimate. It never decides what a step computes.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.containers import copied
from lockstep.core.errors import UserError, is_out_of_memory, some
from lockstep.core.serialization import Unserializable, serialize
from lockstep.core.trees import leaves, leaves_by_path
from lockstep.data.dataset import DataSet
from lockstep.engines.memory import check_room_to_train
from lockstep.engines.sharded.saved_weights import without_saved_weights
from lockstep.engines.step import forward_backward
from lockstep.modules.attributes import ExtraState
from lockstep.modules.calling import Signature, entries
from lockstep.modules.info import ModelInfo
from lockstep.modules.modes import start_training
from lockstep.modules.self_contained import self_contained
from lockstep.modules.tensors import stored_state_dict
from lockstep.precision.coverage import Counted
from lockstep.precision.network import Network
from lockstep.precision.tape import Operands
from lockstep.tasks.objective import Objective
from lockstep.tasks.task import Task
from lockstep.training.loss_trial import check_stateless
from lockstep.training.members import MemberFactory, ModelFactory
from lockstep.training.output_trial import check_batch_first, check_logits
from lockstep.training.setup import Setup


class ModelFails(UserError):
    pass


def first_samples(data: DataSet, count: int) -> Inputs:
    return data.examples(data.train, torch.arange(count) % data.train.size)[0]


@contextmanager
def _as_a_mistake(what: str, inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the model's own code may raise anything
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        if "more than 1 value per channel" in str(error):
            raise UserError(
                "BatchNorm cannot normalise one sample, and the data leaves a micro-batch of one. "
                "Add train.drop_last=true, or change train.batch_size or train.accumulate; in evaluation, "
                "train.eval_batch_size."
            ) from error
        in_16_bits = "precision" not in what and ("BFloat16" in str(error) or "Half" in str(error))
        hint = "\nIf it needs its own 16-bit weights, add train.fp32_weights=false." if in_16_bits else ""
        raise ModelFails(f"{what} on {_described(inputs)}: {error}{hint}") from error


def _described(inputs: Inputs) -> str:
    parts = []
    for path, values in leaves_by_path(inputs).items():
        if isinstance(values, Tensor):
            name = ".".join(map(str, path)) or "inputs"
            parts.append(f"{name} of {str(values.dtype).removeprefix('torch.')} shaped {list(values.shape)}")
    return some(parts) or f"a {type(inputs).__name__}"


def try_model(setup: Setup, samples: int, notes: list[str]) -> tuple[Setup, ModelFactory, ModelInfo]:
    """A model that fails on its inputs as they are gets float32, if it can take that: NumPy's default is float64."""
    try:
        return _try_in_fp32(setup, samples)
    except ModelFails as failure:
        if setup.data.source:  # whose batches are used as they are
            raise
        converted = replace(setup, data=replace(setup.data, keeps_dtypes=False))
        own, floats = (leaves(first_samples(each.data, 1)) for each in (setup, converted))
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
    inputs = first_samples(setup.data, samples)

    def trial() -> tuple[bool, ModelInfo]:
        with _as_a_mistake("The model fails", inputs):
            models, info = inspect_model(ModelFactory(setup, inputs), samples)
        return models.dry_run, info

    dry_run, info = setup.run_trial(trial)
    models = ModelFactory(setup, inputs, dry_run, info.parameters)
    if setup.objective or setup.data.task == "unlabelled":
        names = setup.run_trial(partial(_further_numbers, setup, models))
        if names:
            setup = replace(setup, objective=replace(_as_objective(setup), names=names))
    return setup, replace(models, setup=setup), info


def _as_objective(setup: Setup) -> Objective:
    """The user's, or else the model's own call."""

    def own_call(model: nn.Module, batch: Inputs) -> Any:
        return Signature.of(model, batch).outputs(model, batch)

    return setup.objective or Objective(function=own_call)


def _further_numbers(setup: Setup, models: ModelFactory) -> tuple[str, ...]:
    """The names of those that the objective returns beside its loss, or a model that computes its own in a dict."""
    model = models.for_trial()
    example = models.to_trial(models.example)
    if not setup.objective:
        with _as_a_mistake("The model fails", example):
            result = _as_objective(setup).function(model, copied(example))
        is_one_loss = isinstance(result, Mapping) and getattr(result.get("loss"), "ndim", None) == 0
        if not is_one_loss or setup.output not in (None, "loss") or setup.functional or setup.layout:
            return ()
    try:
        with _as_a_mistake("The objective fails", example):
            return _as_objective(setup).naming(model, example).names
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
    example = models.to_trial(models.example)
    signature = models.signature(model)
    info = ModelInfo.of(model, example, samples, signature)
    if names != set(dict(model.named_parameters())) and not models.dry_run:
        return inspect_model(replace(models, dry_run=True), samples)

    def in_both_modes() -> None:
        signature.outputs(model.eval(), copied(example))
        start_training(model, info.frozen)
        signature.outputs(model, copied(example))

    if models.setup.divides_weights:
        info = replace(info, self_contained=self_contained(model, in_both_modes))
    return replace(models, parameters=info.parameters), info


def try_training(
    setup: Setup,
    members: MemberFactory,
    inputs: Inputs,
    targets: Tensor,
    eval_sizes: Collection[int],
    notes: list[str],
) -> Counted | None:
    """Take a step in the real precision, evaluate and save, on a spare model. Return what ran quantised."""
    models = members.models
    task = members.settings.task
    model = models.for_trial()
    if not setup.objective:
        _check_outputs(setup, models, members.info, task, model, len(targets), notes)
    optimizer = members.optimizer(0, model)
    if setup.begins:
        _check_precision_applies(members, model)
    if setup.trains and not (setup.shard or members.precision.level):
        check_room_to_train(model, 1 + min((len(group.rule.moments) for group in optimizer.groups or ()), default=0))
    network = members.trial_network(model)
    extra_state = ExtraState(model)
    operands = Operands(network.new_history().scales, network.probe(0))

    def forward(inputs: Inputs, operands: Operands) -> Tensor:
        with without_saved_weights() if setup.divides_weights else nullcontext():
            return network(models.to_trial(inputs), operands).to(setup.device)

    def train() -> Tensor:
        network.zero_grad()
        with torch.enable_grad():
            return forward_backward(network, task, inputs, targets, operands, 1.0, forward).loss

    in_fewer_bits = ", in this precision," if network.precision.half or network.layers else ""
    with _as_a_mistake(f"The model or its loss{in_fewer_bits} fails in training", inputs):
        counted = count_flops(network, train)
    if task.user_loss:
        with torch.no_grad():
            outputs = forward(inputs, operands)
            check_stateless(task.user_loss.name, task.user_loss.source, lambda: task.loss(outputs, targets).total)
    if setup.objective:  # whose result may move with the model's own buffers
        check_stateless("The objective", setup.objective.function, lambda: 0 * len(forward(inputs, operands)))
    if optimizer.groups is None and not setup.divides_weights:
        with _as_a_mistake(f"{type(optimizer.optimizer).__name__} fails", inputs):
            optimizer.step(1.0, train if optimizer.needs_closure else None)
            optimizer.evaluation_weights()
    for size in eval_sizes:
        held_out = first_samples(setup.data, size)
        with _as_a_mistake("The model fails in evaluation", held_out), network.evaluating():
            _check_shape(setup.data, task, forward(held_out, operands), size, " in evaluation")
    try:
        dtypes = [tensor.new_zeros(1) for tensor in stored_state_dict(model).values()]
        serialize([dtypes, extra_state.read(), optimizer.state() if optimizer.groups is None else {}])
    except (Unserializable, KeyError, ValueError) as error:  # safetensors raises the last two for a dtype
        raise UserError(
            f"No checkpoint could hold the {error} in the state of the model or its optimizer. "
            "Keep tensors, numbers and text there, in lists and dicts."
        ) from error
    return counted


def _check_precision_applies(members: MemberFactory, model: nn.Module) -> None:
    half = members.precision.half
    if half and not half.whole_model and all(weight.dtype == torch.float64 for weight in model.parameters()):
        raise UserError(
            "The model is in float64, which autocast leaves alone, so nothing would run in 16 bits. "
            "Build it in float32, or use precision=fp32 to keep its own type."
        )


def count_flops(network: Network, train: Callable[[], object]) -> Counted | None:
    if not network.layers:
        train()
        return None
    with network.tape.counting(network.model) as counted:
        train()
    return counted


@torch.no_grad()
def _check_outputs(
    setup: Setup, models: ModelFactory, info: ModelInfo, task: Task, model: nn.Module, samples: int, notes: list[str]
) -> None:
    signature = models.signature(model)
    inputs = models.to_trial(models.example)
    outputs: dict[str, Any] = {}
    for mode in ("evaluation", "training"):
        start_training(model, info.frozen)
        if mode == "evaluation":
            model.eval()
        with _as_a_mistake(f"The model fails in {mode}", inputs):
            outputs[mode] = signature.outputs(model, copied(inputs))
    several = outputs["training"]
    if isinstance(several, Tensor) and isinstance(outputs["evaluation"], Tensor) and signature.output is not None:
        raise UserError(f"The model returns one tensor, so model.output={signature.output} picks nothing. Drop it.")
    count = len(several) if isinstance(several, tuple | list) else len(entries(several))
    if count > 1 and signature.output is None:
        choice = signature.choice(several)
        if isinstance(choice, int) and isinstance(outputs["evaluation"], Tensor) and setup.trains:
            raise UserError(
                f"The model returns {count} outputs in training, and one in evaluation. Say which of the {count} is "
                "that one, counting from 0: for instance, model.output=0."
            )
        data = setup.data
        if isinstance(choice, int) and not task.output_shapes and data.digest:  # no shape would betray a wrong guess
            wanted = "its loss" if data.task == "unlabelled" else "the one for the loss"
            raise UserError(f"The model returns {count} outputs. Say which is {wanted}: for instance, model.output=0.")
        if task.output_shapes:
            notes.append(
                f"The model has {count} outputs, of which the loss gets [{choice!r}]. model.output picks another."
            )
    scores = signature.pick(several)
    _check_shape(setup.data, task, scores, samples, "")
    if setup.begins:

        def call(given: Inputs) -> Tensor:
            return signature.call(model, copied(models.to_trial(given)))

        # Outside training, a model need not be able to run with a graph.
        with suppress(RuntimeError), torch.set_grad_enabled(setup.data.binary):
            check_logits(setup.data.task, call(inputs))
            model.eval()
            check_logits(setup.data.task, call(inputs))
        with _as_a_mistake("The model fails in evaluation", inputs):
            if not info.mixes_samples and (samples > 1 or not setup.data.source):
                rows = (torch.tensor(pair) % setup.data.train.size for pair in ([0, 1], [2, 1]))
                check_batch_first(model, call, [setup.data.examples(setup.data.train, each)[0] for each in rows])
        start_training(model, info.frozen)


def _check_shape(data: DataSet, task: Task, outputs: Tensor, samples: int, when: str) -> None:
    allowed = [(samples, *shape) for shape in task.output_shapes]
    if samples == 1 and () in task.output_shapes:
        allowed.append(())  # what `squeeze()` leaves of one sample
    if allowed and outputs.shape not in allowed:
        meanings = {"classification": "a score for each class", "binary": "one logit", "regression": "the value"}
        binary = data.task == "classification" and len(data.classes) == 2 and outputs.numel() == samples
        raise UserError(
            f"The model gives {list(outputs.shape)} for {samples} sample{'s' * (samples > 1)}{when}, and the data "
            f"needs {list(allowed[0])}: {meanings[data.task]}. "
            + ("For one logit, add task=binary." if binary else "Let its constructor take num_classes.")
        )
    if data.task == "unlabelled" and data.digest and outputs.ndim > 1:
        raise UserError(
            f"The Dataset gives no labels, so the model must return its loss, and it returns {list(outputs.shape)}. "
            "Put the label last in a tuple, or under the key 'label' of a dict."
        )
