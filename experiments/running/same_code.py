"""A run knows the files of the user's own model, data, loss and so on by their contents, and warns of an edit.

An edit is not refused, since it may be the fix that a failed run was waiting for.
"""

import hashlib
import json
import logging
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.runs.folder import RunFolder

log = logging.getLogger("lockstep.jobs")

_STEM = "own_code"


def keep_code(folder: RunFolder, config: Config) -> None:
    """Record the digests of the files with which a run begins."""
    (folder.path / f"{_STEM}.json").unlink(missing_ok=True)
    if files := _files(config):
        folder.keep(_STEM, {group: _digest(file) for group, file in files.items()})


def check_code(folder: RunFolder, config: Config) -> None:
    """Warn of each file that has changed since the run began."""
    for file in edited_files(folder, config):
        _warn_once(file)


def edited_files(folder: RunFolder, config: Config) -> list[Path]:
    with suppress(FileNotFoundError, ValueError):
        before = json.loads((folder.path / f"{_STEM}.json").read_bytes())
        files = _files(config)
        return [file.absolute() for group, file in files.items() if before.get(group) not in (None, _digest(file))]
    return []


@cache  # for the other jobs of a sweep
def _warn_once(file: Path) -> None:
    log.warning(
        f"{file} has changed since training began, so the steps taken so far ran other code. "
        "To train from the start, choose another output_dir."
    )


def _files(config: Config) -> dict[str, Path]:
    """The file that each section's `_target_` is in, found without importing it."""
    files = {}
    for group, section in config:
        if isinstance(section, Target) and section.target:
            from lockstep.modules.spec import COPIES  # which imports torch

            module = section.target.rpartition(".")[0].replace(".", "/")
            places = [Path(entry, f"{module}.py") for entry in sys.path]
            if section.file:
                places = [Path(COPIES.get(section.file, section.file))]
            if file := next(filter(Path.is_file, places), None):
                files[group] = file
    return files


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
