"""What it means to run a command again in a folder that it has used.

A resumed run may change some settings that can move its weights, which are called its conditions. A sweep reuses a job
only if it has trained under the command's conditions, and its tables show those in which its jobs differ.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lockstep.core.environment import expanded
from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.config.overrides import spelled
from lockstep.experiments.running.fingerprints import check_code, check_data, check_start, source_of
from lockstep.experiments.running.manifest import bare, sweep_of
from lockstep.experiments.running.script_folder import script_is_done
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Own
from lockstep.launch.dist_env import dist_env
from lockstep.migration import configs as stored_configs
from lockstep.runs.folder import RunFolder

# Where and how loudly a job runs. A name without a dot covers its whole section.
_FREE = {
    *("output_dir", "allow_changed_code", "accelerator", "launcher", "engine", "logger", "sweep", "search"),
    *("data.root", "data.download"),
    *("train.compile", "train.eval_batch_size", "train.eval_every", "train.log_every"),
    *("train.checkpoint_every", "train.checkpoint_minutes", "train.deterministic", "train.sync_batchnorm"),
    "train.split_loss",
    "train.allow_side_effects",
}
# A finished run trains further, or is checked against the new `train.min_accuracy`.
_ENDING = {"train.epochs", "train.max_steps", "train.min_accuracy", "search.share"}
_LENGTH = ("train.epochs", "train.max_steps")  # a job that is shorter than the command's trains on
_AS_THE_MODEL_GETS_IT = ("inputs", "mean", "std")  # these follow from the rest of data.json and from the model


def unfinished(configs: Sequence[Config]) -> list[Config]:
    """The jobs that are not done. Those that are must still have the data that they were trained on."""
    done = list(map(is_done, configs))
    check_data_of(config for config, is_finished in zip(configs, done, strict=True) if is_finished)
    return [config for config, is_finished in zip(configs, done, strict=True) if not is_finished]


def check_data_of(configs: Iterable[Config]) -> None:
    """Without building a training, refuse the jobs that have trained on other contents of the user's data."""
    known: dict[str, dict[str, Any]] = {}  # so that each data set is read once
    for config in configs:
        folder = RunFolder(Path(config.output_dir))
        if isinstance(config.data, Own) and folder.is_trained():
            from lockstep.experiments.builders.datasets import build_data  # which imports torch

            config = effective(config)
            if (source := source_of(config.plain())) not in known:
                info = build_data(config).info()
                known[source] = {key: value for key, value in info.items() if key not in _AS_THE_MODEL_GETS_IT}
            check_data(folder, known[source])


def is_done(config: Config) -> bool:
    """Whether the job's folder already holds all that the config asks for. One that it cannot go on from is refused."""
    if config.script.command:
        return script_is_done(config)
    folder = RunFolder(Path(config.output_dir))
    frozen = binding_config(folder)
    if frozen is None:
        return False
    config = _as_begun(config, frozen)
    changes = _changes(frozen, config.plain())
    _check_settings(config, frozen, changes)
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


def effective(config: Config) -> Config:
    """The config that a job trains with, which keeps the defaults that its run or its sweep began with."""
    if config.script.command:
        return config
    return _as_begun(config, binding_config(RunFolder(Path(config.output_dir))))


def kept_settings(config: Config) -> str:
    """Jobs that differ in this cannot share a stack."""
    return repr(stored_configs.kept_settings(config.plain()))


def _as_begun(config: Config, frozen: dict[str, Any] | None) -> Config:
    """A sweep's new job follows the jobs that have begun, since it will be compared with them."""
    sweep = sweep_of(Path(config.output_dir))
    plain = config.plain()

    def begun() -> Iterable[dict[str, Any]]:
        return [frozen] if frozen else filter(None, (RunFolder(folder).config() for folder in sweep.run_folders()))

    kept = stored_configs.before_retuning(plain, set(map(bare, sweep.keys)), begun)
    for key, value in (kept | stored_configs.as_begun(plain, frozen, sweep.first_format)).items():
        group, _, name = key.partition(".")
        section = getattr(config, group).model_copy(update={name: value}) if name else value
        config = config.model_copy(update={group: section})
    if frozen:  # the command that began a run resumes it, also with a key that has turned out to be unused
        then, now = named_leaves(frozen, "."), named_leaves(plain, ".")
        config = config.model_copy(update={"typed_keys": [k for k in config.typed_keys if then.get(k) != now.get(k)]})
    return config


def binding_config(folder: RunFolder) -> dict[str, Any] | None:
    """The frozen config, unless the run has nothing to lose, as after a divergence before its first checkpoint."""
    frozen = folder.config()
    if frozen and "script" in frozen:
        raise UserError(f"{folder.path} holds the run of a script. Choose another output_dir.")
    summary = folder.summary()
    may_be_queued = "slurm_job" in summary and summary["status"] in ("queued", "running")
    return frozen if frozen and (folder.is_trained() or "test" in summary or may_be_queued) else None


def conditions_of(folder: RunFolder) -> dict[str, str]:
    """The conditions under which a job has trained."""
    summary = folder.summary()
    if "device" not in summary or not (frozen := folder.config()):
        return {}
    ranks = 1 if summary["engine"] == "member_parallel" else summary["world_size"]
    return _conditions(frozen, ranks, summary["device"].partition(":")[0])


def would_train_alike(config: Config) -> bool:
    """Whether a new job with this config would train as the one in its folder has."""
    folder = RunFolder(Path(config.output_dir))
    then = conditions_of(folder) if folder.is_trained() else {}
    if not then:
        return True
    ranks = config.launcher.ranks or (own.size if (own := dist_env()) else 1)
    if ranks > 1 and len(config.ensemble.members) > 1 and then["ranks"] == "1":  # which divide the members
        ranks = 1
    device = config.accelerator.name
    is_open = device == "auto" or then["device"].startswith(device)
    now = _conditions(effective(config).plain(), ranks, then["device"] if is_open else device)
    return all(now[key] == value for key, value in then.items() if key not in _LENGTH)


def _conditions(config: dict[str, Any], ranks: int, device: str) -> dict[str, str]:
    ranks = 1 if config["launcher"]["name"] == "fused" else ranks
    return {key: spelled(config["train"][key.partition(".")[2]]) for key in (*_LENGTH, "train.accumulate")} | {
        "train.sync_batchnorm": spelled(ranks == 1 or config["train"]["sync_batchnorm"] is not False),
        "accelerator.tf32": spelled(config["accelerator"].get("tf32", False)),
        "device": device,
        "ranks": str(ranks),
    }


def _check_settings(config: Config, frozen: dict[str, Any], changes: dict[str, tuple[Any, Any]]) -> None:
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
    length = "train.max_steps" if (RunFolder(folder).data_info() or {}).get("endless") else "train.epochs"
    decays = schedule not in ("constant", "custom")
    if length in changes and (decays or config.data.shrink_until):
        before, now = changes[length]
        spread = f"a {schedule} schedule" if decays else "data.shrink_until"
        raise UserError(
            f"{folder} has {spread} over {length}={before}, and {now} would "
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


def is_same_file(first: object, second: object) -> bool:
    """Whether two values of a key are spellings of one path."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    try:
        return Path(first).expanduser().samefile(Path(second).expanduser())
    except (OSError, RuntimeError):  # the second for an unknown ~user
        return False


def _names_data(key: str, config: dict[str, Any]) -> bool:
    """Whether the key says where the data is. Its contents are compared in place of it."""
    section, _, name = key.partition(".")
    if section != "data":
        return False
    is_argument = config["data"]["name"] == "custom" and name not in ("name", "_target_")
    return name in ("path", "test_path") or (is_argument and os.path.exists(str(config["data"].get(name))))  # noqa: PTH110
