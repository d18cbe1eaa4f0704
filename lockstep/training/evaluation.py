"""Scoring the members of an engine, in groups that each vote as one ensemble."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from lockstep.core.batch import EvalSplit
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Predict, finish_predicting
from lockstep.modules.spec import seed_host
from lockstep.tasks.task import Scores, Task
from lockstep.training.samples import EvalSamples


def evaluate(
    predict: Predict,
    task: Task,
    split: EvalSplit,
    groups: Sequence[slice],
    voting: Tensor,
    world: World = ALONE,
    samples: EvalSamples | None = None,
) -> list[Scores]:
    """The scores of each group of members. Only those marked in `voting` count. `samples` sees each batch."""
    accumulators = [task.accumulator(group.stop - group.start) for group in groups]
    kept = []  # for a metric that needs the whole split
    for number, batch in enumerate(split()):
        _seed(number * world.size + world.rank, batch.labels.device)
        outputs = task.for_metrics(predict(batch.inputs), batch.labels).cpu()
        labels = batch.labels.cpu()
        counted = voting[:, None] & (
            torch.ones(len(labels), dtype=torch.bool) if batch.unseen is None else batch.unseen
        )
        for accumulator, group in zip(accumulators, groups, strict=True):
            accumulator.add(outputs[group], labels, counted[group])
        if task.metric:
            kept.append((outputs, labels, counted))
        if samples:
            samples.add(batch.inputs if batch.keys is None else batch.keys, labels, outputs)
    finish_predicting(predict)
    totals = iter(world.sum_all([total for accumulator in accumulators for total in accumulator.totals.values()]))
    for accumulator in accumulators:
        accumulator.totals = {name: next(totals) for name in accumulator.totals}
    scores = [accumulator.scores() for accumulator in accumulators]
    by_rank = world.gather(kept) if task.metric else []
    batches = [batch for turn in zip_longest(*by_rank) for batch in turn if batch]  # in the split's order
    if task.metric and batches:
        outputs, labels, counted = (
            torch.cat(parts, axis) for parts, axis in zip(zip(*batches, strict=True), (1, 0, 1), strict=True)
        )
        for of, group in zip(scores, groups, strict=True):
            vote, each = task.metric.of_members(*task.answers(outputs[group], labels), counted[group])
            of.vote[task.metric.name] = vote
            of.members[task.metric.name] = each
    return scores


def _seed(batch: int, device: torch.device) -> None:
    """A model that draws noise in evaluation gets the same whenever, and on whichever rank, it meets this batch."""
    seed_host(batch)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(batch)
