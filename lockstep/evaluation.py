"""Scoring the members of an engine, in groups that each vote as one ensemble."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engines.engine import Predict
from lockstep.objectives.objective import Objective, Scores
from lockstep.runs.exhibits import Exhibits
from lockstep.world import ALONE, World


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
    exhibits: Exhibits | None = None,
) -> list[Scores]:
    """The scores of each group of members. Only those marked in `voting` count. `exhibits` sees each batch."""
    tallies = [objective.tally(group.stop - group.start) for group in groups]
    for batch in split():
        outputs, labels = predict(batch.inputs).cpu(), batch.labels.cpu()
        counted = voting[:, None] & (
            torch.ones_like(labels, dtype=torch.bool) if batch.unseen is None else batch.unseen
        )
        for tally, group in zip(tallies, groups, strict=True):
            tally.add(outputs[group], labels, counted[group])
        if exhibits:
            exhibits.add(batch.inputs, labels, outputs)
    totals = iter(world.sum_all([total for tally in tallies for total in tally.totals.values()]))
    for tally in tallies:
        tally.totals = {name: next(totals) for name in tally.totals}
    return [tally.scores() for tally in tallies]
