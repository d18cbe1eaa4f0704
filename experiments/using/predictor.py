"""A stored run as one plain fp32 module, from inputs that are not yet normalised to its answers, rows or texts."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.randomness import member_seed
from lockstep.core.trees import from_paths, leaves
from lockstep.data.dataset import Clipping, normalize
from lockstep.data.unlabelled import NamedInputs
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.builders.modules import chosen_output, model_spec
from lockstep.experiments.builders.reviews import takes_any_length
from lockstep.experiments.schema.machine import Accelerator
from lockstep.experiments.using.stored import StoredRun
from lockstep.experiments.using.weights import stored_weights
from lockstep.modules.calling import Signature
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import is_lazy, materialize, preserved
from lockstep.tasks.classification import disagreement
from lockstep.training.generation import Writer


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


def prediction_rows(
    predictor: Predictor, classes: Sequence[str], inputs: NamedInputs, device: torch.device
) -> Iterator[Any]:
    """The header, and then a row for each input."""
    is_ensemble = len(predictor.members) > 1
    names = iter(inputs.names)
    for number, batch in enumerate(inputs.batches):
        with preserved(predictor):  # so that no answer depends on the batches before it
            answers = predictor.answers(*(tensor.to(device) for tensor in batch)).cpu().double()
        answers = predictor.in_units(answers.reshape(*answers.shape[:2], -1))
        vote = answers.mean(0)
        named = list(itertools.islice(names, len(vote)))
        if number == 0:
            several = [f"prediction_{index}" for index in range(vote.shape[1])] if vote.shape[1] > 1 else []
            own = ["prediction", *(f"p_{name}" for name in classes)] if classes or not several else several
            yield ["input", *own, *["disagreement"] * is_ensemble]
        if (lost := ~vote.isfinite().all(-1)).any():
            raise UserError(f"The model's answer for input {named[lost.nonzero()[0]]} is not finite. Check that input.")
        columns = [named]
        if classes:
            columns += [[classes[choice] for choice in vote.argmax(-1).tolist()], *map(_digits, vote.T)]
        else:
            # With a large mean, seven digits would not show the differences between the answers.
            columns += [_digits(values, 10) for values in vote.T]
        if is_ensemble:
            columns.append(
                _digits(disagreement(answers.argmax(-1), len(classes)) if classes else answers.std(0).mean(-1))
            )
        yield from zip(*columns, strict=True)


def _digits(values: Tensor, count: int = 7) -> list[Any]:
    return [float(f"{value:.{count}g}") for value in values.tolist()]


def continuations(
    run: StoredRun, member: object, prompts: Sequence[str], tokens: int, temperature: float, seed: int
) -> list[str]:
    """Continue each prompt from the same seed, so that none depends on the prompts before it."""
    device = build_device(Accelerator(name="auto"))
    predictor = Predictor(run, member).to(device)
    writer = Writer(lambda inputs: predictor(*leaves(inputs)), run.data_info, device, takes_any_length(run.config))
    encoded = [[*writer.vocabulary.start, *writer.vocabulary.encode(prompt).tolist()] for prompt in prompts]
    if not all(encoded):
        raise UserError("A prompt needs at least one token.")
    texts = []
    for ids in encoded:
        with preserved(predictor):
            texts.append(writer.continuation(ids, tokens, temperature, seed))
    return texts
