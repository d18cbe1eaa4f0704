"""Trying a user's loss and metric: whether they fit the labels, and whether the loss adds up from a batch's parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import IGNORED, Inputs, all_micro_batches, collated
from lockstep.core.errors import UserError
from lockstep.core.trees import select, tree_map
from lockstep.data.dataset import DataSet
from lockstep.data.loader import BatchSource
from lockstep.engines.stack.constants import has_moved_on, snapshot
from lockstep.modules.modes import in_mode
from lockstep.modules.spec import seed_host
from lockstep.tasks.objective import OwnLoss
from lockstep.tasks.task import BUILT_IN, Loss, Task, UserLoss
from lockstep.training.members import MemberFactory, ModelFactory

_TOLERANCE = 1e-4
_BATCHES_TRIED = 8  # in which a loss is tried whole and in parts
_DRAWS, _STANDARD_ERRORS = 32, 6  # for a loss that draws noise in evaluation too, as a VAE's does
_RETURN_A_PAIR = "If it is a sum or a weighted mean, let it return the pair (sum, count). Or use"


def in_parts(task: Task, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """The loss of a batch, as an engine adds it up from micro-batches."""
    samples = sum(map(len, targets))
    parts = [
        (task.loss(scores, labels), len(labels) / samples) for scores, labels in zip(outputs, targets, strict=True)
    ]
    total = torch.stack([part.total * share for part, share in parts]).sum()
    return Loss(total, sum(part.counted * share for part, share in parts)).mean()


def random_outputs(shape: Sequence[int], targets: Tensor) -> Tensor:
    """Between 0 and 1 where nothing is known of them, since some losses take probabilities only."""
    return torch.rand(len(targets), *shape, generator=torch.Generator().manual_seed(0)).to(targets.device)


def try_loss(loss: UserLoss, task: Task, data: DataSet, targets: Tensor, chosen: bool) -> None:
    if not task.output_shapes:
        return
    outputs = 4 * random_outputs(task.output_shapes[0], targets) - 2
    given = "class numbers" if not targets.is_floating_point() else f"floats shaped [batch, {outputs.shape[1]}]"
    two_valued = data.train.labels.unique().numel() <= 2
    hint = " For one logit and two classes, add task=binary." if two_valued and not data.binary else ""
    try:
        value = task.loss(outputs, targets).mean()
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if type(loss.source) is nn.BCELoss:
            hint = " It takes probabilities. Let the model give logits, and use task=binary without a loss of your own."
        raise UserError(f"{loss.name} fails on raw scores and targets that are {given}: {error}{hint}") from error
    if data.task != "regression" or chosen or torch.isclose(task.loss(outputs + 1, targets + 1).mean(), value, 1e-3):
        return
    raise UserError(
        f"Labels that are floats are standardised, and {loss.name} depends on more than the error, so that changes "
        "what it means. Add task=binary for labels of 0 and 1, task=custom to leave the labels as they are, or "
        "task=regression if you mean it."
    )


def check_stateless(name: str, function: Any, call: Callable[[], Tensor | float], by_result: bool = True) -> None:
    """Members and trials share one loss, and no checkpoint holds it. A record of the last call does no harm.

    Where a state cannot be told `by_result`, every variable that the function can reach is watched.
    """
    results: list[dict[str, Any]] = []
    reached = []
    for _ in range(2):
        seed_host(0)
        value = call()
        reached.append(None if by_result else snapshot(function))
        held = dict(getattr(function, "__dict__", {}))
        held |= dict(function.named_buffers()) if isinstance(function, nn.Module) else {}
        numbers = {key: each for key, each in held.items() if isinstance(each, Tensor | int | float)}
        results.append(tree_map(lambda each: torch.as_tensor(each).detach().nan_to_num(), numbers | {"result": value}))
    changed = [f"its {key}" for key, then in results[0].items() if not torch.equal(then, results[1][key])]
    if changed or has_moved_on(*reached):
        raise UserError(
            f"{name} keeps a state: {changed[0] if changed else 'a variable'} changes from call to call, and no "
            "checkpoint would hold that. Move the state into the model"
            + ("." if by_result else " or, if no result depends on it, add train.allow_side_effects=true.")
        )


@torch.no_grad()
def try_metric(task: Task, data: DataSet, models: ModelFactory) -> None:
    """Call the metric on random answers, with the labels of the split that chooses the best weights."""
    assert task.metric
    name, split = ("validation", data.val) if data.val else ("test", data.test)
    labels = split.labels.cpu()
    if data.classes:
        labels = labels[labels != IGNORED]
    if task.metric is BUILT_IN["auc"] and len(labels.unique()) < 2:
        raise UserError(f"The {name} split has only one class, and so no AUC. Hold out more, or use metric=loss.")
    if data.target:
        outputs = labels.flip(0)  # values that the target can have
    else:
        shape = (
            task.output_shapes[0]
            if data.classes
            else models.call(in_mode(models.for_trial(), training=False)).shape[1:]
        )
        outputs = random_outputs(shape, labels)
    answers, targets = task.answers(task.read_out(outputs[None]), labels)
    task.metric(answers[0], targets)


def check_loss_adds_up(members: MemberFactory, loader: BatchSource) -> None:
    """Refuse a loss that gives another update from micro-batches or ranks than from the whole batch."""
    models, data = members.models, loader.data
    task, most = members.settings.task, members.settings.micro_batch
    if task.user_loss and not data.source:
        with torch.no_grad():
            shape = models.call(in_mode(models.for_trial(), training=False), data.first_inputs(2)).shape[1:]

        def parts(total: int) -> list[slice]:
            if models.setup.layout:
                return [slice(start, start + most) for start in range(0, total, most)]
            return list(all_micro_batches(total, most, loader.world.size).values())

        each = [loader.batch(step + 1).member(0)[1] for step in range(min(_BATCHES_TRIED, loader.steps_per_epoch))]
        error = max(_gradient_error(task, shape, targets, parts(len(targets))) for targets in each)
        name, fix = task.user_loss.name, _RETURN_A_PAIR
    elif data.source or isinstance(task, OwnLoss):
        error = _value_error(task, models, *select(loader.batch(1).member(0), slice(max(most, 4))))
        name, fix = "The model's own loss", "Use"
        if data.whole_batches:
            name, fix = "The objective", _RETURN_A_PAIR
        elif data.source:
            name, fix = "The loss", "Each part is collated by itself, so let the model ignore any padding. Or use"
    else:
        return
    if error > _TOLERANCE:
        raise UserError(
            f"{name} cannot be split: from micro-batches or ranks it is up to {error:.1%} off what the whole "
            f"batch gives. {fix} train.accumulate=1 in one process. If you mean a loss for each part, add "
            "train.split_loss=true."
        )


def _gradient_error(task: Task, shape: Sequence[int], targets: Tensor, parts: Sequence[slice]) -> float:
    """The relative error of the loss's gradient from these parts, against that from the whole batch."""
    outputs = random_outputs(shape, targets).requires_grad_()
    cut = in_parts(task, [outputs[part] for part in parts], [targets[part] for part in parts])
    (ours,), (whole,) = (torch.autograd.grad(loss, outputs) for loss in (cut, task.loss(outputs, targets).mean()))
    return ((ours - whole).norm() / whole.norm()).nan_to_num(0).item()  # no gradient, or no finite one, shows nothing


@torch.no_grad()
def _value_error(task: Task, models: ModelFactory, inputs: Inputs, targets: Tensor) -> float:
    """The error of the loss of some samples in two parts, against that of all at once, beyond what noise explains."""
    if len(targets) < 2:
        return 0.0
    model = in_mode(models.for_trial(), training=False)
    halves = [slice(len(targets) // 2), slice(len(targets) // 2, None)]

    def passed(samples: slice) -> tuple[Tensor, Tensor]:
        own, labels = collated(*select((inputs, targets), samples))
        return models.call(model, own), models.to_trial(labels)

    def drawn(parts: list[slice], count: int) -> Tensor:
        return torch.stack([in_parts(task, *zip(*map(passed, parts), strict=True)) for _ in range(count)])

    draws = 1 if torch.equal(*drawn([slice(None)], 2)) else _DRAWS
    whole, cut = drawn([slice(None)], draws), drawn(halves, draws)
    noise = _STANDARD_ERRORS * ((whole.var(correction=0) + cut.var(correction=0)) / draws).sqrt()
    outputs, labels = passed(slice(None))
    size = task.loss(outputs.abs(), labels).mean()
    return (((cut - whole).mean().abs() - noise) / size.abs()).nan_to_num(0).item()
