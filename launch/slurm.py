"""SLURM: submitting through submitit, asking after jobs, and copying the code that a job in the queue is to run."""

import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lockstep
from lockstep.core.environment import REFERENCE
from lockstep.core.errors import UserError, import_extra
from lockstep.runs.folder import COMMIT_FILE, provenance

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED")
_PAUSES = (0, 1, 2, 4, 8)  # seconds before each try
_USUAL_ARRAY = 1000  # jobs
OURS, YOURS = "lockstep", "yours"  # the two folders of a snapshot
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "summary.json", "sweep.json")  # mark environments and results
_MOST_FILES = 10_000


class Submission:
    """Jobs that each call a function on all their ranks, with `code` first on the path and their logs in `folder`."""

    def __init__(self, launcher: dict[str, Any], folder: Path, code: Path) -> None:
        submitit = import_extra("submitit", "slurm", "launcher=slurm")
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
                *(REFERENCE.sub(r"${\1}", line) for line in launcher["setup"]),  # a job inherits the environment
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
        size = _largest_array()
        starts = range(0, len(arguments), size)
        at_once = max(1, self._parameters["array_parallelism"] // len(starts))
        executor.update_parameters(**self._parameters | {"array_parallelism": at_once})
        ids: list[str] = []
        try:
            for start in starts:
                ids += [job.job_id for job in executor.map_array(function, arguments[start : start + size])]
            yield ids
        except BaseException as error:
            if ids:
                _ask("scancel", *_arrays(ids))
            if isinstance(error, self._submitit.core.utils.FailedJobError):
                cause = str(error).strip()
                raise UserError(f"SLURM refuses the job: {cause}\nCorrect the keys under launcher.") from error
            raise
        if _ask("scontrol", "release", held := ",".join(_arrays(ids))) is None:
            raise UserError(f"The jobs are queued and held, since SLURM does not answer. Run: scontrol release {held}")


def own_job() -> str | None:
    """The id of the job that this process runs in."""
    env = os.environ
    array = env.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{env['SLURM_ARRAY_TASK_ID']}" if array else env.get("SLURM_JOB_ID")


def queue(jobs: Iterable[str]) -> dict[str, str] | None:
    """Those of these jobs that have not ended, as `queued`, `running` or `ending`. None if SLURM does not answer."""
    if not (arrays := ",".join(_arrays(jobs))):
        return {}
    if (listing := _ask("squeue", f"--jobs={arrays}", "--all", "--array", "--noheader", "--format=%i %T")) is None:
        return None
    states = {"RUNNING": "running"} | dict.fromkeys(_WAITING, "queued")
    return {job: states.get(state, "ending") for job, state in map(str.split, listing.splitlines())}


def requeue() -> None:
    """Put this job back in the queue, unless SLURM is ending it already, to cancel or to requeue it."""
    if job := own_job():
        states = queue([job])
        if states is None or (states.get(job) == "running" and _ask("scontrol", "requeue", job) is None):
            raise UserError(f"Job {job} has saved, but SLURM does not requeue it. Run the command again to resume it.")


def _arrays(jobs: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(job.partition("_")[0] for job in jobs))


def _largest_array() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", _ask("scontrol", "show", "config") or "")
    return max(1, min(map(int, limits), default=_USUAL_ARRAY))


def _ask(*command: str) -> str | None:
    """Run one of SLURM's commands, and again if it fails, as it does when the controller is busy."""
    for pause in _PAUSES if shutil.which(command[0]) else ():
        time.sleep(pause)
        with suppress(subprocess.TimeoutExpired):
            answer = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
            if not answer.returncode or "Invalid job id" in answer.stderr:  # of a job that ended long ago
                return answer.stdout
    return None


def snapshot(target: Path, imported: Collection[Path] | None) -> None:
    """Copy Lockstep to `target` and, if the jobs have `imported` code of the user's, the current folder's Python files.

    A file that git ignores may be private, and is copied only if it has been imported. Modes are kept.
    """
    package = Path(lockstep.__file__).parent
    shutil.copytree(package, target / OURS / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    if commit := provenance()["git_commit"]:
        (target / OURS / COMMIT_FILE).write_text(commit)
    (target / YOURS).mkdir()
    if imported is None:
        return
    files = _python_files(target)
    for file in set(files) - (_ignored(files) - set(imported)):
        for folder in reversed(file.parents):
            (target / YOURS / folder).mkdir(folder.stat().st_mode | stat.S_IRWXU, exist_ok=True)
        shutil.copy(file, target / YOURS / file)


def _ignored(files: Iterable[Path]) -> set[Path]:
    if not shutil.which("git"):
        return set()
    names = b"\0".join(map(os.fsencode, files))
    found = subprocess.run(["git", "check-ignore", "-z", "--stdin"], input=names, capture_output=True, check=False)
    return {Path(os.fsdecode(name)) for name in found.stdout.split(b"\0")}


def _python_files(target: Path) -> list[Path]:
    found: list[Path] = []
    for folder, subfolders, files in os.walk("."):
        if (folder != "." and any(mark in files + subfolders for mark in _NOT_CODE)) or target.samefile(folder):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name.isidentifier()]
        found += [Path(folder, name) for name in files if name.endswith(".py") and Path(folder, name).is_file()]
        if len(found) > _MOST_FILES:
            raise UserError(
                f"There are over {_MOST_FILES:,} Python files to copy here. Submit from your project's folder."
            )
    return found
