"""launcher=slurm: check the jobs, snapshot the code, queue them, and follow them if asked to."""

import itertools
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.core.errors import RankFailed, UserError
from lockstep.experiments.executors.interface import Job, Sweep
from lockstep.experiments.executors.local import starts_ranks
from lockstep.experiments.executors.scripts import most_at_once
from lockstep.experiments.running import rank
from lockstep.experiments.running.fingerprints import project_modules
from lockstep.experiments.running.outcome import SLURM_DIR, Outcome, count_by_status, open_jobs
from lockstep.experiments.running.preflight import check_before_queueing
from lockstep.experiments.running.resuming import check_data_of, effective, unfinished
from lockstep.experiments.running.script_folder import stored
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Cuda, Slurm
from lockstep.launch import slurm
from lockstep.launch.ranks import RankStatusDir
from lockstep.launch.slurm import OURS, YOURS, snapshot
from lockstep.report.console import console, print_messages
from lockstep.runs.folder import RunFolder, locked

log = logging.getLogger("lockstep.slurm")

_LONGEST_PAUSE = 30.0  # seconds between two questions to SLURM


@dataclass(frozen=True)
class Queue:
    sweep: Sweep | None

    def run(self, jobs: Sequence[Job]) -> bool:
        """Submit the jobs that are neither done nor queued."""
        print_messages()
        configs = [job.config for job in jobs]
        top = self.sweep.folder if self.sweep else jobs[0].path
        launcher = configs[0].launcher
        assert isinstance(launcher, Slurm)
        queue = {} if launcher.dry_run else slurm.queue(open_jobs(job.path for job in jobs))
        if queue is None:
            raise UserError(
                f"squeue does not answer, so the jobs of {top} may still be queued. Try again once it does."
            )
        live = {config.output_dir: job_id for config in configs if (job_id := _id_of(config)) in queue}
        waiting = unfinished([config for config in configs if starts_ranks(config)])
        waiting = [config for config in waiting if config.output_dir not in live]
        for folder, job_id in live.items():
            log.info(f"{folder} is in the queue already, as job {job_id}.")
        if launcher.dry_run:
            console.print(_submission(configs, top)[0].script(len(waiting)), soft_wrap=True)
            return False
        if waiting:
            check_data_of(waiting)
            _submit(jobs[0].function, list(map(effective, waiting)), _mark_queued, self.sweep)
        if launcher.wait:
            _follow(configs)
        elif waiting or live:
            log.info(f"To see how it stands: lockstep report run={top}")
        return launcher.wait or not (waiting or live)


def _id_of(config: Config) -> str:
    return RunFolder(Path(config.output_dir)).summary().get("slurm_job", "")


def _submission(configs: Sequence[Config], top: Path) -> tuple[slurm.Submission, Path]:
    """Each submission has a snapshot of its own, since jobs of an earlier one may still be waiting."""
    code = top / SLURM_DIR / f"code-{len(list((top / SLURM_DIR).glob('code-*'))) + 1}"
    config = configs[0]
    launcher = config.launcher.model_dump()
    launcher["parallel"] = min(launcher["parallel"], most_at_once(configs, launcher["parallel"]))
    if launcher["gpus"] is None and isinstance(config.accelerator, Cuda):
        launcher["gpus"] = config.accelerator.index + launcher["nproc"]
    return slurm.Submission(launcher, top / SLURM_DIR, code / OURS), code


def _submit(
    function: str, configs: Sequence[Config], mark: Callable[[Config, str], None], sweep: Sweep | None = None
) -> list[str]:
    """Queue the function for each config, and give SLURM's ids. `mark(config, id)` is called before a job can start."""
    folders = [Path(config.output_dir) for config in configs]
    top = sweep.folder if sweep else folders[0]
    submission, code = _submission(configs, top)
    check_before_queueing(configs)
    for folder in folders:
        with locked(folder):  # a live run refuses
            pass
    new = not (top / SLURM_DIR).exists()
    try:
        imported = [Path(module["file"]) for module in project_modules(configs[0]).values()]
        snapshot(code, imported if any(_targets(config.plain()) for config in configs) else None)
        with submission.held(rank.under_slurm, [str((folder / SLURM_DIR).absolute()) for folder in folders]) as ids:
            for config, folder, job_id in zip(configs, folders, ids, strict=True):
                with locked(folder):
                    mark(config, job_id)
                    RankStatusDir(folder / SLURM_DIR).post(_order(function, config, code, sweep))
    except UserError:
        shutil.rmtree(top / SLURM_DIR if new else code, ignore_errors=True)
        with suppress(OSError):
            top.rmdir()
        raise
    jobs, their = ("jobs", "Their") if len(ids) > 1 else ("job", "Its")
    log.info(f"Submitted {jobs} {' '.join(ids)}. {their} output goes to {top / SLURM_DIR}.")
    return ids


def _mark_queued(config: Config, job_id: str) -> None:
    folder = RunFolder(Path(config.output_dir))
    steps = folder.summary().get("steps", 0)
    kind: dict[str, Any] = {"script": {}} if config.script.command else {}
    folder.begin(stored(config), {"status": "queued", "steps": steps, "slurm_job": job_id} | kind)


def _targets(values: dict[str, Any]) -> list[str]:
    return [key for key, section in values.items() if isinstance(section, dict) and section.get("_target_")]


def _order(function: str, config: Config, code: Path, sweep: Sweep | None) -> dict[str, Any]:
    files = {}
    values = config.for_ranks()
    for key in _targets(values):
        if file := values[key]["file"]:
            files[file] = str(shutil.copy(file, code.absolute() / f"{key}-{Path(file).name}"))
    return {
        "function": function,
        "configs": [values],
        "own_code": str((code / YOURS).absolute()),
        "files": files,
        "sweep": sweep and str(sweep.folder),
        "after_job": sweep and sweep.after_job,
    }


def _follow(configs: Sequence[Config]) -> None:
    """Say how the jobs stand whenever that changes, until none is in the queue."""
    said = ""
    try:
        for queue in _until_gone(lambda: list(filter(None, map(_id_of, configs)))):
            counts = count_by_status(Outcome.read_all([Path(config.output_dir) for config in configs], queue))
            if counts != said:
                log.info(said := counts)
    except KeyboardInterrupt:
        log.info("The jobs go on. To end them, use scancel.")
        raise


def call_in_queue(function: str, config: Config, result: Path) -> bool:
    """Queue a function that is no job, and wait until it has written `result`. False for a dry run."""
    print_messages()
    launcher = config.launcher
    folder = Path(config.output_dir)
    assert isinstance(launcher, Slurm)
    if launcher.dry_run:
        console.print(_submission([config], folder)[0].script(1), soft_wrap=True)
        return False
    ids = _submit(function, [config], lambda *_: result.unlink(missing_ok=True))
    for _ in _until_gone(lambda: ids):
        pass
    if not result.exists():
        failure = RankStatusDir(folder / SLURM_DIR).first_failure()
        raise failure.error() if failure else RankFailed(f"Job {ids[0]} was cancelled or killed.")
    return True


def _until_gone(ids: Callable[[], list[str]]) -> Iterator[dict[str, str]]:
    """Ask for the queue ever less often, and give each answer, until it holds none of these jobs."""
    for asked in itertools.count():
        if (queue := slurm.queue(ids())) is not None:
            yield queue
            if queue.keys().isdisjoint(ids()):
                return
        time.sleep(min(1 + asked / 20, _LONGEST_PAUSE))
