"""Running several trainings at once, each whole in one of this machine's processes."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments.running.dispatch import note_failure, tell_failure
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.schema import Config
from lockstep.experiments.streams import outlive_lost_output
from lockstep.launch.processes import Processes
from lockstep.report.console import share_terminal

log = logging.getLogger("lockstep.launch")

_POLL_SECONDS = 0.2


class _Task(NamedTuple):
    number: int
    configs: Sequence[Config]
    hydra: DictConfig | None  # for the user's code to read


class _Ending(NamedTuple):
    interrupted: bool = False
    error: str | None = None


def run_in_processes(
    trainings: Sequence[Sequence[Config]], count: int, fork: bool, begin: Callable[[int], None], restarts: int
) -> Iterator[tuple[int, str]]:
    """Gives the number and the error of each training that fails. `begin(number)` is called before each.

    A training whose process dies is resumed from its checkpoints, up to `restarts` times.
    A signal to any process makes all of them save and stop, and then raises KeyboardInterrupt.
    """
    waiting = deque(enumerate(trainings))
    deaths: Counter[int] = Counter()
    stopping = False
    with deferred_signals() as signalled, Processes(_train, count, fork) as processes:
        while processes.is_busy or (waiting and not stopping):
            while waiting and processes.has_room and not (stopping or signalled()):
                number, configs = waiting.popleft()
                begin(number)
                processes.give(_Task(number, configs, HydraConfig.instance().cfg))  # type: ignore[arg-type]
            interrupted = False
            for task, ending in processes.ended(_POLL_SECONDS):
                if ending is None and (stopping or signalled()):  # one that is still starting cannot put a signal off
                    continue
                deaths[task.number] += ending is None
                if ending is None and deaths[task.number] <= restarts:
                    log.warning(f"The process of {task.configs[0].output_dir} was killed. Starting it again.")
                    waiting.appendleft((task.number, task.configs))
                    continue
                ending = ending or _note_death(task)
                interrupted = interrupted or ending.interrupted
                if ending.error:
                    yield task.number, ending.error
            if not stopping and (interrupted or signalled()):
                stopping = True
                processes.ask_to_stop()
    if stopping:
        raise KeyboardInterrupt


def _note_death(task: _Task) -> _Ending:
    first = task.configs[0]
    one_process = "launcher.nproc=1" if first.launcher.name == "fused" else "verdict.parallel=false"
    error = f"Its process was killed, by a signal or for lack of memory. Run the command again, or add {one_process}."
    log.warning(f"{first.output_dir}{' and its stack' * (len(task.configs) > 1)}: {error}")
    for config in task.configs:
        note_failure(config, UserError(error), existed=True)
    return _Ending(error=error)


def _train(task: _Task, is_first: bool) -> _Ending:
    outlive_lost_output()
    share_terminal(only_warnings=not is_first)
    setup_globals()
    HydraConfig.instance().cfg = task.hydra  # type: ignore[assignment]
    with deferred_signals():
        try:
            return _Ending(interrupted=not run_together(task.configs))
        except Exception as error:
            return _Ending(error=tell_failure(error))
