"""transformers' models, as they are: their weights keep their names, so they load back into it."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError, nearest, some
from lockstep.core.hub import import_transformers, loading
from lockstep.tasks.language import with_auxiliary_loss

log = logging.getLogger("lockstep.build")

_may_be_packed = True  # the pass that is running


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


def from_transformers(
    name: str,
    pretrained: bool,
    changes: dict[str, Any],
    labels: list[str] | None,
    aux_loss: bool = True,
    allow_random: bool = False,
) -> nn.Module:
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
        if pretrained:
            model, report = auto.from_pretrained(
                name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
            )
            new = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
            _check_new_weights(name, model, new, allow_random)
        else:
            model = auto.from_config(config, **options)
    if aux_loss and not labels and getattr(config.get_text_config(), "output_router_logits", False):
        model.register_forward_hook(_add_router_loss)
    _skip_search_for_packing(model)
    return model


def _skip_search_for_packing(model: nn.Module) -> None:
    """Without a cache, transformers searches the positions for packed sequences, also those that it has just counted.

    That waits for the device in every pass. Compiled, it assumes packing, and its dense mask rules out flash attention.
    It has no switch for this, so its search stands back while this model runs without given positions.
    """
    _make_search_optional()
    model.register_forward_pre_hook(_note_positions, with_kwargs=True)
    model.register_forward_hook(_forget_positions, always_call=True)


@cache
def _make_search_optional() -> None:
    from transformers import masking_utils

    search = masking_utils.find_packed_sequence_indices

    def search_if_given(position_ids: Tensor) -> Tensor | None:
        return search(position_ids) if _may_be_packed else None

    masking_utils.find_packed_sequence_indices = search_if_given


def _note_positions(_model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global _may_be_packed
    _may_be_packed = len(args) > 1 or kwargs.get("position_ids") is not None


def _forget_positions(_model: nn.Module, _inputs: Any, _output: Any) -> None:
    global _may_be_packed
    _may_be_packed = True


def _check_new_weights(name: str, model: Any, new: list[str], allow_random: bool) -> None:
    """A head is often new, and so is the pooler below it."""
    body = [key for key in new if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]
    if body and not allow_random:
        raise UserError(
            f"{name} has no weights that fit {some(body)}. Check the +model keys or, to let these start at random, "
            "add model.allow_random=true."
        )
    if new:
        _say_once(f"           {name} has no weights that fit {some(new)}, so they start at random.")


@cache
def _say_once(message: str) -> None:
    """Every trial and every member builds the model again."""
    log.info(message)


def _add_router_loss(model: Any, _inputs: Any, output: Any) -> None:
    """In training, add what transformers adds to the loss of a mixture of experts when it is given the labels."""
    if model.training and output.get("aux_loss") is not None:
        owners = (model, model.config.get_text_config())
        names = ("router_aux_loss_coef", "aux_loss_coef")
        weight = next(getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
        output["logits"] = with_auxiliary_loss(output["logits"], weight * output["aux_loss"])
