"""A copy of the code as it is now, so that a job that waits in a queue runs what was submitted."""

import os
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path

import lockstep
from lockstep.core.errors import UserError
from lockstep.runs.provenance import COMMIT_FILE, provenance

OURS, YOURS = "lockstep", "yours"  # the two folders of a snapshot
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "summary.json", "sweep.json")  # mark environments and results
_MOST_FILES = 10_000


def snapshot(target: Path, imported: Collection[Path] | None) -> None:
    """Copy Lockstep to `target` and, if the jobs have `imported` code of the user's, the current folder's Python files.

    A file that git ignores may be private, and is copied only if it has been imported. Modes are kept.
    """
    package = Path(lockstep.__file__).parent
    shutil.copytree(package, target / OURS / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    if commit := provenance()["git_commit"]:
        (target / OURS / COMMIT_FILE).write_text(commit)
    (target / YOURS).mkdir()
    if imported is None:
        return
    files = _python_files(target)
    for file in set(files) - (_ignored(files) - set(imported)):
        for folder in reversed(file.parents):
            (target / YOURS / folder).mkdir(folder.stat().st_mode | stat.S_IRWXU, exist_ok=True)
        shutil.copy(file, target / YOURS / file)


def _ignored(files: Iterable[Path]) -> set[Path]:
    if not shutil.which("git"):
        return set()
    names = b"\0".join(map(os.fsencode, files))
    found = subprocess.run(["git", "check-ignore", "-z", "--stdin"], input=names, capture_output=True, check=False)
    return {Path(os.fsdecode(name)) for name in found.stdout.split(b"\0")}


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
