"""A job is known by its settings. So a command finds the jobs that earlier ones began, and new jobs get new numbers."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePath
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.trees import named_leaves
from lockstep.experiments.config.overrides import meaning, spelled
from lockstep.experiments.executors import Job
from lockstep.experiments.running.manifest import MANIFEST, JobEntry, Point, SweepManifest, bare
from lockstep.experiments.running.resuming import unfinished, would_train_alike
from lockstep.experiments.sweeps.grid import Grid
from lockstep.runs.folder import RunFolder, locked


class Numbering:
    """Adds one command's jobs to the folder's manifest, which it does not write."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._as_read = self._stored()
        is_new = self._as_read is None
        self.manifest = (
            SweepManifest(grid.folder) if is_new else SweepManifest.read_or_recover(grid.folder, grid.arguments)
        )
        self._earlier = list(self.manifest.jobs)
        self._keys = self._widen()
        self._folders = {job.folder for job in self._earlier}
        self._parents = {parent.as_posix() for folder in self._folders for parent in PurePath(folder).parents}
        self._spellings = {(key, meaning(value)): value for job in self._earlier for key, value in job.point.items()}
        self._unclaimed: dict[Hashable, list[int]] = defaultdict(list)  # a list, since a sweep may repeat a value
        for number, job in enumerate(self._earlier):
            self._unclaimed[_identity(job.point)].append(number)

    def _stored(self) -> bytes | None:
        marker = self._grid.folder / MANIFEST
        return marker.read_bytes() if marker.is_file() else None

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        """The manifest is read before the lock is taken, so that a mistake in any job leaves no folder behind."""
        with locked(self._grid.folder):
            if self._stored() != self._as_read:
                raise UserError(f"Another command has just changed {self._grid.folder}. Run this one again.")
            yield

    def _widen(self) -> list[str]:
        """Give the earlier jobs their values of the keys that this command is the first to vary. Returns all keys."""
        keys = self.manifest.keys
        known = set(map(bare, keys))
        added = [key for key in self._grid.swept if bare(key) not in known]
        if self._earlier and "seed" not in map(bare, keys + added):
            seed = self._grid.value_of("seed", self._grid.first_point())
            if self._earlier_values(0, ["seed"])["seed"] != seed:
                added.append("seed")
        values = [self._earlier_values(number, added) for number in range(len(self._earlier))] if added else []
        for job, own in zip(self._earlier, values, strict=False):
            job.point |= own
        return keys + added

    def _earlier_values(self, number: int, keys: Sequence[str]) -> Point:
        """From the job's own config where it has them, since a YAML file may have been edited since."""
        job = self._earlier[number]
        frozen = self._frozen(job)
        return {
            key: spelled(frozen[bare(key)]) if bare(key) in frozen else self._last_command.value_of(key, job.point)
            for key in keys
        }

    def _frozen(self, job: JobEntry) -> dict[str, Any]:
        return named_leaves(RunFolder(self._grid.folder / job.folder).config() or {}, ".")

    @cached_property
    def _last_command(self) -> Grid:
        return self._grid.over(self.manifest.overrides, [job.point for job in self._earlier])

    def jobs(self, points: Iterable[Point]) -> list[Job]:
        jobs = list(map(self._job, points))
        self._check_against_the_rest(jobs)
        return jobs

    def _job(self, point: Point) -> Job:
        given = {bare(key): value for key, value in point.items()}
        whole = {key: given[bare(key)] if bare(key) in given else self._grid.value_of(key, point) for key in self._keys}
        numbers = self._unclaimed.get(_identity(whole), [])
        for number in numbers:
            job = self._grid.job(number, point, self.manifest.jobs[number].folder)
            if would_train_alike(job.config):
                numbers.remove(number)
                return job
        job = self._grid.job(len(self.manifest.jobs), point)
        self._take_folder(job)
        as_before = {key: self._spellings.get((key, meaning(value)), value) for key, value in whole.items()}
        self.manifest.jobs.append(JobEntry(as_before, job.folder))
        return job

    def _take_folder(self, job: Job) -> None:
        path = PurePath(job.folder)
        parents = {parent.as_posix() for parent in path.parents}
        is_outside = not path.parts or path.is_absolute() or ".." in path.parts
        if is_outside or job.folder in self._folders or job.folder in self._parents or parents & self._folders:
            raise UserError(
                f"hydra.sweep.subdir gives job {job.number} the folder '{job.folder}', and each job needs one of its "
                "own within the sweep's. Use ${hydra.job.num} or ${hydra.job.override_dirname} in it."
            )
        self._folders.add(job.folder)
        self._parents |= parents

    def _check_against_the_rest(self, jobs: Sequence[Job]) -> None:
        """Jobs that start now will share a table with those that this command leaves out, and so need their recipe.

        Each is checked against the most similar job that has trained: this command must be able to resume that one.
        """
        if not self._trained:
            return
        new = [self.manifest.jobs[job.number].point for job in jobs if not self._is_trained(job.folder)]
        nearest = {self._most_similar(point) for point in new}
        if left_out := sorted(nearest - {job.number for job in jobs}):
            grid = self._grid.over(self._grid.arguments, [job.point for job in self.manifest.jobs])
            earlier = ((number, self._earlier[number]) for number in left_out)
            unfinished([grid.job(number, job.point, job.folder).config for number, job in earlier])

    def _most_similar(self, point: Point) -> int:
        return next(self._trained[key] for key in self._similarity_keys(point) if key in self._trained)

    @cached_property
    def _trained(self) -> dict[Hashable, int]:
        """For each similarity key, the first job with it that has trained."""
        return {
            key: number
            for number, job in reversed(list(enumerate(self._earlier)))
            if self._is_trained(job.folder)
            for key in self._similarity_keys(job.point)
        }

    def _is_trained(self, folder: str) -> bool:
        run = RunFolder(self._grid.folder / folder)
        return run.is_trained() or run.summary().get("status") == "finished"

    def _similarity_keys(self, point: Point) -> list[Hashable]:
        """What a job may share with another, the closest first: all but the seed, the choices of groups, nothing."""
        setting = {key: value for key, value in point.items() if bare(key) != "seed"}
        choices = {key: value for key, value in point.items() if self._grid.is_group(key)}
        return [_identity(setting), _identity(choices), _identity({})]


def _identity(point: Point) -> Hashable:
    return tuple((key, meaning(value)) for key, value in point.items())
