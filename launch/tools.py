"""Ranks on this machine, started by the real `torchrun` or `deepspeed` and watched until the last is gone."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from filelock import FileLock

from lockstep.core.errors import UserError
from lockstep.launch.dist_env import cores
from lockstep.launch.status import Failure, RankStatusDir

LIFELINE = "lifeline.lock"  # held for as long as the ranks are wanted
_FATES: dict[str, str] = {
    psutil.STATUS_ZOMBIE: "It was killed, by a signal or for lack of memory.",
    psutil.STATUS_STOPPED: "It was frozen when the job was told to end, so nothing was saved.",
}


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
        status = psutil.STATUS_ZOMBIE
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
