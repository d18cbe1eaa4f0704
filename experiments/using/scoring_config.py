"""From a stored run's config to the one under which its weights are scored. Nothing here imports torch."""

import copy
from collections.abc import Collection
from functools import cache
from typing import Any

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.config.composition import compose, resolved, unknown_key
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from lockstep.experiments.using.stored import StoredRun

GROUPS = ("precision", "data", "accelerator")
_KEPT = ("root", "download", "context", "preparation")  # of the run's data, when other data is chosen
OWN_KEYS = ("run", "weights", "output", "overwrite", "allow_custom", "allow_changed_code", "metric")


def open_to_score(named: dict[str, Any], replaced: Collection[str]) -> StoredRun:
    """The code that a run names is imported only with permission, and not for the groups that are `replaced`."""
    run = StoredRun.open(named)
    for group in ("data", "precision"):
        if group not in replaced:
            run.permit(group)
    run.permit("objective")
    schedule = {"name": "constant", "_target_": None, "file": None, "every": "auto", "cooldown": None}
    run.frozen["schedule"] = schedule | {key: run.frozen["schedule"][key] for key in ("warmup", "warmup_steps")}
    if run.data_info["task"] in ("custom", "unlabelled"):  # whose only score is the user's loss
        run.permit("loss")
    else:
        run.frozen["loss"] = {"_target_": None, "file": None}
    if "metric" in named and named["metric"] != "custom":
        run.frozen["custom_metric"] = dict.fromkeys(("_target_", "file", "better"))
    run.frozen["metric"] = named.pop("metric", run.frozen["metric"])
    run.permit("custom_metric")
    return run


@cache
def _defaults() -> dict[str, Any]:
    return resolved(compose(["optimizer=adam", "optimizer.lr=0"]))


def with_groups(frozen: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A copy of the run's config, with the choices of groups that it takes out of `given`."""
    # The steps that calibrate delayed scales must apply in any precision, and so get an optimizer that moves nothing.
    replaced = {key: _defaults()[key] for key in ("accelerator", "launcher", "engine", "logger", "optimizer")}
    values: dict[str, Any] = copy.deepcopy(frozen | replaced | {"search": None})
    if values["precision"]["backend"] in ("te", "msamp"):  # which this machine may lack
        values["precision"]["backend"] = "auto"
    for group in GROUPS:
        if group in given:
            values[group] = resolved(compose([f"{group}={given.pop(group)}"]))[group]
    values["data"] |= {key: frozen["data"][key] for key in _KEPT if key in frozen["data"] and key in values["data"]}
    return values


def with_keys(values: dict[str, Any], given: dict[str, Any]) -> Config:
    """Apply the command's keys to the run's config, turn off what only training needs, and validate it."""
    values = copy.deepcopy(values)
    if "data.tokenizer" in given:
        raise UserError("evaluate cannot change data.tokenizer: a model reads only the tokens that it was trained on.")
    for key, value in given.items():
        section, _, name = key.partition(".")
        if section not in GROUPS and key != "train.eval_batch_size":
            raise UserError(
                f"evaluate cannot change {key}. Nearest: {nearest(key, [*OWN_KEYS, *GROUPS, 'train.eval_batch_size'])}"
            )
        if name not in values[section]:
            raise UserError(unknown_key(key, values))
        values[section][name] = value
    if values["accelerator"]["name"] == "ipu" or values["precision"]["backend"] == "msamp":
        raise UserError("PopTorch and MS-AMP only train. Evaluate without accelerator=ipu or precision.backend=msamp.")
    values["train"] |= {"compile": False, "ema": None, "patience": None, "class_weights": None}
    if values["normalize_images"] == "auto":  # a run has stored any other than its data's own
        values["normalize_images"] = "data"
    if "loss_scale" in values["precision"]:
        values["precision"] |= dict.fromkeys(("loss_scale", "initial_scale", "growth_interval", "hysteresis"))
    return validate(values | {"typed_keys": sorted(given)})
