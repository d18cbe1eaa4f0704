"""sweep.json: every job that a sweep's folder has ever been given. A job's number is its place in this list."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.core.errors import UserError
from lockstep.core.files import inert, to_json, write_atomically
from lockstep.migration.configs import upgrade_manifest
from lockstep.runs.folder import FORMAT_VERSION

MANIFEST = "sweep.json"
TABLE = "results.csv"

Point = dict[str, str]  # swept keys and their values in one job, in Hydra's grammar
ABSENT = ""  # the value of a key that a job's config does not have


def bare(key: str) -> str:
    return key.lstrip("+")


def label(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


class RungScore(NamedTuple):
    """On the validation split."""

    value: float  # of the metric
    cost: float  # the value, turned so that less is better
    loss: float  # which decides a tie


@dataclass
class JobEntry:
    point: Point  # over every key that any command has swept in this folder
    folder: str  # within the sweep's
    error: str | None = None  # of a job that failed before it had a folder to say so in
    rungs: dict[float, RungScore] = field(default_factory=dict)  # of successive halving, by share of the length


@dataclass
class SweepManifest:
    folder: Path
    overrides: list[str] = field(default_factory=list)  # of the latest command
    jobs: list[JobEntry] = field(default_factory=list)
    first_format: int = FORMAT_VERSION  # that in which the sweep began

    @classmethod
    def read(cls, folder: Path) -> "SweepManifest":
        try:
            stored = upgrade_manifest(json.loads((folder / MANIFEST).read_bytes()))
            jobs = [JobEntry(job["point"], job["folder"], job["error"], _rungs(job)) for job in stored["jobs"]]
            return cls(folder, stored["overrides"], jobs, stored["first_format"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{folder / MANIFEST} is damaged. Run the sweep's command again, which rewrites it."
            ) from error

    @classmethod
    def read_or_recover(cls, folder: Path, overrides: list[str]) -> "SweepManifest":
        """A damaged manifest is made anew from the table, if there is one."""
        with suppress(UserError):
            return cls.read(folder)
        if not (folder / TABLE).is_file():
            return cls(folder, overrides)
        with (folder / TABLE).open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = [{_text(key): _text(cell) for key, cell in row.items()} for row in csv.DictReader(file, restval="")]
        points = [dict(takewhile(lambda cell: cell[0] != "status", list(row.items())[1:])) for row in rows]
        jobs = [JobEntry(point, rows[number].get("folder", str(number))) for number, point in enumerate(points)]
        return cls(folder, overrides, jobs)

    @property
    def keys(self) -> list[str]:
        return list(self.jobs[0].point) if self.jobs else []

    def run_folders(self) -> Iterator[Path]:
        return (self.folder / job.folder for job in self.jobs)

    def write(self) -> None:
        formats = {"format_version": FORMAT_VERSION, "first_format": self.first_format}
        stored = formats | {"overrides": self.overrides, "jobs": list(map(vars, self.jobs))}
        write_atomically(self.folder / MANIFEST, to_json(stored), durable=True)


def _rungs(job: dict[str, Any]) -> dict[float, RungScore]:
    return {float(share): RungScore(*score) for share, score in job["rungs"].items()}


def _text(cell: str) -> str:
    return cell[1:] if cell and inert(cell[1:]) == cell else cell


def sweep_of(run: Path) -> SweepManifest:
    """The manifest of the sweep that a run is a job of, or else one without jobs. The caller must not change it."""
    for parent in run.parents:
        if (parent / MANIFEST).is_file():
            status = (parent / MANIFEST).stat()
            manifest, folders = _read_once(parent, parent.absolute(), status.st_mtime_ns, status.st_size)
            return manifest if run.relative_to(parent).as_posix() in folders else SweepManifest(run)
    return SweepManifest(run)


@lru_cache(maxsize=1)
def _read_once(folder: Path, *_version: object) -> tuple[SweepManifest, set[str]]:
    """The result is cached, because every job asks."""
    manifest = SweepManifest.read_or_recover(folder, [])
    return manifest, {job.folder for job in manifest.jobs}
