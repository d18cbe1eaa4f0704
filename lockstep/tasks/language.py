"""Predicting the next token. Members vote by averaging their probabilities."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.tasks.task import Loss, Scores, Task, Totals, by_member


def with_auxiliary_loss(logits: Tensor, loss: Tensor) -> Tensor:
    """Append a model's own term of the loss as one more position, so that every engine still carries one tensor.

    It is one number, or one for each sample, which then counts as much as that sample's tokens do.
    """
    return torch.cat([logits, loss.view(-1, 1, 1).expand(len(logits), 1, logits.shape[2])], 1)


class Language(Task):
    """Outputs are logits [samples, tokens, vocabulary], and targets the ids that they predict, or `IGNORED`."""

    @property
    def counts(self) -> bool:
        return True

    def loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        if outputs.shape[1] == targets.shape[1] + 1:  # see `with_auxiliary_loss`
            total, counted, _ = self.loss(outputs[:, :-1], targets)
            tokens = (targets != IGNORED).sum(1)
            return Loss(total + counted * (tokens * outputs[:, -1, 0]).sum() / tokens.sum().clamp(min=1), counted)
        logits = outputs.flatten(0, 1)
        ids = targets.flatten()
        if self.user_loss:
            return self.user_loss(logits, ids)
        return Loss(F.cross_entropy(logits, ids, reduction="sum") / len(ids), (ids != IGNORED).float().mean())

    def for_metrics(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each member's loss on each token, which is all that the vote needs too."""
        losses = [F.cross_entropy(own.flatten(0, 1), labels.flatten(), reduction="none") for own in outputs]
        return torch.stack(losses).unflatten(1, labels.shape)

    def total_shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        return {"members": (2, members), "vote": (2,)}  # tokens, loss

    def add(self, totals: Totals, outputs: Tensor, labels: Tensor, voting: Tensor) -> None:
        losses = outputs.flatten(1).double()
        voting = (voting[..., None] & (labels != IGNORED)).flatten(1)
        totals["members"] += by_member(voting, losses)
        voters = voting.sum(0).double()
        vote = voters.log() - (-losses).where(voting, -math.inf).logsumexp(0)
        counted = voters > 0
        totals["vote"] += torch.stack([counted.sum(), vote[counted].sum()])

    def scores(self, totals: Totals) -> Scores:
        count, total = totals["vote"]
        loss = total / count
        each = totals["members"][1] / totals["members"][0]
        vote = {"count": int(count), "loss": loss.item(), "perplexity": loss.exp().item()}
        return Scores(vote, {"loss": each.tolist(), "perplexity": each.exp().tolist()})
