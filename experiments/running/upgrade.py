"""All that jobs and sweeps know of earlier releases: their files, their defaults and their recipes.

`lockstep.runs.upgrade` reads a stored config as today's. With this, the command that began a run still resumes it.
"""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.core.trees import named_leaves
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.experiments.schema.precision import Quantized
from lockstep.runs.folder import FORMAT_VERSION, RunFolder
from lockstep.runs.upgrade import KEPT_WHEN_AUTO, with_defaults_of

if TYPE_CHECKING:
    from lockstep.experiments.running.manifest import SweepManifest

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


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in what sweep.json has gained since format 1."""
    jobs = [{"folder": str(number), "rungs": {}} | job for number, job in enumerate(stored["jobs"])]
    return {"first_format": stored["format_version"]} | stored | {"jobs": jobs}


def recorded_modules(record: dict[str, Any], config: Config, from_files: Collection[str]) -> dict[str, Any]:
    """The modules in own_code.json. Format 2 recorded only the module of each `_target_`, under its group's name."""
    modules = dict(record.get("modules", {}))
    for group, section in config:
        is_recorded = isinstance(section, Target) and group in record and group not in from_files
        if is_recorded and not str(section.target).startswith("lockstep."):
            modules[str(section.target).rpartition(".")[0]] = {"file": "", "digest": record[group]}
    return modules


def earlier_digest(file: Path) -> str:
    """Format 2 knew code by its bytes."""
    return hashlib.sha256(file.read_bytes()).hexdigest()


def as_begun(config: Config, frozen: dict[str, Any] | None, sweep: "SweepManifest") -> Config:
    """Give a resumed run the defaults that it began with, where those have changed since.

    A new job of an earlier format's sweep gets that format's defaults, since it will share a mean with the old jobs.
    """
    config = _before_retuning(config, frozen, sweep)
    if not frozen and sweep.first_format < FORMAT_VERSION:
        frozen = with_defaults_of(sweep.first_format, config.plain())
    if not frozen:
        return config
    for key in KEPT_WHEN_AUTO:
        group, name = key.split(".")
        if getattr(section := getattr(config, group), name, None) == "auto" and name in frozen[group]:
            config = config.model_copy(update={group: section.model_copy(update={name: frozen[group][name]})})
    if config.normalize_images == "auto":
        config = config.model_copy(update={"normalize_images": frozen["normalize_images"]})
    if not (frozen["precision"].get("linear_only") and isinstance(config.precision, Quantized)):
        return config
    return config.model_copy(update={"precision": config.precision.model_copy(update={"linear_only": True})})


def kept_settings(config: Config) -> str:
    """What a job keeps from when it began. Those that differ in it cannot share a stack."""
    kept = [getattr(getattr(config, group), name, None) for group, name in (key.split(".") for key in KEPT_WHEN_AUTO)]
    return repr((getattr(config.precision, "linear_only", False), config.normalize_images, kept))


def _before_retuning(config: Config, frozen: dict[str, Any] | None, sweep: "SweepManifest") -> Config:
    """The config with a recipe's earlier values, if the run began with all of them and the config has all of today's.

    A sweep's new job follows the jobs that have begun, since it will be compared with them. Any other difference may
    be one that the user means, and is refused as usual.
    """
    new = named_leaves(config.plain(), ".")
    swept = {key.lstrip("+") for key in sweep.keys}
    for changes in _RETUNED.values():
        is_swept = any({key, key.removesuffix(".name")} & swept for key in changes)
        if is_swept or any(new.get(key) != today for key, (_, today) in changes.items()):
            continue
        begun = [frozen] if frozen else filter(None, (RunFolder(folder).config() for folder in sweep.run_folders()))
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
