"""What `predict` does with a language model: it continues prompts."""

from collections.abc import Sequence

from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.builders.text_sample import takes_any_length
from lockstep.experiments.schema.machine import Accelerator
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun
from lockstep.modules.tensors import preserved
from lockstep.training.generation import Writer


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
