"""What the commands that take `run=DIR` share: their arguments, and the run that they read."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema import Config
from lockstep.runs.folder import TRANSFORMERS, RunFolder
from lockstep.runs.upgrade import upgrade_data_info

_PATHS = ("run", "input", "output")  # taken as they are typed, whatever Hydra's grammar would make of them


def arguments(usage: str | None, keys: Collection[str] | None) -> dict[str, Any]:
    """The KEY=VALUE pairs of the command line, which must be among `keys` if those are given. `--help` ends here."""
    if {"-h", "--help"} & set(sys.argv):
        print(usage)
        raise SystemExit(0)
    given: dict[str, Any] = {}
    for argument in sys.argv[1:]:
        key, _, text = argument.partition("=")
        if keys is not None and key not in keys:
            raise UserError(f"There is no key {key}. Nearest: {nearest(key, keys)}" if keys else "This takes no keys.")
        if key == "prompt":
            given[key] = text
            continue
        if key in _PATHS and text:
            given[key] = str(Path(text).expanduser())
            continue
        override = OverridesParser.create().parse_override(argument)
        if override.is_sweep_override() or override.get_key_element() != override.key_or_group:
            raise UserError(f"This command takes KEY=VALUE with one value, not {argument}.")
        given[key] = override.value()
    return given


@dataclass(frozen=True)
class StoredRun:
    """A run that has weights. Its folder is only read, and nothing in it is unpickled."""

    folder: RunFolder
    frozen: dict[str, Any]
    file: Path  # of the weights
    allow_custom: bool

    @classmethod
    def open(cls, given: dict[str, Any]) -> "StoredRun":
        """Takes `run`, `weights` and `allow_custom` out of a command's arguments."""
        if not given.get("run"):
            raise UserError("This command needs a run folder: add run=DIR.")
        folder, stem = RunFolder(Path(given.pop("run"))), given.pop("weights", "model")
        if (frozen := folder.config()) is None:
            raise UserError(f"There is no run in {folder.path}. Give the run folder that training printed.")
        if stem not in ("model", "best"):
            raise UserError(f"weights must be model or best, not {stem!r}.")
        if not (file := folder.path / f"{stem}.safetensors").is_file():
            raise UserError(f"There is no {file}. A run writes it when it finishes; best also needs data.val_fraction.")
        run = cls(folder, frozen, file, given.pop("allow_custom", False) is True)
        run.permit("model")
        if frozen["model"].get("library") == "timm":  # the run's own weights follow, so none are fetched or unpickled
            kept = {
                key: value for key, value in frozen["model"].items() if not key.startswith(("pretrained", "checkpoint"))
            }
            frozen["model"] = kept | {"pretrained": False}
        if frozen["model"].get("library") == "transformers":
            # Its copy of the config has the changes that further keys made.
            kept = {key: frozen["model"][key] for key in ("library", "max_length", "freeze", "init_from")}
            frozen["model"] = kept | {"name": run._transformers, "pretrained": False}
        return run

    @property
    def _transformers(self) -> str:
        return str((self.folder.path / TRANSFORMERS).absolute())

    def permit(self, group: str) -> None:
        """Refuse to import what this section names, unless the user has allowed it."""
        if (target := self.frozen[group].get("_target_")) and not self.allow_custom:
            raise UserError(f"This run would import and call {target}. If you trust it, add allow_custom=true.")

    @property
    def config(self) -> Config:
        return validate(self.frozen)

    @property
    def data_info(self) -> dict[str, Any]:
        if (data_info := self.folder.data_info()) is None:
            raise UserError(f"{self.folder.path} has lost its data.json. Restore it.")
        if (data_info.get("vocabulary") or {}).get("tokenizer"):
            data_info["vocabulary"]["tokenizer"] = self._transformers
        return upgrade_data_info(data_info)

    @property
    def voting(self) -> list[bool]:
        """For each member, whether it did not diverge."""
        members = self.folder.summary().get("members")
        return [m["status"] != "diverged" for m in members] if members else [True] * len(self.config.ensemble.members)
