"""This process's place among the ranks, as torchrun, deepspeed or srun has left it in the environment."""

import os
import re
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class DistEnv:
    rank: int
    size: int
    local_rank: int
    local_size: int  # the ranks that share this one's cores


def dist_env() -> DistEnv | None:
    """None if no launcher started this process as a rank. A batch script, or a shell under `srun`, is none."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
        return DistEnv(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_size))
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        local_size = -(-size // int(env["SLURM_STEP_NUM_NODES"]))
        return DistEnv(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size)
    return None


def meeting_point() -> tuple[str, int]:
    """The first rank's address and port. Under srun they follow from the job, so that all ranks agree unasked."""
    env = os.environ
    if not (address := env.get("MASTER_ADDR")):
        first = _scontrol("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        address = re.findall(r"NodeAddr=(\S+)", _scontrol("node", first))[0]
    # Below the ports that the kernel hands out, and different for jobs and steps that may share a node.
    port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])) % 12007
    return address, int(port)


def _scontrol(*subject: str) -> str:
    return subprocess.run(["scontrol", "show", *subject], capture_output=True, text=True, check=True).stdout


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
