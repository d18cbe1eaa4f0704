"""What it means to run a command again in a folder that it has used."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lockstep.core.environment import expanded
from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.running.retuned import before_retuning
from lockstep.experiments.running.same_code import check_code
from lockstep.experiments.running.same_data import is_same_file, read_and_check_data
from lockstep.experiments.running.same_start import check_start
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Own
from lockstep.experiments.schema.precision import Quantized
from lockstep.experiments.sweeps.roster import sweep_format
from lockstep.runs.folder import FORMAT_VERSION, RunFolder
from lockstep.runs.upgrade import KEPT_WHEN_AUTO, with_defaults_of

# Where and how loudly a job runs. A name without a dot covers its whole section.
_FREE = {
    *("output_dir", "allow_changed_code", "accelerator", "launcher", "engine", "logger", "sweep", "search"),
    *("data.root", "data.download"),
    *("train.compile", "train.eval_batch_size", "train.eval_every", "train.log_every"),
    *("train.checkpoint_every", "train.checkpoint_minutes", "train.deterministic", "train.sync_batchnorm"),
    "train.split_loss",
}
# A finished run trains further, or is checked against the new `train.min_accuracy`.
_ENDING = {"train.epochs", "train.max_steps", "train.min_accuracy", "search.share"}


def unfinished(configs: Sequence[Config]) -> list[Config]:
    """The jobs that are not done. Those that are must still have the data that they were trained on."""
    done = list(map(is_done, configs))
    check_data_of(config for config, is_finished in zip(configs, done, strict=True) if is_finished)
    return [config for config, is_finished in zip(configs, done, strict=True) if not is_finished]


def check_data_of(configs: Iterable[Config]) -> None:
    """Without building a training, refuse the jobs that have trained on other contents of the user's data."""
    folders = ((config, RunFolder(Path(config.output_dir))) for config in configs if isinstance(config.data, Own))
    read_and_check_data(as_begun(config, folder.config()) for config, folder in folders if folder.is_trained())


def is_done(config: Config) -> bool:
    """Whether the job's folder already holds all that the config asks for. One that it cannot go on from is refused."""
    folder = RunFolder(Path(config.output_dir))
    frozen = binding_config(folder)
    if frozen is None:
        return False
    config = as_begun(config, frozen)
    changes = _changes(frozen, config.plain())
    _check_recipe(config, frozen, changes)
    check_code(folder, config)
    if not changes and folder.is_complete():
        check_start(folder, config)
        return True
    if folder.is_trained() and not folder.checkpoints():
        raise UserError(
            f"{folder.path} has trained weights and no checkpoint to go on from, so this command would replace them. "
            "Restore its checkpoints, choose another output_dir, or delete the folder to train from the start."
        )
    return False


def check_length(folder: RunFolder, done: int, last: int) -> None:
    """Refuse to end before the checkpoint of step `done`, or before the weights that are there."""
    taken = max(done, folder.weights_step() or 0)
    if taken > last:
        raise UserError(
            f"{folder.path} has taken {taken} steps, and this command ends at {last}. "
            "Raise train.epochs or train.max_steps, or choose another output_dir."
        )


def as_begun(config: Config, frozen: dict[str, Any] | None) -> Config:
    """Give a resumed run the defaults that it began with, where those have changed since.

    A new job of an earlier format's sweep gets that format's defaults, since it will share a mean with the old jobs.
    """
    config = before_retuning(config, frozen)
    if not frozen and (version := sweep_format(Path(config.output_dir))) < FORMAT_VERSION:
        frozen = with_defaults_of(version, config.plain())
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


def binding_config(folder: RunFolder) -> dict[str, Any] | None:
    """The frozen config, unless the run has nothing to lose, as after a divergence before its first checkpoint."""
    frozen = folder.config()
    summary = folder.summary()
    may_be_queued = "slurm_job" in summary and summary["status"] in ("queued", "running")
    return frozen if frozen and (folder.is_trained() or "test" in summary or may_be_queued) else None


def _check_recipe(config: Config, frozen: dict[str, Any], changes: dict[str, tuple[Any, Any]]) -> None:
    folder = Path(config.output_dir)
    schedule = config.schedule.name
    refused = {key: change for key, change in changes.items() if key not in _ENDING}
    train, then = config.train, frozen["train"]
    if train.patience and then["patience"] and train.patience > then["patience"]:
        del refused["train.patience"]  # the run goes on, as it would have
    if (train.patience or train.restores_best) and then["eval_every"] != train.eval_every:  # which picks the result
        refused["train.eval_every"] = then["eval_every"], train.eval_every
    if refused:
        renamed = {key.partition(".")[0] for key in refused if key.endswith(".name")}  # these explain their sections
        shown = [key for key in refused if key.endswith(".name") or key.partition(".")[0] not in renamed]
        lines = "".join(f"\n  {key}: {refused[key][0]} there, {refused[key][1]} now" for key in shown)
        raise UserError(
            f"{folder} holds a run with other settings.{lines}\nRestore these, or choose another output_dir."
        )
    if "train.epochs" in changes and (schedule != "constant" or config.data.shrink_until):
        before, now = changes["train.epochs"]
        spread = "data.shrink_until" if schedule == "constant" else f"a {schedule} schedule"
        raise UserError(
            f"{folder} has {spread} over train.epochs={before}, and {now} would "
            "change the steps already taken. Restore it, or choose another output_dir."
        )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old = named_leaves(before, ".")
    new = named_leaves(now, ".")

    def is_free(key: str) -> bool:
        if key in _ENDING:
            return False
        if key == "train.accumulate":  # unless a layout adds up the gradients of the micro-batches
            return new["layout.reduction"] == "mean"
        if key == "task":  # which only confirms what the labels say, unless it gives the model one logit
            return "binary" not in (old[key], new[key])
        has_moved = _names_data(key, now) and isinstance(old.get(key), str) and isinstance(new.get(key), str)
        if has_moved or key in _FREE or key.partition(".")[0] in _FREE:
            return True
        return is_same_file(old.get(key), new.get(key)) or old.get(key) == expanded(new.get(key))

    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key) and not is_free(key)}


def _names_data(key: str, config: dict[str, Any]) -> bool:
    """Whether the key says where the data is. Its contents are compared in place of it."""
    section, _, name = key.partition(".")
    if section != "data":
        return False
    is_argument = config["data"]["name"] == "custom" and name not in ("name", "_target_")
    return name in ("path", "test_path") or (is_argument and os.path.exists(str(config["data"].get(name))))  # noqa: PTH110
