"""Recipes whose settings have changed. The command that began a run of one still resumes it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lockstep.core.trees import named_leaves
from lockstep.experiments.schema import Config
from lockstep.experiments.sweeps.roster import sweep_folders, sweep_keys
from lockstep.experiments.sweeps.values import bare
from lockstep.runs.folder import RunFolder

# For each recipe, a key's earlier value and today's.
_RETUNED: dict[str, dict[str, tuple[Any, Any]]] = {
    "shakespeare": {
        "model.width": (96, 80),
        "model.heads": (3, 2),
        "data.context": (64, 128),
        "optimizer.lr": (0.03, 0.035),
        "optimizer.weight_decay": (0.05, 0.04),
        "optimizer.momentum": (0.9, 0.85),
    },
    "cifar_speedrun": {
        "model.average_shifts": (False, True),
        "data.crop": (0, 1),
        "data.shrink_until": (0.0, 0.6),
        "train.epochs": (5, 12),
        "train.batch_size": (250, 400),
        "optimizer.lr": (0.12, 0.13),
        "optimizer.weight_decay": (0.05, 0.04),
        "optimizer.adamw_lr": (0.02, 0.03),
    },
    # This stands apart because a command that names its precision has the same one now as then.
    "cifar_speedrun's precision": {"data.shrink_until": (0.0, 0.6), "precision.name": ("fp32", "bf16")},
}


def before_retuning(config: Config, frozen: dict[str, Any] | None) -> Config:
    """The config with a recipe's earlier values, if the run began with all of them and the config has all of today's.

    A sweep's new job follows the jobs that have begun, since it will be compared with them. Any other difference may
    be one that the user means, and is refused as usual.
    """
    run = Path(config.output_dir)
    new = named_leaves(config.plain(), ".")
    swept = set(map(bare, sweep_keys(run)))
    for changes in _RETUNED.values():
        is_swept = any({key, key.removesuffix(".name")} & swept for key in changes)
        if is_swept or any(new.get(key) != today for key, (_, today) in changes.items()):
            continue
        begun = [frozen] if frozen else filter(None, (RunFolder(folder).config() for folder in sweep_folders(run)))
        if _began_earlier(changes, begun):
            for key, (earlier, _) in changes.items():
                section, name = key.split(".")
                settings = getattr(config, section).model_copy(update={name: earlier})
                config = config.model_copy(update={section: settings})
    return config


def _began_earlier(changes: dict[str, tuple[Any, Any]], configs: Iterable[dict[str, Any]]) -> bool:
    """By the first of these configs that has either version of the recipe."""
    earlier, today = zip(*changes.values(), strict=True)
    for config in configs:
        values = tuple(map(named_leaves(config, ".").get, changes))
        if values in (earlier, today):
            return values == earlier
    return False
