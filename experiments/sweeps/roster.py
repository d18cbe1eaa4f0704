"""sweep.json: every job that a sweep's folder has ever been given. A job's number is its place in this list."""

import csv
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.core.errors import UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.report.spreadsheet import inert
from lockstep.runs.folder import FORMAT_VERSION

MARKER = "sweep.json"
TABLE = "results.csv"

Point = dict[str, str]  # swept keys and their values in one job, in Hydra's grammar
ABSENT = ""  # the value of a key that a job's config does not have


class RungScore(NamedTuple):
    """On the validation split."""

    value: float  # of the metric
    cost: float  # the value, turned so that less is better
    loss: float  # which decides a tie


@dataclass
class Listing:
    point: Point  # over every key that any command has swept in this folder
    folder: str  # within the sweep's
    error: str | None = None  # of a job that failed before it had a folder to say so in
    rungs: dict[float, RungScore] = field(default_factory=dict)  # of successive halving, by share of the length


@dataclass
class Roster:
    folder: Path
    overrides: list[str] = field(default_factory=list)  # of the latest command
    jobs: list[Listing] = field(default_factory=list)
    first_format: int = FORMAT_VERSION  # that in which the sweep began, and whose defaults its new jobs get

    @classmethod
    def read(cls, folder: Path) -> "Roster":
        try:
            stored = json.loads((folder / MARKER).read_bytes())
            jobs = [
                Listing(job["point"], job.get("folder", str(number)), job["error"], _rungs(job))
                for number, job in enumerate(stored["jobs"])
            ]
            return cls(folder, stored["overrides"], jobs, stored.get("first_format", stored["format_version"]))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{folder / MARKER} is damaged. Run the sweep's command again, which rewrites it."
            ) from error

    @classmethod
    def read_or_recover(cls, folder: Path, overrides: list[str]) -> "Roster":
        """A damaged roster is made anew from the table, if there is one."""
        with suppress(UserError):
            return cls.read(folder)
        if not (folder / TABLE).is_file():
            return cls(folder, overrides)
        with (folder / TABLE).open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = [{_text(key): _text(cell) for key, cell in row.items()} for row in csv.DictReader(file, restval="")]
        jobs = [
            Listing(dict(takewhile(lambda cell: cell[0] != "status", list(row.items())[1:])), row.get("folder", str(k)))
            for k, row in enumerate(rows)
        ]
        return cls(folder, overrides, jobs)

    @property
    def keys(self) -> list[str]:
        return list(self.jobs[0].point) if self.jobs else []

    def write(self) -> None:
        formats = {"format_version": FORMAT_VERSION, "first_format": self.first_format}
        stored = formats | {"overrides": self.overrides, "jobs": list(map(vars, self.jobs))}
        write_atomically(self.folder / MARKER, to_json(stored), durable=True)


def _rungs(job: dict[str, Any]) -> dict[float, RungScore]:
    return {float(share): RungScore(*score) for share, score in job.get("rungs", {}).items()}


def _text(cell: str) -> str:
    return cell[1:] if cell and inert(cell[1:]) == cell else cell


def sweep_size(run: Path) -> int:
    """The number of jobs in the sweep that a run is a job of, or 0."""
    return len(_sweep_of(run).job_folders)


def sweep_folders(run: Path) -> Iterator[Path]:
    """Those of all jobs in the sweep that a run is a job of, if it is one."""
    sweep = _sweep_of(run)
    return (sweep.folder / folder for folder in sweep.job_folders)


def sweep_keys(run: Path) -> Collection[str]:
    """Those that vary in the sweep that a run is a job of, if it is one."""
    return _sweep_of(run).keys


def sweep_format(run: Path) -> int:
    """The format in which a run's sweep began, or today's."""
    return _sweep_of(run).first_format


class _Sweep(NamedTuple):
    folder: Path
    job_folders: Collection[str] = ()
    first_format: int = FORMAT_VERSION
    keys: Collection[str] = ()


def _sweep_of(run: Path) -> _Sweep:
    for parent in run.parents:
        if (parent / MARKER).is_file():
            status = (parent / MARKER).stat()
            sweep = _read_sweep(parent.absolute(), status.st_mtime_ns, status.st_size)._replace(folder=parent)
            return sweep if run.relative_to(parent).as_posix() in sweep.job_folders else _Sweep(run)
    return _Sweep(run)


@lru_cache(maxsize=1)
def _read_sweep(folder: Path, *_version: int) -> _Sweep:
    """Cached, because every job asks."""
    roster = Roster.read_or_recover(folder, [])
    return _Sweep(folder, dict.fromkeys(job.folder for job in roster.jobs), roster.first_format, roster.keys)
