"""Scoring the members of an engine, in groups that each vote as one ensemble."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Predict
from lockstep.tasks.task import Objective, Scores
from lockstep.training.samples import EvalSamples


class EvalBatch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    unseen: Tensor | None = None  # [members, samples]: who never trained on a sample, if these are training samples


# This rank's batches. They are dealt out whole, so that no score depends on the number of ranks.
EvalSplit = Callable[[], Iterable[EvalBatch]]


def evaluate(
    predict: Predict,
    objective: Objective,
    split: EvalSplit,
    groups: Sequence[slice],
    voting: Tensor,
    world: World = ALONE,
    exhibits: EvalSamples | None = None,
) -> list[Scores]:
    """The scores of each group of members. Only those marked in `voting` count. `exhibits` sees each batch."""
    accumulators = [objective.accumulator(group.stop - group.start) for group in groups]
    for batch in split():
        outputs, labels = predict(batch.inputs).cpu(), batch.labels.cpu()
        counted = voting[:, None] & (
            torch.ones_like(labels, dtype=torch.bool) if batch.unseen is None else batch.unseen
        )
        for accumulator, group in zip(accumulators, groups, strict=True):
            accumulator.add(outputs[group], labels, counted[group])
        if exhibits:
            exhibits.add(batch.inputs, labels, outputs)
    totals = iter(world.sum_all([total for accumulator in accumulators for total in accumulator.totals.values()]))
    for accumulator in accumulators:
        accumulator.totals = {name: next(totals) for name in accumulator.totals}
    return [accumulator.scores() for accumulator in accumulators]
