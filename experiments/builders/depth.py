"""Refusing a model that is too deep for the memory, which would take minutes to find out by building it."""

from contextlib import suppress
from typing import Any

import torch

from lockstep.engines.memory import free_bytes, too_large, weight_bytes, within_memory
from lockstep.experiments.builders.modules import model_spec
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.model import CustomModel

_DEPTH_KEYS = ("depth", "n_layer", "n_layers", "num_layers", "num_hidden_layers")  # ours, timm's and transformers'
_DEEP = 200  # blocks, beside which two more models of one and two cost nothing


def check_depth(config: Config, data_info: dict[str, Any]) -> None:
    """A user's own constructor may mean anything by such a key, and is stopped only when it has filled the memory."""
    keys = {} if isinstance(config.model, CustomModel) else config.model.model_dump()
    has_all_gradients = not (config.model.freeze or config.engine.name == "fsdp" or config.zero_stage == 3)
    for key in _DEPTH_KEYS:
        if isinstance(depth := keys.get(key), int) and depth > _DEEP:
            needed = 0
            with suppress(Exception):  # the real constructor meets any fault again, and tells it
                one, two = (_bytes_at(config, data_info, key, blocks) for blocks in (1, 2))
                needed = (one + (depth - 1) * (two - one)) * (2 if has_all_gradients else 1)
            if needed > (free := free_bytes(host := torch.device("cpu"))):
                raise too_large(f"{needed / 2**30:,.1f} GiB at model.{key}={depth}", free, host)


def _bytes_at(config: Config, data_info: dict[str, Any], key: str, blocks: int) -> int:
    changes = {key: blocks} | ({"pretrained": False} if hasattr(config.model, "pretrained") else {})
    shallow = config.model_copy(update={"model": config.model.model_copy(update=changes)})
    with within_memory():
        return sum(map(weight_bytes, model_spec(shallow, data_info)().parameters()))
