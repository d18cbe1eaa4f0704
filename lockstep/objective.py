"""Classification: the loss that is trained, and the scores that are reported."""

from dataclasses import dataclass

import torch
from torch import Tensor

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Scores:
    """How the vote of some members, and each of them alone, did on one split. NaN where nothing was counted."""

    count: int
    loss: float
    accuracy: float
    per_class: dict[str, float]
    calibration_error: float
    disagreement: float
    member_loss: list[float]
    member_accuracy: list[float]


@dataclass(frozen=True)
class Classification:
    classes: tuple[str, ...]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy against class probabilities, which covers hard labels, smoothing and mixup alike."""
        return (logits.log_softmax(-1) * targets).sum() / -len(targets)

    def tally(self, members: int) -> "Tally":
        return Tally(self.classes, members)


class Tally:
    """Adds up scores batch by batch. Members vote by averaging their probabilities."""

    def __init__(self, classes: tuple[str, ...], members: int) -> None:
        self._classes = classes
        self._members = torch.zeros(3, members, dtype=torch.float64)  # samples, loss, hits
        self._per_class = torch.zeros(2, len(classes), dtype=torch.float64)  # samples, hits
        self._overconfidence = torch.zeros(CALIBRATION_BINS, dtype=torch.float64)
        self._loss = 0.0
        self._disagreement = 0.0

    def add(self, logits: Tensor, labels: Tensor, voting: Tensor) -> None:
        """Count `logits` [members, samples, classes] wherever `voting` [members, samples] is set."""
        log_p = logits.log_softmax(-1)
        choices = log_p.argmax(-1)
        losses = -log_p.take_along_dim(labels[None, :, None], -1)[..., 0]
        for total, values in zip(self._members, (voting, losses, choices == labels), strict=True):
            total += values.where(voting, 0).sum(-1, dtype=torch.float64)

        voters = voting.sum(0)
        counted = voters > 0
        ballots = torch.zeros_like(log_p[0], dtype=torch.int64).scatter_add(1, choices.T, voting.T.long())
        log_sum = log_p.where(voting[..., None], -torch.inf).logsumexp(0)
        self._add_vote(log_sum[counted].double(), ballots[counted].double(), labels[counted])

    def _add_vote(self, log_sum: Tensor, ballots: Tensor, labels: Tensor) -> None:
        voters = ballots.sum(-1)
        log_p = log_sum - voters.log()[:, None]
        confidence, choices = log_p.exp().max(-1)
        hits = (choices == labels).double()
        self._loss -= log_p.take_along_dim(labels[:, None], -1).sum().item()
        self._per_class.index_add_(1, labels, torch.stack([torch.ones_like(hits), hits]))
        bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        self._overconfidence.index_add_(0, bins, confidence - hits)
        unlike_pairs = voters.square() - ballots.square().sum(-1)
        self._disagreement += (unlike_pairs / (voters * (voters - 1)).clamp(min=1)).sum().item()

    def scores(self) -> Scores:
        samples, hits = self._per_class
        count = samples.sum()
        return Scores(
            count=int(count),
            loss=(self._loss / count).item(),
            accuracy=(hits.sum() / count).item(),
            per_class=dict(zip(self._classes, (hits / samples).tolist(), strict=True)),
            calibration_error=(self._overconfidence.abs().sum() / count).item(),
            disagreement=(self._disagreement / count).item(),
            member_loss=(self._members[1] / self._members[0]).tolist(),
            member_accuracy=(self._members[2] / self._members[0]).tolist(),
        )
