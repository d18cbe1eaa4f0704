"""Starting ranks by the real `torchrun` or `deepspeed`, and watching them until the last is gone.

Through a folder, whoever starts them gives them their order and learns how each of them ended. The ranks also show
there that they live, since the others would wait for a frozen one without a word.
"""

import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import FileLock

from lockstep.core.environment import redacted
from lockstep.core.errors import RankFailed, UserError
from lockstep.core.files import to_json, write_atomically
from lockstep.launch.dist_env import DistEnv, cores, dist_env

_beating = threading.Event()
LIFELINE = "lifeline.lock"  # held for as long as the ranks are wanted
_FATES: dict[str, str] = {
    psutil.STATUS_ZOMBIE: "It was killed, by a signal or for lack of memory.",
    psutil.STATUS_STOPPED: "It was frozen when the job was told to end, so nothing was saved.",
}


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

    def pid_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pid"

    def arrive(self, rank: int) -> None:
        (self.path / f"rank-{rank}.error").unlink(missing_ok=True)  # from before a requeue
        write_atomically(self.pid_file(rank), str(os.getpid()))

    def leave(self, rank: int) -> None:
        self.pid_file(rank).unlink(missing_ok=True)

    def present(self) -> dict[int, int]:
        """The process of each rank that has arrived and not left."""
        found = {}
        for file in self.path.glob("rank-*.pid"):
            with suppress(FileNotFoundError):
                found[int(file.stem.removeprefix("rank-"))] = int(file.read_text())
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
        beat = None  # unless the rank is present
        with suppress(OSError):
            os.utime(status_dir.pid_file(own.rank))
        with suppress(OSError), status_dir.pid_file(watched).open() as file:  # opened, so that NFS looks afresh
            beat = os.fstat(file.fileno()).st_mtime_ns
        silence = silence + 1 if beat is not None and beat == last_beat else 0
        last_beat = beat
        if silence >= timeout:
            text = f"It gave no sign of life for {timeout} seconds, which is launcher.timeout."
            status_dir.leave(own.rank)
            status_dir.fail(watched, False, text)
            print(f"Rank {watched} failed. {text}", file=sys.stderr, flush=True)
            os._exit(1)


def run_ranks(
    tool: str, count: int, module: str, status_dir: RankStatusDir, stopping: Callable[[], bool]
) -> Failure | None:
    """Run `python -m module STATUS_DIR` as each rank. Once `stopping()`, they are asked to save and end."""
    env = {"OMP_NUM_THREADS": str(max(1, cores() // count)), **os.environ}
    command = [sys.executable, "-m", *_arguments(tool, count), module, str(status_dir.path)]
    with FileLock(status_dir.path / LIFELINE), (status_dir.path / "tool.log").open("w+") as log:
        # In a session of its own, because on Ctrl-C the tools would kill the ranks before they have saved.
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=log, start_new_session=True)
        asked: set[int] = set()
        try:
            while True:
                ended = process.poll() is not None
                failure = status_dir.first_failure()
                failure = failure or (_first_that_is(psutil.STATUS_STOPPED, status_dir) if stopping() else None)
                if failure or ended:
                    break
                for pid in set(status_dir.present().values()) - asked if stopping() else ():
                    asked.add(pid)
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)
                time.sleep(0.2)
            failure = _first_that_is(psutil.STATUS_ZOMBIE, status_dir) or failure  # the cause of what the others report
        finally:
            _kill([process.pid] * (process.poll() is None) + list(status_dir.present().values()))
        if failure or not process.returncode:
            return failure
        log.seek(0)
        return Failure(0, 0, False, f"{tool} ended with status {process.returncode}:\n{log.read()[-3000:]}")


def _arguments(tool: str, count: int) -> list[str]:
    if tool == "torchrun":
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return ["torch.distributed.run", f"--nproc-per-node={count}", *meeting, "--monitor-interval=0.5", "--module"]
    if not importlib.util.find_spec("deepspeed"):
        raise UserError("launcher=deepspeed needs DeepSpeed: pip install 'lockstep-lab[deepspeed]'")
    # Told a number of devices, it would take the first ones of the machine and not the first visible ones.
    visible = [index for index in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if index][:count]
    devices = f"--include=localhost:{','.join(visible)}" if len(visible) == count else f"--num_gpus={count}"
    meeting = ["--master_addr=127.0.0.1", f"--master_port={free_port()}", f"--hostfile={os.devnull}"]
    return ["deepspeed.launcher.runner", devices, *meeting, "--quiet", "--no_local_rank", "--module"]


def free_port(address: str = "127.0.0.1") -> int:
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def _first_that_is(fate: str, status_dir: RankStatusDir) -> Failure | None:
    """Find a rank that has died without a report, or one that is stopped, and so keeps the others from saving."""
    for rank, pid in sorted(status_dir.present().items()):
        status: str = psutil.STATUS_ZOMBIE
        with suppress(psutil.NoSuchProcess):
            status = psutil.Process(pid).status()
        if status == fate and rank in status_dir.present():
            return Failure(0, rank, False, _FATES[fate])
    return None


def _kill(pids: list[int]) -> None:
    """Kill these processes and all their descendants."""
    family = []
    for pid in pids:
        with suppress(psutil.Error):
            family += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family, timeout=1)
