"""Runs a user's command as it is, with an observer in each of its Python processes.

    run_attached(["torchrun", "train.py"], ".recorder:start", {"steps": 5}, log=folder / "output.log", seed=0)

The command's environment names the observer, and has `startup/` first on PYTHONPATH. So every Python that it starts,
through a shell script, torchrun or Accelerate too, imports the `sitecustomize` there. That leaves the path as it would
have been, runs any `sitecustomize` that it hid, and calls `observer(settings)` when torch has been imported. Launchers
and spawned DataLoader workers import torch as well, so an observer does nothing until a model or an optimizer is used.

An observer is `module:function`. A module that starts with a dot is in `inside/`, and works in any environment that has
torch. One in `lockstep.` is this Lockstep's, wherever the script's Python lives. `inside/watch.py` finds the models and
optimizers, and `inside/seeds.py` seeds a script that sets no seed.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from lockstep.core.errors import UserError
from lockstep.scripts.inside.boot import VARIABLE

_STARTUP = Path(__file__).parent / "startup"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_POLL_SECONDS = 0.05
_DYING_SECONDS = 30  # for a killed process to give back its memory and its ports
_LAST_LINES = 15


class ScriptFailed(UserError):
    """The user's command could not be started, or ended with an error."""


def run_attached(
    words: Sequence[str],
    observer: str,
    settings: Mapping[str, Any],
    log: Path,
    seed: int | None = None,
    until: Callable[[], bool] = lambda: False,
    environment: Mapping[str, str] | None = None,
    shifts_seeds: bool = False,
) -> None:
    """Run the command to its end, or kill it as soon as `until()` holds. Its output and errors go to `log`.

    However this returns, no process of the command is left, and none got to run its handlers and save anything.
    `environment` is added to ours, as are words such as `NAME=value` at the start of the command.
    With `shifts_seeds`, the seeds that the script sets itself depend on `seed` too.
    """
    program, variables = _split_assignments(words)
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {}), **variables}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), variables.get("PYTHONPATH")]))
    library = str(Path(__file__).parents[2])
    order = {"observer": observer, "settings": settings, "seed": seed, "shifts_seeds": shifts_seeds, "library": library}
    variables[VARIABLE] = json.dumps(order)
    if seed is not None:
        variables.setdefault("PYTHONHASHSEED", "0")  # a vocabulary may be made from a set

    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                program, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise ScriptFailed(f"Cannot run {program[0]}: {error.strerror}. Give the command as you type it.") from None
    family = _Family(process)
    try:
        while not (stopped := until()) and not family.wait(_POLL_SECONDS):
            pass
    finally:
        family.kill()
    if process.returncode and not stopped:
        raise ScriptFailed(f"{shlex.join(words)} {_ending(process.returncode)}. {last_lines(log)}")


def last_lines(log: Path) -> str:
    """The end of a script's output, for an error message. Under torchrun, that is the end of a rank's traceback."""
    lines: deque[str] = deque(maxlen=_LAST_LINES)
    with log.open(errors="replace") as output:
        for line in output:
            if "torch/distributed/elastic/multiprocessing/api.py" in line and lines:
                break
            if line.strip():
                lines.append("  " + line.rstrip()[:300])
    return "\n".join([f"Its output is in {log}, and ends:", *lines]) if lines else "It printed nothing."


def _split_assignments(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    program = list(words)
    if len(program) > 1 and program[0] == "env" and _ASSIGNMENT.match(program[1]):
        del program[0]
    variables = {}
    while program and _ASSIGNMENT.match(program[0]):
        name, _, value = program.pop(0).partition("=")
        variables[name] = value
    if not program:
        raise UserError("The command is empty. Give it as you type it, as in python train.py.")
    return program, variables


def _ending(status: int) -> str:
    return f"failed with status {status}" if status > 0 else f"was ended by a signal: {signal.strsignal(-status)}"


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class _Family:
    """A process and its descendants. torchrun gives each rank a session of its own, so a group does not hold them."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._members = {psutil.Process(process.pid): None}  # in the order of their birth
        self._waits = 0

    def wait(self, seconds: float) -> bool:
        """Whether the command has ended. Its descendants are noted now and then, since an orphan cannot be traced."""
        self._waits += 1
        if self._waits % 20 == 0:
            self._note_descendants()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def kill(self) -> None:
        """Suspend them all first, so that none sees another die and acts on it."""
        suspended: set[psutil.Process] = set()
        while running := [member for member in self._members if member not in suspended]:
            for member in running:
                with suppress(psutil.Error):
                    member.suspend()
            suspended.update(running)
            self._note_descendants()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for member in self._members:
            with suppress(psutil.Error):
                member.kill()
        self._process.wait()
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(_is_alive, self._members)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _note_descendants(self) -> None:
        self._members = {member: None for member in self._members if member.is_running()}
        traced: set[psutil.Process] = set()
        for member in list(self._members):
            if member not in traced:
                with suppress(psutil.Error):
                    descendants = member.children(recursive=True)
                    traced.update(descendants)
                    self._members.update(dict.fromkeys(descendants))
