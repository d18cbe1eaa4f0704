"""What a run adds to its summary at its end: a language model's text, or a sharded matmul's error."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import IGNORED
from lockstep.core.errors import describe
from lockstep.data.custom import token_ids
from lockstep.data.dataset import Split
from lockstep.engines.engine import BY_REPLICA
from lockstep.experiments.builders.datasets import quietly
from lockstep.experiments.builders.training import build
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import Gpt, Hf
from lockstep.modules.modes import in_mode
from lockstep.modules.tensors import load_stored_state_dict
from lockstep.training.assembly import Training
from lockstep.training.generation import Writer

log = logging.getLogger("lockstep.build")

_PROMPT = 16  # tokens
_CHARACTERS, _TOKENS = 256, 64  # that are generated
_TEMPERATURE = 0.8
_PLAIN: dict[str, Any] = {
    "precision": {"name": "fp32", "backend": "auto", "level": None},
    "accelerator": {"name": "cpu"},
    "launcher": {"name": "local", "timeout": 600},
}
_NO_LAYOUT = {"replicas": 1, "inputs": {"kind": "none"}, "weights": [], "iterations": 1}
_NO_LAYOUT |= {"reduction": "mean", "outputs": "final", "read_back": "group"}


def takes_any_length(config: Config) -> bool:
    return isinstance(config.model, Gpt | Hf)


def text_sample(config: Config, training: Training, _step: int, weights: dict[str, Tensor]) -> dict[str, Any]:
    """How the first member, as a plain model in fp32, continues the start of the test split."""
    models = training.members.models
    device = training.members.setup.whole_model_device
    try:
        model = models.create(0)
        load_stored_state_dict(model, {name: t[0] for name, t in weights.items() if not name.startswith(BY_REPLICA)})
        logits = partial(models.signature(model).call, in_mode(model.to(device), training=False))
        writer = Writer(logits, training.data.info(), device, takes_any_length(config))
        prompt = _prompt(training.data.test)
        count = _CHARACTERS if writer.vocabulary.characters else _TOKENS
        continuation = writer.continuation(prompt, count, _TEMPERATURE, config.seed)
    except Exception as error:  # the model's own code may raise anything, and the run has finished all the same
        log.warning(f"The page will show no generated text. {describe(error)}")
        return {}
    shown = writer.vocabulary.decode(prompt)
    return {"sample": {"prompt": shown, "continuation": continuation, "temperature": _TEMPERATURE}}


def _prompt(split: Split) -> list[int]:
    """The first tokens of the first sample, without padding."""
    inputs, labels = split.take(torch.tensor([0]))
    real = (labels[0] != IGNORED).flip(0).cumsum(0).flip(0) > 0
    if isinstance(inputs, dict) and "attention_mask" in inputs:
        real &= inputs["attention_mask"][0].bool()
    return token_ids(inputs)[0, real][:_PROMPT].tolist()


def distance_from_unsharded(config: Config, steps: int, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Train `model=gemm` again, whole, in fp32 on the CPU, and give the largest difference in W as `max_error`."""
    values: dict[str, Any] = config.plain() | _PLAIN
    values["layout"] |= _NO_LAYOUT
    values["train"] |= {"compile": False}
    values["schedule"]["warmup_steps"] *= config.layout.iterations
    with quietly():
        whole = build([validate(values)])
    for step in range(1, steps * config.layout.iterations + 1):
        whole.engine.step(whole.loader.batch(step), step)
    expected = whole.engine.weights()["W"][0]
    shards = weights["W"][0].cpu()
    return {"max_error": (torch.cat(list(shards.reshape(-1, *shards.shape[-2:])), 1) - expected).abs().max().item()}
