"""Classification. Members vote by averaging their probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.tasks.task import Criterion, MetricAccumulator, Scores

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Classification:
    classes: tuple[str, ...]
    criterion: Criterion | None = None  # trained in place of the cross-entropy, which is still what is scored
    by_index: bool = False  # for one model with hard labels, where picking the true class is quicker than a product

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy against class probabilities, which covers hard labels, smoothing and mixup alike."""
        if self.criterion:
            return self.criterion(outputs, targets)
        if self.by_index:
            return torch.nn.functional.nll_loss(outputs.log_softmax(-1), targets.argmax(-1))
        return (outputs.log_softmax(-1) * targets).sum() / -targets.shape[0]

    def accumulator(self, members: int) -> MetricAccumulator:
        return _MetricAccumulator(self.classes, members)


class _MetricAccumulator(MetricAccumulator):
    def __init__(self, classes: tuple[str, ...], members: int) -> None:
        super().__init__(
            members=(3, members),  # samples, loss, hits
            per_class=(2, len(classes)),  # samples, hits
            overconfidence=(CALIBRATION_BINS,),
            loss=(),
            disagreement=(),
        )
        self._classes = classes

    def add(self, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        log_p = outputs.log_softmax(-1)
        choices = log_p.argmax(-1)
        self._add_members(voting, -log_p.take_along_dim(labels[None, :, None], -1)[..., 0], choices == labels)
        counted = voting.any(0)
        ballots = torch.zeros_like(log_p[0], dtype=torch.int64).scatter_add(1, choices.T, voting.T.long())
        log_sum = log_p.where(voting[..., None], -torch.inf).logsumexp(0)
        self._add_vote(log_sum[counted].double(), ballots[counted].double(), labels[counted])

    def _add_vote(self, log_sum: Tensor, ballots: Tensor, labels: Tensor) -> None:
        totals, voters = self.totals, ballots.sum(-1)
        log_p = log_sum - voters.log()[:, None]
        confidence, choices = log_p.exp().max(-1)
        hits = (choices == labels).double()
        totals["loss"] -= log_p.take_along_dim(labels[:, None], -1).sum()
        totals["per_class"].index_add_(1, labels, torch.stack([torch.ones_like(hits), hits]))
        bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        totals["overconfidence"].index_add_(0, bins, confidence - hits)
        unlike_pairs = voters.square() - ballots.square().sum(-1)
        totals["disagreement"] += (unlike_pairs / (voters * (voters - 1)).clamp(min=1)).sum()

    def scores(self) -> Scores:
        totals, (samples, hits) = self.totals, self.totals["per_class"]
        count, (loss, accuracy) = samples.sum(), totals["members"][1:] / totals["members"][0]
        vote = {
            "count": int(count),
            "loss": (totals["loss"] / count).item(),
            "accuracy": (hits.sum() / count).item(),
            "calibration_error": (totals["overconfidence"].abs().sum() / count).item(),
            "per_class": dict(zip(self._classes, (hits / samples).tolist(), strict=True)),
        }
        if len(loss) > 1:
            vote["disagreement"] = (totals["disagreement"] / count).item()
        return Scores(vote, {"loss": loss.tolist(), "accuracy": accuracy.tolist()})
