"""What it means to run a command again in a folder that it has used."""

import json
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.files import to_json
from lockstep.core.trees import named_leaves
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.precision import Quantized
from lockstep.runs.folder import RunFolder

# Where and how loudly a job runs, and `task`, whose effect is in data.json.
# A name without a dot covers its whole section.
_FREE = {
    *(
        "output_dir",
        "task",
        "accelerator",
        "launcher",
        "engine",
        "logger",
        "sweep",
        "search",
        "data.root",
        "data.download",
    ),
    *("train.compile", "train.eval_batch_size", "train.eval_every", "train.checkpoint_every", "train.log_every"),
    *("train.deterministic", "train.sync_batchnorm"),
}
# A finished run trains further, or is checked against the new `train.min_accuracy`.
_ENDING = {"train.epochs", "train.max_steps", "train.min_accuracy"}


def is_done(config: Config) -> bool:
    """Whether the job's folder already holds all that the config asks for. One with another recipe is refused."""
    folder = RunFolder(Path(config.output_dir))
    frozen = folder.config()
    if frozen is None:
        return False
    changes = _changes(frozen, as_begun(config, frozen).plain())
    refused = {key: change for key, change in changes.items() if key not in _ENDING}
    if config.train.patience and (patience := frozen["train"]["patience"]):
        if config.train.patience > patience:  # the run goes on, as it would have
            del refused["train.patience"]
        if frozen["train"]["eval_every"] != config.train.eval_every:  # which then decides where it stops
            refused["train.eval_every"] = frozen["train"]["eval_every"], config.train.eval_every
    if refused:
        renamed = {key.partition(".")[0] for key in refused if key.endswith(".name")}  # these explain their sections
        shown = [key for key in refused if key.endswith(".name") or key.partition(".")[0] not in renamed]
        lines = "".join(f"\n  {key}: {refused[key][0]} there, {refused[key][1]} now" for key in shown)
        raise UserError(
            f"{folder.path} holds a run of another recipe.{lines}\nRestore these, or choose another output_dir."
        )
    if "train.epochs" in changes:
        before, now = changes["train.epochs"]
        if config.schedule.name != "constant":
            raise UserError(
                f"{folder.path} has a {config.schedule.name} schedule over train.epochs={before}, and {now} would "
                "change the steps already taken. Restore it, or choose another output_dir."
            )
    return not changes and folder.summary().get("status") == "finished"


def as_begun(config: Config, frozen: dict[str, Any] | None) -> Config:
    """A run keeps its images' normalisation. One that began by converting only plain linear layers keeps to those."""
    if frozen and config.normalize_images == "auto":
        config = config.model_copy(update={"normalize_images": frozen["normalize_images"]})
    if not (frozen and frozen["precision"].get("linear_only") and isinstance(config.precision, Quantized)):
        return config
    return config.model_copy(update={"precision": config.precision.model_copy(update={"linear_only": True})})


def check_data(folder: RunFolder, data_info: dict[str, Any]) -> None:
    """Refuse to go on with data that is not what the run began with."""
    before = folder.data_info() or {}  # an earlier format has fewer keys
    now = json.loads(to_json(data_info))
    if changed := [key for key, value in before.items() if now[key] != value]:
        raise UserError(
            f"The data has changed since {folder.path} began, in its {changed[0]}. "
            "Restore it, or choose another output_dir."
        )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = named_leaves(before, "."), named_leaves(now, ".")
    keys = (key for key in old | new if key not in _FREE and key.partition(".")[0] not in _FREE)
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}
