"""Noticing a rank that has frozen, which the others would wait for without a word."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.launch.dist_env import DistEnv
from lockstep.launch.status import RankStatusDir


@contextmanager
def heartbeat(status_dir: RankStatusDir, own: DistEnv | None, timeout: int) -> Iterator[None]:
    """Show every second that this rank lives, and end it if the next one has not done so for `timeout` seconds."""
    ended = threading.Event()
    if own and own.size > 1:
        threading.Thread(target=_watch, args=(status_dir, own, timeout, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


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
