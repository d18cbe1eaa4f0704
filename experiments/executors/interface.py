"""A job is a function from settings to a run folder, and an executor runs jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from lockstep.experiments.running.manifest import Point
from lockstep.experiments.schema import Config


@dataclass(frozen=True)
class Job:
    config: Config
    number: int = 0  # in its sweep
    point: Point = field(default_factory=dict)  # over the keys that this command sweeps
    folder: str = ""  # within the sweep's
    hydra_settings: Sequence[str] = ()  # those in use that only a launcher of Hydra's carries out
    is_done: bool = False  # an earlier command has finished it

    @property
    def path(self) -> Path:
        return Path(self.config.output_dir)

    @property
    def function(self) -> str:
        """The name of what runs the job, by which any process can find it.

        It takes the configs of a stack, leaves a run folder for each, and returns False if a signal has stopped it.
        It must follow from the config alone, because Hydra's launchers compose each job anew.
        """
        if self.config.script.command:
            return "lockstep.experiments.running.script:run_script"
        return "lockstep.experiments.running.jobs:run_together"


Stack = Sequence[Job]  # jobs that one call of their function runs together


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> bool:
        """Run the jobs that are not done. Their folders tell how they ended. False if some are left to a queue."""


class Stopped(KeyboardInterrupt):
    """A signal has come, and the jobs have saved and stopped."""


class HydraSetup(NamedTuple):
    """What Hydra gives a sweeper."""

    context: HydraContext
    task: TaskFunction
    config: DictConfig

    @property
    def names_a_launcher(self) -> bool:
        return not self.config.hydra.launcher._target_.endswith(".BasicLauncher")


@dataclass(frozen=True)
class Sweep:
    """What an executor knows of the sweep that its jobs belong to. Without one, it raises a job's error."""

    folder: Path
    overrides: Callable[[Point], list[str]]  # gives a job's command line
    enter: Callable[[Job], None]  # makes `HydraConfig.get()` a job's own, for the user's code
    note_error: Callable[[Stack, str], None]  # a job may fail before it has a folder to say so in
    after_job: str  # names a function of the sweep's folder, which a job calls if it can outlive the command
    hydra: HydraSetup | None = None  # if Hydra's launchers may start the jobs

    def hydra_can_start(self, job: Job) -> bool:
        return self.hydra is not None and job.config.launcher.name not in ("fused", "slurm")
