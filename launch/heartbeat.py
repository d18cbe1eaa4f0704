"""Noticing a rank that has frozen, which the others would wait for without a word."""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lockstep.launch.dist_env import DistEnv, dist_env
from lockstep.launch.status import RankStatusDir

_beating = threading.Event()


@contextmanager
def heartbeat(status_dir: RankStatusDir, own: DistEnv | None, timeout: int) -> Iterator[None]:
    """Show every second that this rank lives, and end it if the next one has not done so for `timeout` seconds."""
    ended = threading.Event()
    if own and own.size > 1:
        threading.Thread(target=_watch, args=(status_dir, own, timeout, ended), daemon=True).start()
    _beating.set()
    try:
        yield
    finally:
        ended.set()
        _beating.clear()


@contextmanager
def heartbeat_in(run_folder: Path, timeout: int) -> Iterator[None]:
    """For ranks that the user's own launcher has started, which share nothing but the run folder."""
    own = dist_env()
    if _beating.is_set() or not own or own.size == 1:
        yield
        return
    status_dir = RankStatusDir(run_folder / ".ranks")
    status_dir.path.mkdir(parents=True, exist_ok=True)
    status_dir.arrive(own.rank)
    try:
        with heartbeat(status_dir, own, timeout):
            yield
    finally:
        status_dir.leave(own.rank)
        if own.rank == 0:
            shutil.rmtree(status_dir.path, ignore_errors=True)


def _watch(status_dir: RankStatusDir, own: DistEnv, timeout: int, ended: threading.Event) -> None:
    """It counts its own seconds, so neither another node's clock nor a pause of the whole job misleads it."""
    watched = (own.rank + 1) % own.size
    last_beat = None
    silence = 0
    while not ended.wait(1):
        status_dir.beat(own.rank)
        beat = status_dir.last_beat(watched)
        silence = silence + 1 if beat is not None and beat == last_beat else 0
        last_beat = beat
        if silence >= timeout:
            text = f"It gave no sign of life for {timeout} seconds, which is launcher.timeout."
            status_dir.leave(own.rank)
            status_dir.fail(watched, False, text)
            print(f"Rank {watched} failed. {text}", file=sys.stderr, flush=True)
            os._exit(1)
