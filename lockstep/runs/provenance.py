"""Which code produced a run."""

import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lockstep

COMMIT_FILE = "COMMIT"  # in a snapshot, which has no repository to ask


@cache
def provenance() -> dict[str, Any]:
    versions = {"lockstep": lockstep.__version__, "python": platform.python_version()}
    return {"versions": versions | {name: version(name) for name in ("torch", "numpy")}, "git_commit": _commit()}


def _commit() -> str | None:
    """The git commit that this code runs from, with `-dirty` if it was edited. An installed copy has none."""
    root = Path(lockstep.__file__).parents[1]
    if not (root / ".git").exists():
        return (root / COMMIT_FILE).read_text() if (root / COMMIT_FILE).is_file() else None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
