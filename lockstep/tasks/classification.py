"""Classification. Members vote by averaging their probabilities."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.tasks.task import Loss, Scores, Task, Totals, by_member

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Classification(Task):
    """Targets are class numbers or, with mixup or label smoothing, probabilities."""

    classes: tuple[str, ...]
    ignores: bool = False  # whether some labels are `IGNORED`, whose probabilities are all 0
    without_indexing: bool = False  # for vmap, under which a mask is quicker than picking the true class
    weights: Tensor | None = None  # of the classes in the training loss, which is then their weighted mean

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((len(self.classes),),)

    @property
    def counts(self) -> bool:
        # The last term repeats `super().counts`, at which torch 2.11's compiler would break the graph.
        return self.ignores or self.weights is not None or self.user_loss is not None

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        if self.user_loss:
            return self.user_loss(outputs, targets)
        if targets.is_floating_point():
            probabilities = targets
        elif self.without_indexing or self.weights is not None:
            probabilities = targets[..., None] == torch.arange(len(self.classes), device=targets.device)
        elif self.ignores:
            total = F.cross_entropy(outputs, targets, reduction="sum")
            return Loss(total / len(targets), (targets != IGNORED).float().mean())
        else:
            return Loss(F.cross_entropy(outputs, targets))
        log_p = outputs.log_softmax(-1)
        terms = log_p * probabilities if targets.is_floating_point() else log_p.where(probabilities, 0)
        if self.weights is not None:
            weights = self.weights.to(outputs)
            return Loss((terms * weights).sum() / -len(targets), (probabilities * weights).sum() / len(targets))
        return Loss(terms.sum() / -len(targets), probabilities.sum() / len(targets) if self.ignores else 1.0)

    def answers(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities in fp64, since in fp32 all confident ones would be exactly 1."""
        return outputs.double().softmax(-1), labels

    def total_shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        counts = {"members": (3, members), "per_class": (2, len(self.classes))}  # samples, the members' loss, and hits
        return counts | {"overconfidence": (CALIBRATION_BINS,), "loss": (), "disagreement": ()}

    def add(self, totals: Totals, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        log_p = outputs.log_softmax(-1)
        choices = log_p.argmax(-1)
        totals["members"] += by_member(
            voting, -log_p.take_along_dim(labels[None, :, None], -1)[..., 0], choices == labels
        )
        counted = voting.any(0)
        log_sum = log_p.where(voting[..., None], -torch.inf).logsumexp(0)
        totals["disagreement"] += disagreement(choices, len(self.classes), voting)[counted].sum()
        log_p = (log_sum.double() - voting.sum(0).double().log()[:, None])[counted]  # of the vote
        labels = labels[counted]
        confidence, choices = log_p.exp().max(-1)
        hits = (choices == labels).double()
        totals["loss"] -= log_p.take_along_dim(labels[:, None], -1).sum()
        totals["per_class"].index_add_(1, labels, torch.stack([torch.ones_like(hits), hits]))
        bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        totals["overconfidence"].index_add_(0, bins, confidence - hits)

    def scores(self, totals: Totals) -> Scores:
        samples, hits = totals["per_class"]
        count = samples.sum()
        loss, accuracy = totals["members"][1:] / totals["members"][0]
        vote = {
            "count": int(count),
            "loss": (totals["loss"] / count).item(),
            "accuracy": (hits.sum() / count).item(),
            "calibration_error": (totals["overconfidence"].abs().sum() / count).item(),
            "per_class": dict(zip(self.classes, (hits / samples).tolist(), strict=True)),
        }
        if len(loss) > 1:
            vote["disagreement"] = (totals["disagreement"] / count).item()
        return Scores(vote, {"loss": loss.tolist(), "accuracy": accuracy.tolist()})


class BinaryClassification(Classification):
    """The model gives one logit, that of the second class. Targets are that class's probability."""

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (1,), ()

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        targets = targets.reshape(outputs.shape).to(outputs)
        if self.user_loss:
            return self.user_loss(outputs, targets)
        if self.weights is not None:
            second = targets.reshape(-1, 1)
            return super().loss(F.pad(outputs.reshape(-1, 1), (1, 0)), torch.cat([1 - second, second], 1))
        return Loss(F.binary_cross_entropy_with_logits(outputs, targets))

    def read_out(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs.reshape(len(outputs), -1, 1), (1, 0))


def disagreement(choices: Tensor, classes: int, voting: Tensor | bool = True) -> Tensor:
    """The share of pairs of `voting` members that choose different classes, from `choices` [..., members, samples]."""
    votes = torch.as_tensor(voting).double().expand_as(choices).mT
    ballots = votes.new_zeros(*votes.shape[:-1], classes).scatter_add_(-1, choices.mT, votes)
    voters = ballots.sum(-1)
    return (voters.square() - ballots.square().sum(-1)) / (voters * (voters - 1)).clamp(min=1)
