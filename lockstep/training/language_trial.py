"""Trying a language model: whether it has a logit for every id, and whether it can see the token that it predicts."""

import torch
from torch import Tensor

from lockstep.core.containers import copied
from lockstep.core.errors import UserError
from lockstep.data.next_tokens import token_ids, with_token_ids
from lockstep.training.members import ModelFactory
from lockstep.training.output_trial import moves
from lockstep.training.setup import Setup

_SAMPLES = 2


@torch.no_grad()
def try_language_model(setup: Setup) -> None:
    """This comes before any pass on the real ids, since on a GPU one beyond the embedding would end the process."""
    data = setup.data
    inputs, labels = data.train.take(torch.arange(_SAMPLES) % data.train.size)
    ids = token_ids(inputs)
    models = ModelFactory(setup, with_token_ids(inputs, ids.clamp(max=1)))

    def logits(ids: Tensor) -> Tensor:
        return signature.call(model, copied(models.to_trial(with_token_ids(inputs, ids))))

    try:
        model = models.for_trial().eval()
        signature = models.signature(model)
        shape = logits(ids.clamp(max=1)).shape
    except Exception:  # the next trial meets it again, and tells it
        return
    if len(shape) != 3 or shape[:2] != labels.shape:
        raise UserError(
            f"The model gives {list(shape)} for ids shaped {list(ids.shape)}, and a language model gives logits for "
            f"every position: {[*labels.shape, data.largest_id + 1]}. Try model=gpt."
        )
    if shape[2] <= data.largest_id:
        raise UserError(
            f"The data has the id {data.largest_id:,}, and the model's vocabulary has {shape[2]:,} tokens. "
            "Use the model's own tokenizer, or let its constructor take vocab_size."
        )

    answers = (labels[0, :-1] == ids[0, 1:]).nonzero().flatten()  # positions whose label is the next input
    if not len(answers):
        return
    position = int(answers[len(answers) // 2])
    other = ids.clone()
    other[0, position + 1] = 0 if ids[0, position + 1] else 1
    try:
        sees_answer = moves(lambda given: logits(given)[0, position], ids, other)
    except IndexError as error:
        raise UserError(f"The data has ids up to {data.largest_id:,}, and the model's embedding has fewer.") from error
    if sees_answer:
        raise UserError(
            "The model sees the token that it is to predict: a position's logits change with the next input, so its "
            "loss would mean nothing. Give its attention a causal mask or, for model=hf, name a decoder."
        )
    reads_its_neighbour = setup.begins and moves(lambda given: logits(given)[1], ids, other)
    if reads_its_neighbour and not moves(lambda given: logits(given)[0, position + 2 :], ids, other):
        raise UserError(
            "A token reaches the other samples of its batch, and not its own text: the model takes [time, batch], "
            "and the ids are [batch, time]. Give its layers batch_first=True, or transpose the ids and the logits."
        )
