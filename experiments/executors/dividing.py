"""Dividing a fused sweep's stacks or a verdict's jobs among the cores and to fit the memory, by their work."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import psutil
import torch

from lockstep.engines.memory import free_bytes, needed_bytes
from lockstep.experiments.builders import build
from lockstep.experiments.executors.interface import Stack
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Fused
from lockstep.launch.processes import can_fork, usable_cores
from lockstep.training.engine_choice import Workload

_CPU = torch.device("cpu")
# In seconds, like a `Workload`.
_JOB = 0.03  # its folder, its model and its scores
_PART = 0.3  # the trials of a training
_FORK, _SPAWN = 1.0, 6.0  # until processes are at work; a spawned one imports torch
_PROCESS = 0.05  # more for each
_MEMORY_SHARE = 0.8  # of what is free, which leaves room for the estimate to be wrong


@dataclass(frozen=True)
class Division:
    parts: list[Stack]  # each is one training
    explanation: str
    processes: int = 1
    fork: bool = False


@dataclass(frozen=True)
class _Part:
    jobs: Stack
    workload: Workload

    @property
    def members(self) -> int:
        return len(self.jobs) * len(self.jobs[0].config.ensemble.members)

    @property
    def memory(self) -> int:
        return needed_bytes(self.workload.footprint, _CPU, self.members)

    def seconds(self, threads: int = 1) -> float:
        """Of the steps from the first on, so that a resumed sweep is divided as it was before."""
        config = self.jobs[0].config
        steps = self.workload.steps
        if config.train.max_steps is not None:
            steps = min(steps, config.train.max_steps)
        training = steps * config.length_share * self.workload.step_seconds(self.members, threads)
        return _PART + _JOB * len(self.jobs) + training

    def split(self, count: int, memory: float) -> list["_Part"]:
        """Into `count` parts, or a multiple if those need more `memory`, as far as there are jobs."""
        size = len(self.jobs)
        for wanted in range(count, size + count, count):
            parts = min(wanted, size)
            edges = [math.ceil(size * k / parts) for k in range(parts + 1)]
            if _Part(self.jobs[: edges[1]], self.workload).memory <= memory:
                break
        return [_Part(self.jobs[start:stop], self.workload) for start, stop in pairwise(edges)]


def is_on_cpu(config: Config) -> bool:
    name = config.accelerator.name
    return not config.worker and (name == "cpu" or (name == "auto" and not torch.cuda.is_available()))


def estimate(config: Config) -> Workload | None:
    """From the trials of one member. None if those fail, which the job's own training will then report."""
    if not is_on_cpu(config) or config.engine.name != "auto" or config.layout.used:
        return None
    one = config.ensemble.model_copy(update={"member": config.ensemble.members[0]})
    try:
        return build([config.model_copy(update={"ensemble": one})], resumes=True).workload
    except Exception:
        return None


def divide(estimated: Sequence[tuple[Stack, Workload]]) -> Division:
    """Stay in this process, with all its threads, unless several of one thread each should end sooner."""
    stacks = [stack for stack, _ in estimated]
    config = stacks[0][0].config
    wholes = [_Part(*each) for each in estimated]
    cores = usable_cores()
    memory = _MEMORY_SHARE * free_bytes(_CPU)
    here = [part for whole in wholes for part in whole.split(1, memory)]
    if isinstance(config.launcher, Fused) and config.launcher.nproc == 1:
        return _in_one_process(here, "launcher.nproc=1")
    if (jobs := sum(map(len, stacks))) == 1:
        return _in_one_process(here, "there is one job")
    if cores == 1:
        return _in_one_process(here, "it may use only one core")

    fork = can_fork() and all(_survives_a_fork(stack[0].config) for stack in stacks)
    own = psutil.Process().memory_info().rss  # as much again for each process, with torch and the data set
    options = []
    for processes in _halves(min(cores, jobs)):
        room = memory / processes - own
        for parts in _ways_to_split(wholes, processes, room):
            if all(part.memory <= room for part in parts):
                start = (_FORK if fork else _SPAWN) + _PROCESS * processes
                options.append((start + _makespan(parts, processes), processes, parts))
    if not options:
        return _in_one_process(here, "the memory has no room for more")
    seconds, processes, parts = min(options, key=lambda option: option[0])
    if seconds >= sum(part.seconds(cores) for part in here):
        return _in_one_process(here, "more would end no sooner")
    line = f"Using {processes} processes of one thread, as there is work for each, and {_way(parts)}."
    return Division([part.jobs for part in parts], line, processes, fork)


def _in_one_process(parts: list[_Part], reason: str) -> Division:
    return Division([part.jobs for part in parts], f"Using one process, as {reason}, and {_way(parts)}.")


def _way(parts: Sequence[_Part]) -> str:
    """How the members of the parts step, and why."""
    several = [part for part in parts if part.members > 1]
    in_turn = [part for part in several if not part.workload.is_stacked(part.members)]
    if not several:
        return "one model at a time in each" if parts[1:] else "one model"
    if not in_turn:
        forced = several[0].workload.stack is True
        return f"vmapped stacks, as {'launcher.stack=true' if forced else 'turns would be no faster'}"
    workload = in_turn[0].workload
    reason = workload.reason_for_turns(in_turn[0].members) or workload.info.vmap_obstacle
    return f"members in turn{'' if in_turn == several else ' for some jobs'}, as {reason}"


def _survives_a_fork(config: Config) -> bool:
    """A Dataset of the user's may keep a file open, whose position forks would share. The others keep threads."""
    return config.data.name != "custom" and config.model.name != "hf" and config.logger.name != "wandb"


def _halves(count: int) -> list[int]:
    return [count >> shift for shift in range(count.bit_length() - 1)]


def _ways_to_split(wholes: Sequence[_Part], processes: int, memory: float) -> list[list[_Part]]:
    """Each stack by its share of the work, or each among all processes. The longest parts come first."""
    share = sum(whole.seconds() for whole in wholes) / processes
    by_work = [part for whole in wholes for part in whole.split(max(1, round(whole.seconds() / share)), memory)]
    evenly = [part for whole in wholes for part in whole.split(processes, memory)]
    return [sorted(parts, key=_Part.seconds, reverse=True) for parts in (by_work, evenly)]


def _makespan(parts: Sequence[_Part], processes: int) -> float:
    """When the last part ends, if each goes to the first process that is free."""
    ends = [0.0] * processes
    for part in parts:
        heapq.heapreplace(ends, ends[0] + part.seconds())
    return max(ends)
