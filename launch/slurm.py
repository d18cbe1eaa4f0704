"""SLURM: submitting through submitit, and asking after jobs."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED")


class Submission:
    """Jobs that each call a function on all their ranks, with `code` first on the path and their logs in `folder`."""

    def __init__(self, launcher: dict[str, Any], folder: Path, code: Path) -> None:
        try:
            import submitit
        except ImportError as error:
            raise UserError("launcher=slurm needs submitit: pip install 'lockstep-lab[slurm]'") from error
        folder = folder.absolute()
        if re.search(r"[%\\'\"\n]", str(folder)):
            raise UserError(f"SLURM would misread a quote, backslash or % in {folder}. Choose another output_dir.")
        self._submitit = submitit
        self._folder = folder
        self._python = f"{shlex.quote(sys.executable)} -P"  # -P: the code in the current folder may have been edited
        self._parameters = {
            "job_name": "lockstep",
            "nodes": launcher["nodes"],
            "ntasks_per_node": launcher["nproc"],
            "gpus_per_node": launcher["gpus"] or None,
            "cpus_per_task": launcher["cpus"],
            "mem": launcher["memory"],
            "time": launcher["minutes"],
            "signal_delay_s": launcher["grace"],
            **{key: launcher[key] for key in ("partition", "account", "qos", "constraint")},
            "array_parallelism": launcher["parallel"],
            "setup": [
                *launcher["setup"],
                f'export PYTHONPATH={shlex.quote(str(code.absolute()))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
                "unset MASTER_ADDR MASTER_PORT",
            ],
            "srun_args": ["--kill-on-bad-exit", *([f"--cpus-per-task={launcher['cpus']}"] if launcher["cpus"] else [])],
            "additional_parameters": {"requeue": True, "hold": True},
            "stderr_to_stdout": True,
            "wckey": None,
        }

    def script(self, jobs: int) -> str:
        """What `sbatch` would be given. It needs no SLURM."""
        from submitit.slurm.slurm import _make_sbatch_string

        command = f"{self._python} -u -m submitit.core._submit {shlex.quote(str(self._folder))}"
        text = _make_sbatch_string(command, self._folder, map_count=jobs if jobs > 1 else None, **self._parameters)
        return f"{text.rstrip()}\n\n# Lockstep submits this with --hold, and releases it once its folders are ready.\n"

    @contextmanager
    def held(self, function: Callable[[str], None], arguments: Sequence[str]) -> Iterator[list[str]]:
        """Queue a job for each argument, and give their ids. They may start once the block has succeeded."""
        try:
            executor = self._submitit.SlurmExecutor(self._folder, python=self._python)
        except RuntimeError as error:
            raise UserError("There is no srun here. Submit from a login node, or add launcher.dry_run=true.") from error
        executor.update_parameters(**self._parameters)
        try:
            ids = [job.job_id for job in executor.map_array(function, arguments)]
        except self._submitit.core.utils.FailedJobError as error:
            raise UserError(f"SLURM refuses the job: {str(error).strip()}\nCorrect the keys under launcher.") from error
        whole = ids[0].partition("_")[0]
        try:
            yield ids
        except BaseException:
            subprocess.run(["scancel", whole], check=False)
            raise
        subprocess.run(["scontrol", "release", whole], check=True)


def own_job() -> str | None:
    """The id of the job that this process runs in."""
    env = os.environ
    return (
        f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        if "SLURM_ARRAY_JOB_ID" in env
        else env.get("SLURM_JOB_ID")
    )


def queue() -> dict[str, str] | None:
    """Each job that has not ended, as `queued`, `running` or `ending`. None where SLURM does not answer."""
    try:
        command = ["squeue", "--all", "--array", "--noheader", "--format=%i %T"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    states = {"RUNNING": "running"} | dict.fromkeys(_WAITING, "queued")
    return {job: states.get(state, "ending") for job, state in map(str.split, listing.splitlines())}


def requeue() -> None:
    """Put this job back in the queue, unless SLURM is ending it already, to cancel or to requeue it."""
    if (job := own_job()) and (queue() or {}).get(job) == "running":
        subprocess.run(["scontrol", "requeue", job], check=True)
