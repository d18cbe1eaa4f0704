"""A run knows the weights of `model.init_from` by their contents. It does not need them, but notices if they change."""

import json
from contextlib import suppress
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.core.files import file_digest
from lockstep.experiments.schema import Config
from lockstep.runs.folder import RunFolder

_STEM = "init_from"


def keep_start(folder: RunFolder, config: Config) -> None:
    """Record a hash of the starting weights in the folder of a run that begins."""
    (folder.path / f"{_STEM}.json").unlink(missing_ok=True)
    if digest := _digest(config):
        folder.keep(_STEM, {"sha256": digest})


def check_start(folder: RunFolder, config: Config) -> None:
    """Refuse to reuse a finished run if the file that it started from has changed since."""
    if digest := _digest(config):
        with suppress(FileNotFoundError, ValueError):
            if json.loads((folder.path / f"{_STEM}.json").read_bytes()) != {"sha256": digest}:
                raise UserError(
                    f"The weights of {config.model.init_from} have changed since {folder.path} started from them. "
                    "Restore them, or choose another output_dir."
                )


def _digest(config: Config) -> str | None:
    if not isinstance(config.model.init_from, str):
        return None
    path = Path(config.model.init_from).expanduser()
    file = RunFolder(path).weights() if path.is_dir() else path
    return file_digest(file) if file.is_file() else None
