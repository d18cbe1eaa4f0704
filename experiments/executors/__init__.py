"""Running jobs where their launcher says. A sweep knows only the names that are given here."""

from pathlib import Path
from pkgutil import resolve_name

from lockstep.experiments.executors.hydra_launcher import HydraLauncher
from lockstep.experiments.executors.interface import Executor, HydraSetup, Job, Stack, Stopped, Sweep
from lockstep.experiments.executors.local import Alone, Local, on_ranks, starts_ranks
from lockstep.experiments.executors.scripts import Scripts
from lockstep.experiments.executors.slurm import Queue, call_in_queue
from lockstep.experiments.schema import Config

__all__ = ["Executor", "HydraSetup", "Job", "Stack", "Stopped", "Sweep", "call_once", "executor_for"]


def executor_for(config: Config, sweep: Sweep | None = None) -> Executor:
    if sweep and sweep.hydra and sweep.hydra.names_a_launcher:
        return HydraLauncher(sweep)
    if config.launcher.name == "slurm":
        return Queue(sweep)
    if not sweep:
        return Alone()
    return Scripts(sweep) if config.script.command else Local(sweep)


def call_once(function: str, config: Config, result: Path) -> bool:
    """Wait for a function that leaves a `result` file and no run, and so is never resumed. False for a dry run."""
    if not starts_ranks(config):
        resolve_name(function)([config])
    elif config.launcher.name == "slurm":
        return call_in_queue(function, config, result)
    else:
        on_ranks(function, [config])
    return True
