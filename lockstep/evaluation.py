"""Scoring the members of an engine, in groups that each vote as one ensemble."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engines.engine import Engine
from lockstep.objective import Classification, Scores


class EvalBatch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    unseen: Tensor | None = None  # [members, samples]: who never trained on a sample, if these are training samples


EvalSplit = Callable[[], Iterable[EvalBatch]]


def evaluate(
    engine: Engine, objective: Classification, split: EvalSplit, groups: Sequence[slice], voting: Tensor
) -> list[Scores]:
    """The scores of each group of members. Only those marked in `voting` count."""
    tallies = [objective.tally(group.stop - group.start) for group in groups]
    for batch in split():
        logits, labels = engine.predict(batch.inputs).cpu(), batch.labels.cpu()
        counted = voting[:, None] & (
            torch.ones_like(labels, dtype=torch.bool) if batch.unseen is None else batch.unseen
        )
        for tally, group in zip(tallies, groups, strict=True):
            tally.add(logits[group], labels, counted[group])
    return [tally.scores() for tally in tallies]
