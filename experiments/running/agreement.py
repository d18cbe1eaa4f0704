"""What the ranks must have in common. On several nodes each reads its own disk, where one path may be two files."""

import hashlib
import tempfile
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import lockstep
from lockstep.core.errors import UserError
from lockstep.core.files import PARTIAL
from lockstep.experiments.running.fingerprints import versions_in_use
from lockstep.experiments.schema import Config

if TYPE_CHECKING:
    from lockstep.core.world import World

_SOURCE = (".py", ".cpp", ".h")
_PAUSES = (0, 0.1, 0.4, 1.5, 3)  # seconds before each look, since a network's file system may show a new file late


def check_shared_folder(folder: Path, world: "World") -> None:
    """A rank with a folder of its own would hide its shards of a checkpoint, or resume from another run's."""
    if world.size == 1:
        return
    with nullcontext() if world.rank else tempfile.NamedTemporaryFile(dir=folder, suffix=PARTIAL) as marker:
        name = world.gather(marker and Path(marker.name).name)[0]
        seen = world.gather(_appears(folder / str(name)))
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see the folder {folder} of rank 0. "
            "Give an output_dir that has the same path on all nodes, on a file system that they share."
        )


def _appears(file: Path) -> bool:
    for pause in _PAUSES:
        time.sleep(pause)
        if file.exists():
            return True
    return False


def check_same_code(config: Config, world: "World") -> None:
    """Compare what two ranks have both used, since a rank may import a module that another has no need of."""
    if world.size == 1 or config.allow_changed_code:
        return
    import torch

    own = {"torch": torch.__version__, "Lockstep": _lockstep_digest()} | versions_in_use(config)
    first: dict[str, tuple[int, str]] = {}
    for rank, versions in enumerate(world.gather(own)):
        for name, version in versions.items():
            other, expected = first.setdefault(name, (rank, version))
            if version != expected:
                raise UserError(
                    f"Ranks {other} and {rank} have different versions of {name}. Give every node the same. "
                    "If the difference does not matter, add allow_changed_code=true."
                )


@cache
def _lockstep_digest() -> str:
    """Part by part, since some are links."""
    root = Path(lockstep.__file__).parent
    files = sorted(file for part in root.iterdir() for file in part.rglob("*") if file.suffix in _SOURCE)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
