"""A stored run as one plain fp32 module, from inputs that are not yet normalised to its answer."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.core.trees import from_paths
from lockstep.data.dataset import Clipping, normalize
from lockstep.experiments.builders.modules import chosen_output, model_spec
from lockstep.experiments.using.stored import StoredRun
from lockstep.experiments.using.weights import stored_weights
from lockstep.modules.calling import Signature
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import is_lazy, materialize


class Predictor(nn.Module):
    """Takes the tensors that data.json lists under `inputs`, in that order."""

    def __init__(self, run: StoredRun, member: object = None) -> None:
        """Load one `member` of the run, or all that did not diverge."""
        super().__init__()
        config = run.config
        data_info = run.data_info
        if data_info["task"] == "unlabelled":
            raise UserError("This run trained without labels, so its model gives a loss and no answer.")
        self.task = data_info["task"]
        self.target = data_info["target"]
        self.mean, self.std = data_info["mean"], data_info["std"]
        self.clipping = data_info["clipping"] and Clipping(**data_info["clipping"])
        if self.clipping:
            self.limits = nn.Buffer(self.clipping.limits(*data_info["input_shape"]))
        self.paths = [described["path"] for described in data_info["inputs"]]
        example = from_paths(self.paths, [*map(_example, data_info["inputs"])])
        spec = model_spec(config, data_info)
        weights = stored_weights(run)
        self.members = nn.ModuleList()
        for position in _chosen(config.ensemble.members, run.voting, member):
            # With the member's own seed, since a constructor may draw constants that no `state_dict` holds.
            seed_host(member_seed(config.seed, config.ensemble.members[position]))
            model = spec()
            self.signature = Signature.of(model, example, chosen_output(config))
            if is_lazy(model) or weights.names - model.state_dict().keys():
                materialize(model, partial(self.signature.outputs, model, example))
            weights.load(position, model)
            self.members.append(model)
        self.eval().requires_grad_(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Class probabilities, a regression's value [batch, 1] in the target's own units, or the model's own output.

        A language model gives each position's log-probabilities, which serve as logits too.
        """
        if self.task == "language":
            each = self.answers(*inputs).log_softmax(-1)
            return each.logsumexp(0) - math.log(len(each)) if len(each) > 1 else each[0]
        return self.in_units(self.answers(*inputs).mean(0))

    def answers(self, *inputs: Tensor) -> Tensor:
        """Each member's probabilities, standardised value or own output, along a first axis."""
        if (self.mean, self.std) != ([0.0], [1.0]):
            inputs = (normalize(inputs[0], self.mean, self.std),)
        if self.clipping:
            inputs = (self.clipping.apply(inputs[0], self.limits),)
        each = [
            self.signature.call(model, from_paths(self.paths, [*map(torch.clone, inputs)])) for model in self.members
        ]
        outputs = torch.stack(each)
        if self.task in ("binary", "regression"):
            outputs = outputs.reshape(len(each), -1, 1)
        if self.task == "binary":
            outputs = torch.cat([torch.zeros_like(outputs), outputs], -1)
        return outputs.softmax(-1) if self.task in ("binary", "classification") else outputs

    def in_units(self, answers: Tensor) -> Tensor:
        return answers * self.target["std"] + self.target["mean"] if self.target else answers


def _example(described: Mapping[str, Any]) -> Tensor:
    value = described["range"][1] if "range" in described else 0
    return torch.full((2, *described["shape"]), value, dtype=getattr(torch, described["dtype"]))


def _chosen(members: range, voting: Sequence[bool], member: object) -> list[int]:
    """The positions, among the stored weights, of the members to use."""
    if member is not None and (type(member) is not int or member not in members):
        raise UserError(f"member must be from {members[0]} to {members[-1]} for this run, not {member!r}.")
    if chosen := [position for position, k in enumerate(members) if voting[position] and member in (None, k)]:
        return chosen
    raise UserError("Every member diverged." if member is None else f"Member {member} diverged. Choose another.")
