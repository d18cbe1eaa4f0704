"""Jobs on this machine: in this process, on ranks that a tool starts, or each stack in a process of its own."""

import logging
import shutil
import tempfile
import traceback
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals

from lockstep.core.errors import RankFailed, UserError, describe
from lockstep.core.files import append
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.executors.hydra_launcher import HydraLauncher
from lockstep.experiments.executors.interface import Job, Stack, Stopped, Sweep
from lockstep.experiments.running import ranks
from lockstep.experiments.running.interruption import deferred_signals, outlive_lost_output
from lockstep.experiments.running.jobs import leave_pages
from lockstep.experiments.running.manifest import label
from lockstep.experiments.running.resuming import is_done
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Fused, Tool
from lockstep.launch import stacks
from lockstep.launch.dist_env import dist_env
from lockstep.launch.ranks import RankStatusDir, run_ranks
from lockstep.report.console import print_messages, share_terminal
from lockstep.runs.folder import PAGE, RunFolder, is_vacant, locked

if TYPE_CHECKING:
    from lockstep.experiments.executors.dividing import Division
    from lockstep.training.engine_choice import Workload

log = logging.getLogger("lockstep.launch")

_POLL_SECONDS = 0.2


class Alone:
    """Runs jobs that belong to no sweep."""

    def run(self, jobs: Sequence[Job]) -> bool:
        for job in jobs:
            _run_stack([job])
        return True


class Local:
    """Runs a sweep's stacks one after another, or in several processes where that should end sooner."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._workloads: dict[str, Workload | None] = {}  # by what the jobs of a stack share

    @cached_property
    def _hydra_launcher(self) -> HydraLauncher:
        return HydraLauncher(self._sweep)

    def run(self, jobs: Sequence[Job]) -> bool:
        jobs = [job for job in jobs if not job.is_done]
        plan = [[jobs[index] for index in stack] for stack in stacks.plan([job.config.plain() for job in jobs])]
        divides = len(jobs) > 1 and all(_is_parallel(job.config) for job in jobs)
        if jobs and jobs[0].config.launcher.name == "fused":
            lines = "".join(f"\n  {_title(stack)}" for stack in plan)
            log.info(f"Plan: {_counted(len(jobs), 'job')} in {_counted(len(plan), 'stack')}{lines}")
            own = dist_env()
            if count := own.size if own else jobs[0].config.launcher.ranks:
                cause = "your own launcher has started them" if own else f"launcher.nproc={count}"
                log.info(f"Using {_counted(count, 'rank')} for each stack, as {cause}.")
            divides = not count
        if divides:
            self._divide(plan)
        else:
            self._in_turn(plan)
        return True

    def _in_turn(self, plan: Sequence[Stack]) -> None:
        for index, stack in enumerate(plan, 1):
            log.info(f"\n[{index}/{len(plan)}] {_title(stack)}")
            if stack[0].hydra_settings and self._sweep.hydra_can_start(stack[0]):
                self._hydra_launcher.run(stack)
                continue
            self._sweep.enter(stack[0])
            try:
                _run_stack(stack)
            except Exception as error:
                if not ranks.in_step():
                    raise
                self._sweep.note_error(stack, _tell_failure(error))

    def _divide(self, plan: Sequence[Stack]) -> None:
        from lockstep.experiments.executors.dividing import divide, estimate, is_on_cpu  # which imports torch

        known = []
        others = []
        for stack in plan:
            self._sweep.enter(stack[0])
            form = stacks.shared(stack[0].config.plain())
            if form not in self._workloads:
                self._workloads[form] = estimate(stack[0].config)
            if workload := self._workloads[form]:
                known.append((stack, workload))
            else:
                others.append(stack)
        if not any(is_on_cpu(stack[0].config) for stack in plan):
            log.info("Using one process, as the jobs share one device.")
        self._in_turn(others)
        if not known:
            return
        division = divide(known)
        log.info(division.explanation)
        if division.processes == 1:
            self._in_turn(division.parts)
        else:
            log.info("Only the first process prints its progress. Each job's own is in its train.log.\n")
            self._in_processes(division)

    def _in_processes(self, division: "Division") -> None:
        """A stack whose process dies is resumed from its checkpoints, up to launcher.max_restarts times.

        A signal to any process makes all of them save and stop.
        """
        from lockstep.launch.processes import Processes  # which imports torch

        parts = division.parts
        launcher = parts[0][0].config.launcher
        restarts = launcher.max_restarts if isinstance(launcher, Fused) else 0
        waiting = deque(range(len(parts)))
        deaths: Counter[int] = Counter()
        stopping = False
        with deferred_signals() as signalled, Processes(_in_child, division.processes, division.fork) as processes:
            while processes.is_busy or (waiting and not stopping):
                while waiting and processes.has_room and not (stopping or signalled()):
                    number = waiting.popleft()
                    log.info(f"[{number + 1}/{len(parts)}] {_title(parts[number])}")
                    self._sweep.enter(parts[number][0])
                    processes.give(_Task(number, parts[number], HydraConfig.instance().cfg))
                interrupted = False
                for (number, stack, _), ending in processes.ended(_POLL_SECONDS):
                    if ending is None and (stopping or signalled()):  # one that is starting cannot put a signal off
                        continue
                    deaths[number] += ending is None
                    if ending is None and deaths[number] <= restarts:
                        log.warning(f"The process of {stack[0].config.output_dir} was killed. Starting it again.")
                        waiting.appendleft(number)
                        continue
                    ending = ending or _note_death(stack)
                    interrupted = interrupted or ending.interrupted
                    if ending.error:
                        self._sweep.note_error(stack, ending.error)
                if not stopping and (interrupted or signalled()):
                    stopping = True
                    processes.ask_to_stop()
        if stopping:
            raise Stopped


def _is_parallel(config: Config) -> bool:
    """Whether this is a verdict's job that may get a process of its own."""
    return bool(config.verdict and config.verdict.parallel) and config.launcher.name == "local" and not dist_env()


def _title(stack: Stack) -> str:
    first = stack[0]
    if len(stack) == 1:
        obstacle = first.config.launcher.name == "fused" and stacks.obstacle(first.config.plain())
        return f"job {first.number}: {label(first.point)}{f' (alone: {obstacle})' if obstacle else ''}"
    varying = [key for key in first.point if any(job.point[key] != first.point[key] for job in stack)]
    fixed = "".join(f" {key}={value}" for key, value in first.point.items() if key not in varying)
    members = len(stack) * len(first.config.ensemble.members)
    return f"{len(stack)} jobs, {members} members:{fixed} over {', '.join(varying) or 'nothing'}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


class _Task(NamedTuple):
    number: int
    stack: Stack
    hydra: Any  # its config, for the user's code to read


class _Ending(NamedTuple):
    interrupted: bool = False
    error: str | None = None


def _in_child(task: _Task, is_first: bool) -> _Ending:
    outlive_lost_output()
    share_terminal(only_warnings=not is_first)
    setup_globals()
    HydraConfig.instance().cfg = task.hydra
    with deferred_signals():
        try:
            return _Ending(interrupted=not _call(task.stack))
        except Exception as error:
            return _Ending(error=_tell_failure(error))


def _call(stack: Stack) -> bool:
    return resolve_name(stack[0].function)([job.config for job in stack])


def _run_stack(stack: Stack) -> None:
    """Run it in this process or, if its launcher asks for that, on new ranks."""
    configs = [job.config for job in stack]
    is_here = not starts_ranks(configs[0]) or all(map(is_done, configs))
    if not (_call(stack) if is_here else _call_on_ranks(stack)):
        raise Stopped


def _call_on_ranks(stack: Stack) -> bool:
    existed = [job.path.exists() for job in stack]
    try:
        ended = on_ranks(stack[0].function, [job.config for job in stack])
        return ended and all(RunFolder(job.path).summary().get("status") != "interrupted" for job in stack)
    except (RankFailed, UserError) as error:
        for job, was_there in zip(stack, existed, strict=True):
            _note_failure(job, error, was_there)
        raise


def starts_ranks(config: Config) -> bool:
    """Whether the launcher has anything to do. In a process that is a rank already, it may only agree with that."""
    own = dist_env()
    wanted = config.launcher.ranks
    zero_settings(config, wanted or (own.size if own else 1))  # a conflict in the user's JSON shows before any start
    if own and wanted and (wanted != own.size or config.launcher.name == "slurm"):
        raise UserError(
            f"launcher={config.launcher.name} would start {wanted} ranks, and this is already one of {own.size}. "
            "Drop either launcher."
        )
    return bool(wanted and not own)


def on_ranks(function: str, configs: Sequence[Config]) -> bool:
    """Call the function on the first of the ranks that the configs' tool starts. False if a signal came."""
    launcher = configs[0].launcher
    assert isinstance(launcher, Tool | Fused)
    assert launcher.ranks
    tool = "deepspeed" if launcher.name == "deepspeed" else "torchrun"
    order = {"function": function, "configs": [config.for_ranks() for config in configs]}
    print_messages()
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch, deferred_signals() as stopping:
        status_dir = RankStatusDir(Path(scratch))
        for restarts_left in reversed(range(launcher.max_restarts + 1)):
            status_dir.post(order)
            failure = run_ranks(tool, launcher.ranks, "lockstep.experiments.running.rank", status_dir, stopping)
            if failure is None:
                break
            if failure.mistake or stopping() or not restarts_left:
                raise failure.error()
            log.warning(f"{describe(failure.error())} Starting the ranks again.")
        return not stopping()


def _tell_failure(error: Exception) -> str:
    """Print the error that is being handled, and give it in short."""
    log.warning(str(error) if isinstance(error, UserError | RankFailed) else traceback.format_exc())
    return describe(error)


def _note_failure(job: Job, error: Exception, existed: bool) -> None:
    """Write the error into the folder of a job whose process could not do so itself."""
    folder = RunFolder(job.path)
    with suppress(UserError), locked(folder.path):  # unless the folder is another process's
        summary = folder.summary()
        if summary.get("status") == "running" or (isinstance(error, RankFailed) and summary.get("error")):
            append(folder.path / "train.log", f"{error}\n")
            folder.summarize(summary | {"status": "failed", "error": describe(error)})
            (folder.path / PAGE).unlink(missing_ok=True)
            leave_pages([job.config])
        elif not existed and is_vacant(folder.path):  # the first rank was ended before it could clear up
            shutil.rmtree(folder.path)


def _note_death(stack: Stack) -> _Ending:
    first = stack[0].config
    one_process = "launcher.nproc=1" if first.launcher.name == "fused" else "verdict.parallel=false"
    error = f"Its process was killed, by a signal or for lack of memory. Run the command again, or add {one_process}."
    log.warning(f"{first.output_dir}{' and its stack' * (len(stack) > 1)}: {error}")
    for job in stack:
        _note_failure(job, UserError(error), existed=True)
    return _Ending(error=error)
