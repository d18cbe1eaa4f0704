"""Checking a model's outputs: their number and shape, that they are logits, and which inputs they depend on."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.data.custom import token_ids, with_token_ids
from lockstep.data.dataset import DataSet
from lockstep.modules.calling import entries
from lockstep.modules.modes import in_mode, start_training
from lockstep.modules.spec import seed_host
from lockstep.tasks.task import Task
from lockstep.training.members import MemberFactory, ModelFactory
from lockstep.training.preflight.failures import as_a_mistake
from lockstep.training.setup import Setup

_TOLERANCE = 1e-4  # of an output's norm: a mixture of experts adds in another order when another input changes
# The nodes of autograd that pass values on as they are.
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Alias")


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
def check_language_model(setup: Setup) -> None:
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
