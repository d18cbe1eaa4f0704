"""A copy of the code as it is now, so that a job that waits in a queue runs what was submitted."""

import os
import shutil
from pathlib import Path

import lockstep
from lockstep.core.errors import UserError
from lockstep.runs.provenance import COMMIT_FILE, provenance

OURS, YOURS = "lockstep", "yours"  # the two folders of a snapshot
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "summary.json", "sweep.json")  # mark environments and results
_MOST_FILES = 10_000


def snapshot(target: Path, own_code: bool) -> None:
    """Copy Lockstep to `target` and, with `own_code`, every Python file under the current folder."""
    package = Path(lockstep.__file__).parent
    shutil.copytree(package, target / OURS / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    if commit := provenance()["git_commit"]:
        (target / OURS / COMMIT_FILE).write_text(commit)
    (target / YOURS).mkdir()
    for file in _python_files(target) if own_code else ():
        (target / YOURS / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / YOURS / file)


def _python_files(target: Path) -> list[Path]:
    found: list[Path] = []
    for folder, subfolders, files in os.walk("."):
        if (folder != "." and any(mark in files + subfolders for mark in _NOT_CODE)) or target.samefile(folder):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name.isidentifier()]
        found += [Path(folder, name) for name in files if name.endswith(".py") and Path(folder, name).is_file()]
        if len(found) > _MOST_FILES:
            raise UserError(
                f"There are over {_MOST_FILES:,} Python files to copy here. Submit from your project's folder."
            )
    return found
