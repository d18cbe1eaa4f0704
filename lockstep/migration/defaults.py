"""The defaults and recipes that a run or a sweep began with, so that the command that began it still resumes it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from lockstep.core.trees import named_leaves
from lockstep.migration.configs import upgrade_config

_NEW_IN_FORMAT_3 = (
    *("data.preparation", "model.allow_random", "model.aux_loss", "optimizer.flatten", "train.restore_best"),
    *("train.sync_batchnorm", "train.split_loss", "train.fp32_weights", "train.frozen_dropout"),
    *("precision.convolutions", "data.reading"),
)
# Where a command leaves one of these at `auto`, a stored run goes on with its own value.
_KEPT_WHEN_AUTO = (
    *("train.eval_every", "train.log_every", "data.ids", "data.dates", "data.scaling", "normalize_images"),
    *_NEW_IN_FORMAT_3,
)
_FEWER_LAYERS = ("precision.linear_only", "precision.named_only")
# For each recipe whose settings have changed, a key's earlier value and today's.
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


def as_begun(config: dict[str, Any], frozen: dict[str, Any] | None, first_format: int) -> dict[str, Any]:
    """The settings, by dotted key, for which a resumed run keeps the defaults that it began with.

    A new job of an earlier format's sweep gets that format's defaults, since it will share a mean with the old jobs.
    """
    if not frozen and first_format > 2:
        return {}
    now = named_leaves(config, ".")
    then = named_leaves(frozen, ".") if frozen else _defaults_of(first_format, config)
    kept = {key: then[key] for key in _KEPT_WHEN_AUTO if now.get(key) == "auto" and key in then}
    return kept | {key: True for key in _FEWER_LAYERS if then.get(key) and key in now}


def kept_settings(config: dict[str, Any]) -> list[Any]:
    """What a job keeps from when it began."""
    return [*map(named_leaves(config, ".").get, (*_KEPT_WHEN_AUTO, *_FEWER_LAYERS))]


def _defaults_of(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, today's config as that format would have stored it: without the later keys, and then upgraded."""
    later = _NEW_IN_FORMAT_3 if version == 2 else _KEPT_WHEN_AUTO
    stored = {
        group: {name: value for name, value in section.items() if f"{group}.{name}" not in later}
        for group, section in config.items()
        if isinstance(section, dict)
    }
    found = named_leaves(upgrade_config(stored, 2), ".")
    found |= {"precision.convolutions": False, "precision.named_only": True}
    if version == 2:
        return found | {"normalize_images": config["normalize_images"]}
    linear_only = config["precision"].get("convolutions") is not True
    return found | {"train.eval_every": None, "train.log_every": 100, "precision.linear_only": linear_only}


def before_retuning(
    config: dict[str, Any], swept: Collection[str], begun: Callable[[], Iterable[dict[str, Any]]]
) -> dict[str, Any]:
    """A recipe's earlier values, if the runs that have `begun` did so with all of them and the config has today's.

    Any other difference may be one that the user means, and is refused as usual.
    """
    now = named_leaves(config, ".")
    kept: dict[str, Any] = {}
    for changes in _RETUNED.values():
        is_swept = any(key in swept or key.removesuffix(".name") in swept for key in changes)
        is_todays = all(now.get(key) == today for key, (_, today) in changes.items())
        if is_todays and not is_swept and _began_earlier(changes, begun()):
            kept |= {key: earlier for key, (earlier, _) in changes.items()}
    return kept


def _began_earlier(changes: dict[str, tuple[Any, Any]], configs: Iterable[dict[str, Any]]) -> bool:
    """By the first of these configs that has either version of the recipe."""
    earlier, today = zip(*changes.values(), strict=True)
    for config in configs:
        values = tuple(map(named_leaves(config, ".").get, changes))
        if values in (earlier, today):
            return values == earlier
    return False
