"""transformers' models, as they are: their weights keep their names, so they load back into it."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import torch
from torch import nn

from lockstep.core.errors import UserError, nearest
from lockstep.core.hub import import_transformers, loading

log = logging.getLogger("lockstep.build")

_SHOWN = 6


def load_config(name: str, changes: dict[str, Any]) -> Any:
    transformers = import_transformers("model=hf")
    with loading(f"the config of {name}", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        keys = [key for key in (*config.to_dict(), *config.attribute_map) if not key.startswith("_")]
        for key, value in changes.items():
            if key not in keys:
                raise UserError(f"The config of {name} has no {key}. Nearest: +model.{nearest(key, keys)}")
            setattr(config, key, value)
    return config


def from_transformers(name: str, pretrained: bool, changes: dict[str, Any], labels: list[str] | None) -> nn.Module:
    """A sequence classifier with an output for each of `labels` or, without any, a causal language model."""
    transformers = import_transformers("model=hf")
    config = load_config(name, changes)
    config.use_cache = False
    auto = transformers.AutoModelForCausalLM
    if labels:
        auto = transformers.AutoModelForSequenceClassification
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: number for number, label in enumerate(labels)}
    options = {"dtype": torch.float32, "trust_remote_code": False}
    with loading(f"{name} as a {'sequence classifier' if labels else 'causal language model'}", name):
        if not pretrained:
            return auto.from_config(config, **options)
        model, report = auto.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    if new := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        more = f" and {len(new) - _SHOWN} more" if len(new) > _SHOWN else ""
        _warn_once(f"{name} has no weights that fit {', '.join(new[:_SHOWN])}{more}, so they start at random.")
    return model


@cache
def _warn_once(message: str) -> None:
    """Every trial and every member builds the model again."""
    log.warning(message)
