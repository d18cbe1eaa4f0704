"""Making a record of a script's first steps, and reading one. `inside/store.py` describes the files."""

import os
import shlex
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lockstep import __version__
from lockstep.core.errors import UserError, describe
from lockstep.core.files import replacing, to_json, write_atomically
from lockstep.scripts.attach import last_lines, run_attached
from lockstep.scripts.inside.store import ARCHIVE, FORMAT, HEADER, Document, Draft, Stored

Array = NDArray[np.float64]

_BYTES_AN_ELEMENT = 12  # in each step: the weight before, the gradient, and the weight after
_SHARE_FOR_ELEMENTS = 0.9  # the rest is for the few numbers that stand for each tensor


@dataclass(frozen=True)
class Options:
    steps: int = 5
    megabytes: float = 100
    dropout: bool = True


class Record:
    """A script's first steps. Those are numbered from 1, and ranks from 0."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / HEADER).is_file():
            raise UserError(f"There is no record in {folder}. Make one with lockstep record.")
        try:
            self._stored = Stored(folder)
            header = self._stored.header
            if header["format"] > FORMAT:
                raise UserError(f"The record in {folder} is from a later release of Lockstep. Upgrade to read it.")
            self.steps: int = header["steps"]
            self.ranks: int = header["ranks"]
            self.kept: int = header["kept"]
            self.dropout: bool = header["dropout"]
            self.stopped: bool = header["stopped"]  # or else the script ended by itself
            self.torch: str = header["torch"]
            self._steps = [[self._stored.step(r, s + 1) for s in range(self.steps)] for r in range(self.ranks)]
            self._stored.check()
        except (ValueError, KeyError, TypeError, FileNotFoundError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"The record in {folder} is damaged, so record it again. {describe(error)}") from error

    def step(self, number: int, rank: int = 0) -> Document:
        return self._steps[rank][number - 1]

    def array(self, name: str) -> Array:
        return np.frombuffer(self._stored.read(name), "<f4").astype(np.float64)

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding, in the coarsest arithmetic that the script used."""
        return self.step(self.steps)["roundoff"]

    @property
    def compiled(self) -> bool:
        return self.step(self.steps)["compiled"]

    @cached_property
    def is_sampled(self) -> bool:
        """Whether some trained tensor is too large for all its elements to be kept."""
        return any(
            step["parameters"][key]["size"] > self.kept
            for step in self._steps[0]
            for key, update in step["updates"].items()
            if "before" in update
        )

    @property
    def bytes(self) -> int:
        return sum((self.folder / name).stat().st_size for name in (HEADER, ARCHIVE))


def make_record(
    words: Sequence[str],
    folder: Path,
    log: Path,
    options: Options,
    follow: Record | None = None,
    perturbation: float = 0.0,
) -> Record:
    """Run a command for its first steps. With `follow`, each of them starts from that record's weights.

    A `perturbation` is a relative error that every weight gets before each step.
    """
    with tempfile.TemporaryDirectory(prefix="lockstep-") as temporary:
        draft = Draft(Path(temporary))
        settings = {
            "draft": temporary,
            "command": os.getpid(),
            "steps": options.steps,
            "elements": int(options.megabytes * 1e6 * _SHARE_FOR_ELEMENTS / _BYTES_AN_ELEMENT / options.steps),
            "dropout": options.dropout,
            "follow": str(follow.folder.absolute()) if follow else None,
            "perturbation": perturbation,
        }
        run_attached(words, ".recorder:start", settings, log, seed=0, until=draft.is_complete)
        if problem := draft.problem():
            raise UserError(f"{shlex.join(words)} {problem}")
        if not (first := draft.step(0, 1)):
            raise UserError(
                f"{shlex.join(words)} ended without a step of a torch.optim.Optimizer, so there is nothing to compare. "
                f"{last_lines(log)}"
            )
        header = {
            "format": FORMAT,
            "lockstep": __version__,
            "torch": first["torch"],
            "steps": min(draft.count_steps(rank) for rank in range(first["ranks"])),
            "stopped": draft.is_complete(),
            "ranks": first["ranks"],
            "kept": first["kept"],
            "dropout": options.dropout,
        }
        if not header["steps"]:
            raise UserError(f"Not every rank of {shlex.join(words)} took a step on this machine. Run them all on one.")
        _pack(draft, header, folder)
    return Record(folder)


def _pack(draft: Draft, header: Document, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / ARCHIVE) as partial, zipfile.ZipFile(partial, "w") as archive:
        for file in draft.members():  # without their dates, so that the same steps give the same bytes
            compression = zipfile.ZIP_DEFLATED if file.suffix else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes(), compression)
    write_atomically(folder / HEADER, to_json(header, indent=2))
