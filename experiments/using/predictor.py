"""A stored run as one plain fp32 module, from inputs that are not yet normalised to its answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.data.dataset import normalize
from lockstep.experiments.builders.modules import model_spec, signature
from lockstep.experiments.using.stored import StoredRun
from lockstep.modules.calling import pick


class Predictor(nn.Module):
    def __init__(self, run: StoredRun, member: object = None) -> None:
        """Of one member, or of all that did not diverge."""
        super().__init__()
        config, data_info = run.config, run.data_info
        if not data_info["classes"] and not data_info["target"]:
            raise UserError(f"This run trained on data={config.data.name}, so its model gives a loss and no answer.")
        plan, weights = model_spec(config, data_info), run.weights()
        self.members = nn.ModuleList()
        for position in _chosen(config.ensemble.members, run.voting, member):
            run.load(weights, position, model := plan.create(config.seed))
            self.members.append(model)
        self.mean, self.std, self.target = data_info["mean"], data_info["std"], data_info["target"]
        self.output = signature(config).output
        self.eval().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Class probabilities [batch, classes], or a regression's value [batch, 1] in the target's own units."""
        return self.in_units(self.answers(inputs).mean(0))

    def answers(self, inputs: Tensor) -> Tensor:
        """Each member's probabilities or standardised value, along a first axis."""
        inputs = normalize(inputs, self.mean, self.std)
        outputs = torch.stack([pick(member(inputs), self.output) for member in self.members])
        return outputs if self.target else outputs.softmax(-1)

    def in_units(self, answers: Tensor) -> Tensor:
        return answers * self.target["std"] + self.target["mean"] if self.target else answers


def _chosen(members: range, voting: Sequence[bool], member: object) -> list[int]:
    """Positions among the stored weights."""
    if member is not None and (type(member) is not int or member not in members):
        raise UserError(f"member must be from {members[0]} to {members[-1]} for this run, not {member!r}.")
    if chosen := [position for position, k in enumerate(members) if voting[position] and member in (None, k)]:
        return chosen
    raise UserError("Every member diverged." if member is None else f"Member {member} diverged. Choose another.")
