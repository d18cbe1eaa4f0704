"""A folder through which whoever starts ranks gives them their order, and learns how each of them ended.

The ranks also show there that they live, since the others would wait for a frozen one without a word.
"""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.core.environment import redacted
from lockstep.core.errors import RankFailed, UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.launch.dist_env import DistEnv, dist_env

_beating = threading.Event()


class Failure(NamedTuple):
    time: float
    rank: int
    mistake: bool  # the user's, which trying again will not mend
    text: str

    def error(self) -> Exception:
        return UserError(self.text) if self.mistake else RankFailed(f"Rank {self.rank} failed.\n{self.text}")


@dataclass(frozen=True)
class RankStatusDir:
    path: Path

    def post(self, order: dict[str, Any]) -> None:
        """Write the ranks' order, and delete what earlier ranks have left."""
        self.path.mkdir(parents=True, exist_ok=True)
        for file in self.path.glob("rank-*"):
            file.unlink()
        write_atomically(self.path / "order.json", to_json(order))

    def order(self) -> dict[str, Any]:
        return json.loads((self.path / "order.json").read_bytes())

    def arrive(self, rank: int) -> None:
        (self.path / f"rank-{rank}.error").unlink(missing_ok=True)  # from before a requeue
        write_atomically(self.path / f"rank-{rank}.pid", str(os.getpid()))

    def leave(self, rank: int) -> None:
        (self.path / f"rank-{rank}.pid").unlink(missing_ok=True)

    def beat(self, rank: int) -> None:
        with suppress(OSError):
            os.utime(self.path / f"rank-{rank}.pid")

    def last_beat(self, rank: int) -> int | None:
        """None unless the rank is present. Opening the file makes a network file system look at it afresh."""
        with suppress(OSError), (self.path / f"rank-{rank}.pid").open() as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def present(self) -> dict[int, int]:
        """The process of each rank that has arrived and not left."""
        found = {}
        for file in self.path.glob("rank-*.pid"):
            try:
                found[int(file.stem.removeprefix("rank-"))] = int(file.read_text())
            except FileNotFoundError:
                continue
        return found

    def fail(self, rank: int, mistake: bool, text: str) -> None:
        failure = Failure(time.time(), rank, mistake, redacted(text))
        write_atomically(self.path / f"rank-{rank}.error", json.dumps(failure))

    def first_failure(self) -> Failure | None:
        """The earliest failure. Any later ones are of ranks that lost their peer."""
        return min((Failure(*json.loads(file.read_bytes())) for file in self.path.glob("rank-*.error")), default=None)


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
