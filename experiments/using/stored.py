"""What the commands that take `run=DIR` share: their arguments, the run that they read, and their output."""

import itertools
import json
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from lockstep.core.errors import UserError, nearest
from lockstep.experiments.config.composition import check_nesting
from lockstep.experiments.config.validation import validate
from lockstep.experiments.running.fingerprints import check_code
from lockstep.experiments.schema import Config
from lockstep.migration.configs import upgrade_data_info
from lockstep.runs.folder import TRANSFORMERS, RunFolder

log = logging.getLogger("lockstep.weights")

if TYPE_CHECKING:
    from lockstep.runs.checkpoints import Checkpoint

_MOST_COMBINATIONS = 1000
_PATHS = ("run", "input", "output")  # taken as they are typed, whatever Hydra's grammar would make of them


def arguments(usage: str | None, keys: Collection[str] | None, words: Sequence[str] | None = None) -> dict[str, Any]:
    """The KEY=VALUE pairs of the command line, which must be among `keys` if those are given. `--help` ends here."""
    if {"-h", "--help"} & set(sys.argv):
        print(usage)
        raise SystemExit(0)
    given: dict[str, Any] = {}
    for argument in sys.argv[1:] if words is None else words:
        key, _, text = argument.partition("=")
        if key.startswith("-"):
            raise UserError(f"This command has no option {key}. --help shows what it takes.")
        if keys is not None and key not in keys:
            raise UserError(f"There is no key {key}. Nearest: {nearest(key, keys)}" if keys else "This takes no keys.")
        if key == "prompt":
            given[key] = text
            continue
        if key in _PATHS and text:
            given[key] = str(Path(text).expanduser())
            continue
        check_nesting([argument])
        override = OverridesParser.create().parse_override(argument)
        if override.is_sweep_override() or override.get_key_element() != override.key_or_group:
            raise UserError(f"This command takes KEY=VALUE with one value, not {argument}. Only evaluate has -m.")
        given[key] = override.value()
    return given


def combinations(words: Sequence[str]) -> list[dict[str, str]]:
    """Of the keys that have several values, each combination, the last key changing fastest."""
    swept: dict[str, list[str]] = {}
    for key, _, text in (word.partition("=") for word in words if "=" in word and not word.startswith("-")):
        if key == "run" and "," in text and not Path(text).expanduser().exists():
            swept[key] = text.split(",")
        elif key not in _PATHS:
            override = OverridesParser.create().parse_override(f"{key}={text}")
            if override.is_sweep_override():
                values = override.sweep_string_iterator() if override.is_discrete_sweep() else ()
                swept[key] = list(itertools.islice(values, _MOST_COMBINATIONS + 1))
    if not 0 < math.prod(map(len, swept.values())) <= _MOST_COMBINATIONS:
        raise UserError(f"-m takes from 1 to {_MOST_COMBINATIONS:,} combinations. List the values, as in a,b.")
    if twice := [key for key in swept if sum(word.partition("=")[0] == key for word in words) > 1]:
        raise UserError(f"{twice[0]} is swept and also given again, which would undo the sweep. Give it once.")
    return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]


@dataclass(frozen=True)
class StoredRun:
    """A run that has weights. Its folder is only read, and nothing in it is unpickled."""

    folder: RunFolder
    frozen: dict[str, Any]
    stem: str  # model or best
    checkpoint: "Checkpoint | None"  # if the weights come from one, as those of a run that has not finished do
    allow_custom: bool

    @classmethod
    def open(cls, given: dict[str, Any]) -> "StoredRun":
        """Takes `run`, `weights`, `allow_custom` and `allow_changed_code` out of a command's arguments."""
        if not given.get("run"):
            raise UserError("This command needs a run folder: add run=DIR.")
        folder = RunFolder(Path(given.pop("run")))
        stem = given.pop("weights", "model")
        if (frozen := folder.config()) is None:
            raise UserError(f"There is no run in {folder.path}. Give the run folder that training printed.")
        if "script" in frozen:
            raise UserError(f"{folder.path} is the run of a script, of whose model and data Lockstep keeps nothing.")
        if stem not in ("model", "best"):
            raise UserError(f"weights must be model or best, not {stem!r}.")
        run = cls(folder, frozen, stem, _checkpoint_to_use(folder, stem), given.pop("allow_custom", False) is True)
        run.permit("model")
        frozen["output_dir"] = str(folder.path)  # it may have moved, and its hashes decide its split
        if frozen["model"].get("library") == "timm":  # the run's own weights follow, so none are fetched or unpickled
            kept = {
                key: value for key, value in frozen["model"].items() if not key.startswith(("pretrained", "checkpoint"))
            }
            frozen["model"] = kept | {"pretrained": False}
        if frozen["model"].get("library") == "transformers":
            # Its copy of the config has the changes that further keys made.
            ours = ("library", "max_length", "freeze", "init_from", "allow_random", "aux_loss")
            kept = {key: frozen["model"][key] for key in ours}
            frozen["model"] = kept | {"name": run._transformers, "pretrained": False}
        frozen["allow_changed_code"] = given.pop("allow_changed_code", False) is True
        return run

    @contextmanager
    def checking_code(self) -> Iterator[None]:
        """Around building the run's model: refuse it if any code that this imports has changed since the training."""
        try:
            yield
        finally:  # an edit is also the likeliest cause of a failure
            check_code(self.folder, self.config, only_imported=True)

    @property
    def file(self) -> Path:
        """The file that has the weights."""
        return self.folder.checkpoints()[self.checkpoint.step] if self.checkpoint else self.folder.weights(self.stem)

    @property
    def step(self) -> int:
        """The step at which the weights were saved."""
        return self.checkpoint.step if self.checkpoint else self.folder.weights_step(self.stem) or 0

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
        size = len(self.config.ensemble.members)
        if self.checkpoint:
            return [str(member) not in self.checkpoint.notes["faults"] for member in range(size)]
        members = self.folder.summary().get("members")
        return [member["status"] != "diverged" for member in members] if members else [True] * size


def _checkpoint_to_use(folder: RunFolder, stem: str) -> "Checkpoint | None":
    """Find the checkpoint to take weights from. None if the file that the run wrote at its end is newest."""
    file = folder.weights(stem)
    has_ended = "test" in folder.summary()
    if file.is_file():
        file.open("rb").close()  # which has the better message for a file that may not be read
        if has_ended and folder.weights_step(stem) is None:
            raise UserError(f"{file} is damaged. Run the training command again, which rewrites it.")
        if has_ended:
            return None

    from lockstep.runs.checkpoints import load_checkpoint

    checkpoint = load_checkpoint(folder.path)
    is_newest = checkpoint and checkpoint.step >= (folder.weights_step(stem) or 0)
    if checkpoint and is_newest and (stem == "model" or checkpoint.notes["best"]):
        cause = f"has no {file.name}" if has_ended else "has not finished"
        log.warning(f"{folder.path} {cause}, so the weights are from its checkpoint of step {checkpoint.step}.")
        return checkpoint
    if not file.is_file():
        needs = "a validation, for which it needs data.val_fraction" if stem == "best" else "its first checkpoint"
        raise UserError(f"There is no {file}, and no checkpoint has such weights. A run has them after {needs}.")
    log.warning(f"{file} is from an earlier end of this run, which has no checkpoint that is as new.")
    return None


def check_output(file: Path, given: Mapping[str, Any], is_ours: Callable[[], bool]) -> None:
    """A command replaces only a file that it wrote itself, which it recognises by the contents."""
    if file.exists() and given.get("overwrite") is not True and not (file.is_file() and is_ours()):
        raise UserError(f"{file} is not a file that this command wrote. Choose another output, or add overwrite=true.")


def json_object(file: Path) -> dict[str, Any]:
    """What a JSON file holds at its top, and nothing for any other file."""
    try:
        with file.open("rb") as content:
            return dict(json.loads(content.read(2**26)).items())
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}
