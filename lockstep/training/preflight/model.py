"""Trying the model: by itself, in a step of the real training, and for outputs of the wrong shape or meaning."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs, collated
from lockstep.core.errors import UserError, is_out_of_memory, some
from lockstep.core.serialization import Unserializable, serialize
from lockstep.core.trees import leaves, leaves_by_path, select
from lockstep.data.custom import token_ids, with_token_ids
from lockstep.data.dataset import DataSet
from lockstep.data.loader import BatchSource
from lockstep.engines.memory import check_room_to_train
from lockstep.engines.sharded.engine import without_saved_weights
from lockstep.engines.step import forward_backward
from lockstep.modules.attributes import ExtraState
from lockstep.modules.calling import Signature, entries
from lockstep.modules.info import ModelInfo, self_contained
from lockstep.modules.modes import in_mode, start_training
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import stored_state_dict
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.coverage import Counted
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.tasks.objective import Objective
from lockstep.tasks.task import Task
from lockstep.training.members import MemberFactory, ModelFactory
from lockstep.training.preflight.loss import check_loss_adds_up, check_stateless, try_loss, try_metric
from lockstep.training.setup import Setup

_TOLERANCE = 1e-4  # of an output's norm: a mixture of experts adds in another order when another input changes
# The nodes of autograd that pass values on as they are.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Alias")


def try_model(setup: Setup, samples: int, notes: list[str]) -> tuple[Setup, ModelFactory, ModelInfo]:
    """A model that fails on its inputs as they are gets float32, if it can take that: NumPy's default is float64."""
    if setup.data.task == "language" and not setup.objective:
        setup.run_trial(partial(try_language_model, setup))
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


class ModelFails(UserError):
    pass


@contextmanager
def as_a_mistake(what: str, inputs: Inputs) -> Iterator[None]:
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


@torch.no_grad()
def check_outputs(setup: Setup, members: MemberFactory, model: nn.Module, samples: int, notes: list[str]) -> None:
    """On the example, which has so many `samples`. The model is left in training mode."""
    models, task, data = members.models, members.settings.task, setup.data
    signature = models.signature(model)
    with as_a_mistake("The model fails in evaluation", models.example):
        is_one_in_evaluation = isinstance(models.outputs(in_mode(model, training=False)), Tensor)
    start_training(model, members.info.frozen)
    with as_a_mistake("The model fails in training", models.example):
        several = models.outputs(model)
    if isinstance(several, Tensor) and is_one_in_evaluation and signature.output is not None:
        raise UserError(f"The model returns one tensor, so model.output={signature.output} picks nothing. Drop it.")
    count = len(several) if isinstance(several, tuple | list) else len(entries(several))
    if count > 1 and signature.output is None:
        choice = signature.choice(several)
        if isinstance(choice, int) and is_one_in_evaluation and setup.trains:
            raise UserError(
                f"The model returns {count} outputs in training, and one in evaluation. Say which of the {count} is "
                "that one, counting from 0: for instance, model.output=0."
            )
        if isinstance(choice, int) and not task.output_shapes and data.digest:  # no shape would betray a wrong guess
            wanted = "its loss" if data.task == "unlabelled" else "the one for the loss"
            raise UserError(f"The model returns {count} outputs. Say which is {wanted}: for instance, model.output=0.")
        if task.output_shapes:
            notes.append(
                f"The model has {count} outputs, of which the loss gets [{choice!r}]. model.output picks another."
            )
    check_shape(data, task, signature.pick(several), samples, "")
    if setup.begins:
        # Outside training, a model need not be able to run with a graph.
        with suppress(RuntimeError), torch.set_grad_enabled(data.binary):
            _check_logits(data.task, models.call(model))
            _check_logits(data.task, models.call(in_mode(model, training=False)))
        if not members.info.mixes_samples and (samples > 1 or not data.source):
            with as_a_mistake("The model fails in evaluation", models.example):
                _check_batch_first(data, models, model)
        start_training(model, members.info.frozen)


def check_shape(data: DataSet, task: Task, outputs: Tensor, samples: int, when: str) -> None:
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


def _check_logits(task: str, scores: Tensor) -> None:
    """A sigmoid shows only in the graph, since a few logits may lie between 0 and 1 by chance."""
    is_sigmoid = task == "binary" and _last_operation(scores) == "Sigmoid"
    if is_sigmoid or (task in ("classification", "language") and _sum_to_one(scores.detach().float())):
        last = "sigmoid" if is_sigmoid else "softmax"
        raise UserError(
            f"The model returns probabilities, and Lockstep scores logits, so it would apply {last} again. Remove the "
            f"model's last {last}, or keep its outputs as they are with task=custom and a loss of your own."
        )


def _check_batch_first(data: DataSet, models: ModelFactory, model: nn.Module) -> None:
    """Refuse a layer that takes the batch for time, which shows in two pairs of samples that share the second."""
    time_first = [name for name, layer in model.named_modules() if getattr(layer, "batch_first", True) is False]
    pairs = [data.examples(data.train, torch.tensor([k, 1]) % data.train.size)[0] for k in (0, 2) if time_first]
    call = partial(models.call, model)
    if pairs and call(pairs[0]).shape[:1] == (2,) and _moves(lambda pair: call(pair)[1], *pairs):
        raise UserError(
            f"A sample's output changes with the other samples of its batch: {time_first[0] or 'the model'} takes "
            "[time, batch], and the inputs are [batch, time]. Give it batch_first=True."
        )


@torch.no_grad()
def try_language_model(setup: Setup) -> None:
    """Whether it has a logit for every id, and whether it can see the token that it predicts.

    This comes before any pass on the real ids, since on a GPU one beyond the embedding would end the process.
    """
    data = setup.data
    inputs, labels = data.train.take(torch.arange(2) % data.train.size)
    ids = token_ids(inputs)
    models = ModelFactory(setup, with_token_ids(inputs, ids.clamp(max=1)))

    def logits(ids: Tensor) -> Tensor:
        return models.call(model, with_token_ids(inputs, ids))

    try:
        model = in_mode(models.for_trial(), training=False)
        shape = logits(ids.clamp(max=1)).shape
    except Exception:  # the next trial meets it again, and tells it
        return
    if len(shape) != 3 or shape[:2] != labels.shape:
        raise UserError(
            f"The model gives {list(shape)} for ids shaped {list(ids.shape)}, and a language model gives logits for "
            f"every position: {[*labels.shape, data.largest_id + 1]}. Try model=gpt."
        )
    if shape[2] <= data.largest_id:
        raise UserError(
            f"The data has the id {data.largest_id:,}, and the model's vocabulary has {shape[2]:,} tokens. "
            "Use the model's own tokenizer, or let its constructor take vocab_size."
        )

    answers = (labels[0, :-1] == ids[0, 1:]).nonzero().flatten()  # positions whose label is the next input
    if not len(answers):
        return
    position = int(answers[len(answers) // 2])
    other = ids.clone()
    other[0, position + 1] = 0 if ids[0, position + 1] else 1
    try:
        sees_answer = _moves(lambda given: logits(given)[0, position], ids, other)
    except IndexError as error:
        raise UserError(f"The data has ids up to {data.largest_id:,}, and the model's embedding has fewer.") from error
    if sees_answer:
        raise UserError(
            "The model sees the token that it is to predict: a position's logits change with the next input, so its "
            "loss would mean nothing. Give its attention a causal mask or, for model=hf, name a decoder."
        )
    reads_its_neighbour = setup.begins and _moves(lambda given: logits(given)[1], ids, other)
    if reads_its_neighbour and not _moves(lambda given: logits(given)[0, position + 2 :], ids, other):
        raise UserError(
            "A token reaches the other samples of its batch, and not its own text: the model takes [time, batch], "
            "and the ids are [batch, time]. Give its layers batch_first=True, or transpose the ids and the logits."
        )


def _last_operation(scores: Tensor) -> str:
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node is not None else ""


def _sum_to_one(rows: Tensor) -> bool:
    return rows.ndim > 1 and rows.shape[-1] > 1 and bool((rows >= 0).all() and (rows.sum(-1) - 1).abs().max() < 1e-5)


def _moves(output: Callable[[Any], Tensor], inputs: Any, other: Any) -> bool:
    """Whether the output for `other` differs from that for `inputs`, by more than it does from call to call."""

    def seeded(given: Any) -> Tensor:
        seed_host(0)
        return output(given).float()

    before, again, after = seeded(inputs), seeded(inputs), seeded(other)
    return bool((after - before).norm() > _TOLERANCE * before.norm() + 10 * (again - before).norm())
