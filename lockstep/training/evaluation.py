"""Scoring the members of an engine, in groups that each vote as one ensemble.

On the way, the test split gives what a run's page shows of it, in exhibits.safetensors:

confusion                [pairs, 3]: true class, predicted class and count, of the pairs that occur
calibration              [bins, 3]: count, summed confidence and hits
sample/*, worst/*        `label`, `prediction`, `confidence` and `inputs`, of a fair sample and of the worst mistakes
boundary/*               `probabilities` [y, x, classes] and `disagreement` [y, x] over `extent` [2, 2]
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import EvalSplit, Inputs
from lockstep.core.trees import leaves, select
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Predict, finish_predicting
from lockstep.modules.noise import seed_all
from lockstep.tasks.classification import CALIBRATION_BINS, disagreement
from lockstep.tasks.task import Scores, Task

_IMAGES, _POINTS = 16, 600  # in a sample
_THUMBNAIL = 64  # pixels
_GRID_OUTPUTS, _COARSEST, _FINEST = 1_000_000, 32, 160  # the boundary's budget, and the bounds of its grid's side
_PRIME = 2**31 - 1


class EvalSamples:
    """Collects what the pages show, for all runs of an engine, however samples fall to batches and ranks."""

    def __init__(self, voting: Tensor, classes: int) -> None:
        """`voting` [runs, members] marks the members that count. No classes is a regression."""
        self._voting = voting
        self._classes = classes
        self._pairs = self._counts = torch.zeros(0, dtype=torch.int64)  # a sparse [runs, classes, classes]
        self._calibration = torch.zeros(len(voting), CALIBRATION_BINS, 3, dtype=torch.float64)
        self._picks: dict[str, dict[str, Tensor]] = {}  # each run's samples of the highest `priority`
        self._batch_size = 0
        self._device = torch.device("cpu")

    def add(self, batch: Inputs, labels: Tensor, outputs: Tensor) -> None:
        """`outputs` are shaped [members, samples, outputs]. They and the labels are on the CPU."""
        runs = len(self._voting)
        inputs = leaves(batch)[0]
        plain = isinstance(batch, Tensor) and batch.dtype == torch.float32  # for which a grid of points can stand in
        self._batch_size = max(self._batch_size, len(labels))
        self._device = inputs.device
        lots = _lots(inputs).expand(runs, -1)
        if not self._classes:
            voting = self._voting[..., None]
            mean = outputs.reshape(*self._voting.shape, -1).where(voting, 0).sum(1) / voting.sum(1)
            self._pick("sample", lots, {"label": labels.reshape(1, -1).expand_as(mean), "prediction": mean})
            return

        log_p = self._vote(outputs)
        labels = labels.expand(runs, -1)
        confidence, choices = log_p.exp().nan_to_num().max(-1)
        hits = choices == labels
        pairs = (torch.arange(runs)[:, None] * self._classes + labels) * self._classes + choices
        self._count(pairs.flatten(), torch.ones_like(pairs).flatten())
        bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        sums = torch.stack([torch.ones_like(confidence), confidence, hits], -1)
        self._calibration.scatter_add_(1, bins[..., None].expand_as(sums), sums)

        verdicts = {"label": labels, "prediction": choices, "confidence": confidence.float()}
        if plain and inputs.shape[1:] == (2,):
            self._pick("sample", lots, verdicts | {"inputs": inputs.float().cpu().expand(runs, -1, -1)})
        elif inputs.ndim == 4 and inputs.is_floating_point() and len(leaves(batch)) == 1:
            losses = -log_p.take_along_dim(labels[..., None], -1)[..., 0]
            verdicts["inputs"] = _thumbnails(inputs).expand(runs, -1, -1, -1, -1)
            self._pick("sample", lots, verdicts)
            self._pick("worst", losses.where(~hits, -math.inf), verdicts)

    def merge(self, other: Self) -> None:
        self._count(other._pairs, other._counts)
        self._calibration += other._calibration
        self._batch_size = max(self._batch_size, other._batch_size)
        for name, picks in other._picks.items():
            self._pick(name, picks["priority"], picks)

    def tensors(self, predict: Callable[[Tensor], Tensor]) -> list[dict[str, Tensor]]:
        """Each run's file. `predict` gives all members' outputs for some inputs."""
        boundary = self._boundary(predict)
        runs, true, predicted = torch.unravel_index(self._pairs, (len(self._voting), *[self._classes or 1] * 2))
        sizes = runs.bincount(minlength=len(self._voting)).tolist()
        files = []
        for run, confusion in enumerate(torch.stack([true, predicted, self._counts], 1).split(sizes)):
            file: dict[str, Tensor] = {}
            for name, picks in self._picks.items():
                is_real = picks["priority"][run] > -math.inf
                file |= {f"{name}/{key}": t[run, is_real] for key, t in picks.items() if key != "priority"}
            if self._classes:
                file |= {"confusion": confusion, "calibration": self._calibration[run]}
            files.append(file | {f"boundary/{key}": tensor[run] for key, tensor in boundary.items()})
        return files

    def _vote(self, logits: Tensor) -> Tensor:
        """The log of the members' mean probabilities, [runs, samples, classes]."""
        voting = self._voting[..., None, None]
        log_p = logits.log_softmax(-1).unflatten(0, self._voting.shape).where(voting, -math.inf)
        return log_p.logsumexp(1).double() - voting.sum(1).double().log()

    def _disagreement(self, logits: Tensor) -> Tensor:
        choices = logits.max(-1).indices.unflatten(0, self._voting.shape)
        return disagreement(choices, self._classes, self._voting[..., None]).float()

    def _count(self, pairs: Tensor, counts: Tensor) -> None:
        self._pairs, places = torch.cat([self._pairs, pairs]).unique(return_inverse=True)
        self._counts = torch.zeros_like(self._pairs).index_add_(0, places, torch.cat([self._counts, counts]))

    def _pick(self, name: str, priority: Tensor, fields: dict[str, Tensor]) -> None:
        """Tensors are shaped [runs, samples, ...]."""
        room = _IMAGES if "inputs" in fields and fields["inputs"].ndim > 3 else _POINTS

        def highest(picks: dict[str, Tensor]) -> dict[str, Tensor]:
            order = picks["priority"].argsort(dim=1, descending=True, stable=True)[:, :room]
            return select(picks, (torch.arange(len(order))[:, None], order))

        new = highest(fields | {"priority": priority})
        old = self._picks.get(name)
        self._picks[name] = highest({key: torch.cat([old[key], new[key]], 1) for key in new}) if old else new

    def _boundary(self, predict: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        points = self._picks.get("sample", {}).get("inputs")
        if points is None or points.ndim != 3:
            return {}
        low, high = points[0].aminmax(dim=0)
        margin = (0.12 * (high - low)).where(high > low, 1)
        extent = torch.stack([low - margin, high + margin], 1)
        side = min(max(math.isqrt(_GRID_OUTPUTS // (self._voting.numel() * self._classes)), _COARSEST), _FINEST)
        axes = [torch.linspace(start, end, side) for start, end in extent.tolist()]
        grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1).flatten(0, 1)
        batch_size = max(self._batch_size, side)  # a test split of three samples must not mean thousands of passes
        outputs = (predict(inputs.to(self._device)).cpu() for inputs in grid.split(batch_size))
        parts = [(self._vote(logits).exp(), self._disagreement(logits)) for logits in outputs]
        probabilities, disagreement = (torch.cat(t, 1).unflatten(1, (side, side)) for t in zip(*parts, strict=True))
        maps = {"probabilities": probabilities.half(), "extent": extent.expand(len(self._voting), 2, 2)}
        return maps | {"disagreement": disagreement.half()} if self._voting.shape[1] > 1 else maps


def _lots(inputs: Tensor) -> Tensor:
    """A hash of each sample's values. The first samples of a split would often be of one class."""
    values = inputs.reshape(len(inputs), -1)
    bits = values[:, :: 1 + values.shape[1] // 256].real.float().cpu().contiguous().view(torch.int32).long()
    lots = (bits * torch.arange(1, bits.shape[1] + 1) ** 2).sum(1) % _PRIME
    for _ in range(2):
        lots = (lots.square() + 1) % _PRIME
    return lots.double()


def _thumbnails(images: Tensor) -> Tensor:
    """In colour if there are three channels, and otherwise of the first."""
    images = (images if images.shape[1] == 3 else images[:, :1]).float()
    if (longest := max(images.shape[2:])) > _THUMBNAIL:
        images = F.interpolate(images, [max(1, side * _THUMBNAIL // longest) for side in images.shape[2:]], mode="area")
    return images.half().cpu()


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
    totals = [task.no_totals(group.stop - group.start) for group in groups]
    kept = []  # for a metric that needs the whole split
    for number, batch in enumerate(split()):
        # A model that draws noise in evaluation gets the same whenever, and on whichever rank, it meets this batch.
        seed_all(number * world.size + world.rank, batch.labels.device)
        outputs = task.for_metrics(predict(batch.inputs), batch.labels).cpu()
        labels = batch.labels.cpu()
        counted = voting[:, None].expand(-1, len(labels)) & (True if batch.unseen is None else batch.unseen)
        for own, group in zip(totals, groups, strict=True):
            task.add(own, outputs[group], labels, counted[group])
        if task.metric:
            kept.append((outputs, labels, counted))
        if samples:
            samples.add(batch.inputs if batch.keys is None else batch.keys, labels, outputs)
    finish_predicting(predict)
    summed = iter(world.sum_all([total for own in totals for total in own.values()]))
    scores = [task.scores({name: next(summed) for name in own}) for own in totals]
    by_rank = world.gather(kept) if task.metric else []
    batches = [batch for turn in zip_longest(*by_rank) for batch in turn if batch]  # in the split's order
    if task.metric and batches:
        outputs, labels, counted = map(torch.cat, zip(*batches, strict=True), (1, 0, 1))
        for of, group in zip(scores, groups, strict=True):
            vote, each = task.metric.of_members(*task.answers(outputs[group], labels), counted[group])
            of.vote[task.metric.name] = vote
            of.members[task.metric.name] = each
    return scores
