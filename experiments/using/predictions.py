"""What `predict` gives: a predictor's answers as the rows of a table, or a language model's continuations."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.data.unlabelled import NamedInputs
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.builders.reviews import takes_any_length
from lockstep.experiments.schema.machine import Accelerator
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.modules.tensors import preserved
from lockstep.tasks.classification import disagreement
from lockstep.training.generation import Writer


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
