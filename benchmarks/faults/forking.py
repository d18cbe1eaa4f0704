"""Forks each script from one process that has imported torch, which takes longer than a small script's steps."""

import gc
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lockstep.scripts.attach import ScriptFailed, last_lines
from lockstep.scripts.inside.boot import VARIABLE, boot

_PRELOADED = [__name__, "torch._dynamo", "torch.distributed.fsdp"]


@contextmanager
def forked_scripts() -> Iterator[None]:
    """In here, `diff` and `record` take `python SCRIPT.py ...`, and torchrun with `--nproc-per-node=2`."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with patch("lockstep.scripts.record.run_attached", _run_forked):
        yield


def _run_forked(
    words: Sequence[str], observer: str, settings: Mapping[str, Any], log: Path, seed: int, until: Callable[[], bool]
) -> None:
    arguments = words[next(index for index, word in enumerate(words) if word.endswith(".py")) :]
    order = {VARIABLE: json.dumps({"observer": observer, "settings": settings, "seed": seed, "shifts_seeds": False})}
    log.write_text("")
    processes = [
        multiprocessing.get_context("forkserver").Process(target=_be_script, args=(arguments, order | variables, log))
        for variables in (_two_ranks() if "--nproc-per-node=2" in words else [{}])
    ]
    for process in processes:
        process.start()
    try:
        while not until() and any(process.is_alive() for process in processes):
            if any(process.exitcode for process in processes):
                break
            processes[0].join(0.01)
        if any(process.exitcode for process in processes):
            raise ScriptFailed(last_lines(log))
    finally:
        for process in processes:
            assert process.pid
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers
            process.join()


def _two_ranks() -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def _be_script(arguments: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
    os.setsid()
    gc.freeze()
    os.environ.update(variables)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    multiprocessing.set_start_method("fork", force=True)  # for the script's workers
    sys.argv = list(arguments)
    boot()
    runpy.run_path(arguments[0], run_name="__main__")
