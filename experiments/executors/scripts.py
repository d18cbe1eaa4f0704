"""A sweep's scripts on this machine, and how many may run at a time anywhere: a script may write to a fixed place."""

import logging
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import psutil
from hydra.core.utils import env_override

from lockstep.core.errors import UserError
from lockstep.experiments.config.script_words import placeholders
from lockstep.experiments.executors.hydra_launcher import HydraLauncher
from lockstep.experiments.executors.interface import Job, Stopped, Sweep
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.manifest import label
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.schema import Config

log = logging.getLogger("lockstep.launch")

_MOST_AT_ONCE = 4  # unless the user asks for more; each has only its share of the cores
_MEMORY_FOR_EACH = 2  # times the peak of the largest process so far, since a script may have several


def most_at_once(configs: Sequence[Config], otherwise: int) -> int:
    """`otherwise` is for jobs that keep out of each other's way."""
    script = configs[0].script
    if script.parallel != "auto":
        return script.parallel
    commands = filter(None, (config.script.command for config in configs))
    return otherwise if all("output_dir" in placeholders(command) for command in commands) else 1


class Scripts:
    """By default the first runs alone. It may download what all of them need, and it shows how large they are."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._first: Outcome | None = None

    def run(self, jobs: Sequence[Job]) -> bool:
        waiting = [job for job in jobs if not job.is_done]
        if not waiting:
            return True
        if waiting[0].hydra_settings and self._sweep.hydra_can_start(waiting[0]):
            return HydraLauncher(self._sweep).run(waiting)
        configs = [job.config for job in jobs]
        is_asked = configs[0].script.parallel != "auto"
        count = most_at_once(configs, _MOST_AT_ONCE)
        threads = {}
        if count > 1 and len(jobs) > 1:
            from lockstep.experiments.executors.dividing import is_on_cpu  # which import torch
            from lockstep.launch.processes import usable_cores

            is_wanted = is_on_cpu(configs[0]) and (not configs[0].verdict or configs[0].verdict.parallel)
            count = count if is_asked else min(count, usable_cores()) if is_wanted else 1
            threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // count))} if count > 1 else {}
        with deferred_signals() as signalled, env_override(threads):
            if not is_asked:
                if self._first is None:
                    self._run(waiting[0], signalled, is_first=True)
                    self._first = Outcome.read(waiting.pop(0).path)
                count = min(count, _room_beside(self._first))
            if count > 1 and waiting[1:]:
                log.info(f"Running {count} scripts at a time.")
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(lambda job: self._run(job, signalled), waiting))
            if signalled():
                raise Stopped
        return True

    def _run(self, job: Job, signalled: Callable[[], bool], is_first: bool = False) -> None:
        if signalled():
            return
        log.info(f"job {job.number}: {label(job.point)}")
        try:
            resolve_name(job.function)([job.config])
        except UserError as error:
            self._sweep.note_error([job], str(error))
            if is_first and job.config.verdict:  # which can decide nothing without it
                raise
            log.warning(f"job {job.number} has failed. Its output is in {job.path}.")


def _room_beside(first: Outcome) -> int:
    """A script with ranks has the machine to itself, and its port."""
    if first.summary.get("world_size", 1) > 1:
        return 1
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(1, psutil.virtual_memory().available // max(1, _MEMORY_FOR_EACH * peak))
