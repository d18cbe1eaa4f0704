"""The run folder of a script: what it stores, and when it is reused. A script is never resumed, only run again."""

from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.config.script_words import placeholders
from lockstep.experiments.running.fingerprints import check_code
from lockstep.experiments.schema import Config
from lockstep.runs.folder import PAGE, RunFolder, contents

_OURS = {"config.yaml", "summary.json", "own_code.json", "slurm", PAGE}


def stored(config: Config) -> dict[str, Any]:
    """The config as it stands in the run folder: for a script, without the trainer's settings."""
    values = config.plain()
    keys = ("seed", "output_dir", "script", "precision", "launcher") if config.script.command else values
    return {key: values[key] for key in keys}


def script_is_done(config: Config) -> bool:
    """Other settings are refused where they would replace a result, or meet the files that the script has left."""
    folder = RunFolder(Path(config.output_dir))
    if not (frozen := folder.config()):
        return False
    if "script" not in frozen:
        raise UserError(f"{folder.path} holds a run of Lockstep's own trainer. Choose another output_dir.")
    summary = folder.summary()
    is_finished = summary.get("status") == "finished"
    may_be_queued = "slurm_job" in summary and summary["status"] in ("queued", "running")
    if is_finished or may_be_queued or (summary.get("steps") and set(contents(folder.path)) - _OURS):
        then, now = (_settings(values) for values in (frozen, stored(config)))
        if changed := [key for key in then | now if then.get(key) != now.get(key)]:
            shown = ["precision.name"] if "precision.name" in changed else changed
            lines = "".join(f"\n  {key}: {then.get(key)} there, {now.get(key)} now" for key in shown)
            raise UserError(
                f"{folder.path} holds a run with other settings.{lines}\nRestore these, or choose another output_dir."
            )
    if is_finished:
        check_code(folder, config)
    return is_finished


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    leaves = named_leaves({key: config[key] for key in ("seed", "script", "precision")}, ".")
    return {key: value for key, value in leaves.items() if key != "script.parallel"}


def may_save_to_one_place(config: Config) -> bool:
    return bool(config.script.command) and "output_dir" not in placeholders(str(config.script.command))


def own_files(folder: Path) -> dict[Path, bytes]:
    return {folder / name: (folder / name).read_bytes() for name in _OURS if (folder / name).is_file()}


def take_back(folder: Path, before: dict[Path, bytes]) -> None:
    """A file that the script has written under one of our names is kept, with `script.` before its name."""
    for file, content in own_files(folder).items():
        if before.get(file) != content:
            file.replace(file.with_name(f"script.{file.name}"))
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in before.items():
        if not file.exists():
            file.write_bytes(content)
