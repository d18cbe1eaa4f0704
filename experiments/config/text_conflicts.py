"""What cannot be right about language models and their data, as far as the config tells."""

from collections.abc import Iterator

from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Corpus, Csv, CustomData, OwnText
from lockstep.experiments.schema.model import Gpt, Hf, Mlp


def text_conflicts(config: Config) -> Iterator[str]:
    model = config.model
    data = config.data
    if isinstance(model, Gpt):
        yield from _head_conflicts(model)
        yield from _expert_conflicts(model)
        if not isinstance(data, Corpus | CustomData):
            yield f"model=gpt needs text, and data={data.name} has none. Use data=shakespeare or data=text."
    if isinstance(model, Hf) and not isinstance(data, Corpus | CustomData | Csv):
        yield f"model=hf needs text, and data={data.name} has none. Use data=shakespeare, data=text or data=csv."
    if isinstance(model, Mlp) and isinstance(data, Corpus):
        yield f"data={data.name} needs a language model, which model=mlp is not. Add model=gpt."
    if isinstance(data, Corpus) and data.mixup:
        yield "data.mixup cannot blend tokens. Set it to 0."
    if isinstance(data, OwnText) and data.test_path and data.test_fraction:
        yield f"data.test_path is the test split. Remove data.test_fraction={data.test_fraction}."


def _head_conflicts(model: Gpt) -> Iterator[str]:
    """An attention head needs an even width, since rotary positions turn its features in pairs."""
    if model.width % 2:
        yield f"model.width={model.width} is odd, and so is a head. Nearest: model.width={model.width + 1}"
    elif model.width % (2 * model.heads):
        fitting = [heads for heads in range(1, min(model.width, 2 * model.heads)) if model.width % (2 * heads) == 0]
        yield (
            f"model.heads={model.heads} does not divide model.width={model.width} into heads of an even width. "
            f"Nearest: model.heads={min(fitting, key=lambda heads: abs(heads - model.heads))}"
        )


def _expert_conflicts(model: Gpt) -> Iterator[str]:
    if model.experts == 1 or 0 < model.experts < model.active_experts:
        yield (
            f"model.experts={model.experts} leaves no choice of model.active_experts={model.active_experts}. "
            "Use more experts, or model.experts=0 for a plain MLP."
        )
    if model.experts and model.width % 8:
        yield f"Experts need a width that 8 divides. Nearest: model.width={8 * max(1, round(model.width / 8))}"
