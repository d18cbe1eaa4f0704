"""launcher=slurm: check the jobs, snapshot the code, queue them, and follow them if asked to."""

import itertools
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.core.errors import RankFailed, UserError
from lockstep.experiments.running import rank
from lockstep.experiments.running.dispatch import Work, starts_ranks
from lockstep.experiments.running.jobs import run_together
from lockstep.experiments.running.outcome import SLURM_DIR, Outcome, open_jobs
from lockstep.experiments.running.resuming import as_begun, binding_config, check_data_of, unfinished
from lockstep.experiments.running.same_code import project_modules
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.experiments.schema.machine import Cuda, Slurm
from lockstep.experiments.sweeps.tabulation import count_by_status
from lockstep.launch import slurm
from lockstep.launch.snapshot import OURS, YOURS, snapshot
from lockstep.launch.status import RankStatusDir
from lockstep.report.console import console, print_messages
from lockstep.runs.folder import RunFolder, locked

log = logging.getLogger("lockstep.slurm")

_LONGEST_PAUSE = 30.0  # seconds between two questions to SLURM


def enqueue(configs: Sequence[Config], top: Path) -> bool:
    """Submit the jobs that are neither done nor queued, from the run or the sweep in `top`. True if all have ended."""
    print_messages()
    launcher = configs[0].launcher
    assert isinstance(launcher, Slurm)
    queue = {} if launcher.dry_run else slurm.queue(open_jobs(Path(config.output_dir) for config in configs))
    if queue is None:
        raise UserError(f"squeue does not answer, so the jobs of {top} may still be queued. Try again once it does.")
    live = {config.output_dir: job for config in configs if (job := _job_of(config)) in queue}
    waiting = unfinished([config for config in configs if starts_ranks(config)])
    waiting = [config for config in waiting if config.output_dir not in live]
    for folder, job in live.items():
        log.info(f"{folder} is in the queue already, as job {job}.")
    if launcher.dry_run:
        console.print(_submission(configs[0], top)[0].script(len(waiting)), soft_wrap=True)
        return False
    if waiting:
        check_data_of(waiting)
        begun = [as_begun(config, binding_config(RunFolder(Path(config.output_dir)))) for config in waiting]
        submit(run_together, begun, top, _mark_queued)
    if launcher.wait:
        follow(configs)
    elif waiting or live:
        log.info(f"To see how it stands: lockstep report run={top}")
    return launcher.wait or not (waiting or live)


def _job_of(config: Config) -> str:
    return RunFolder(Path(config.output_dir)).summary().get("slurm_job", "")


def _submission(config: Config, top: Path) -> tuple[slurm.Submission, Path]:
    """Each submission has a snapshot of its own, since jobs of an earlier one may still be waiting."""
    code = top / SLURM_DIR / f"code-{len(list((top / SLURM_DIR).glob('code-*'))) + 1}"
    launcher = config.launcher.model_dump()
    if launcher["gpus"] is None and isinstance(config.accelerator, Cuda):
        launcher["gpus"] = config.accelerator.index + launcher["nproc"]
    return slurm.Submission(launcher, top / SLURM_DIR, code / OURS), code


def submit(work: Work, configs: Sequence[Config], top: Path, mark: Callable[[Config, str], None]) -> list[str]:
    """Queue `work` for each config, and give the jobs' ids. `mark(config, id)` is called before a job can start."""
    folders = [Path(config.output_dir) for config in configs]
    submission, code = _submission(configs[0], top)
    check_before_queueing(configs)
    for folder in folders:
        with locked(folder):  # a live run refuses
            pass
    new = not (top / SLURM_DIR).exists()
    try:
        imported = [Path(module["file"]) for module in project_modules(configs[0]).values()]
        snapshot(code, imported if any(_targets(config.plain()) for config in configs) else None)
        with submission.held(rank.under_slurm, [str((folder / SLURM_DIR).absolute()) for folder in folders]) as ids:
            for config, folder, job in zip(configs, folders, ids, strict=True):
                with locked(folder):
                    mark(config, job)
                    RankStatusDir(folder / SLURM_DIR).post(_order(work, config, code, top if folder != top else None))
    except UserError:
        shutil.rmtree(top / SLURM_DIR if new else code, ignore_errors=True)
        with suppress(OSError):
            top.rmdir()
        raise
    jobs, their = ("jobs", "Their") if len(ids) > 1 else ("job", "Its")
    log.info(f"Submitted {jobs} {' '.join(ids)}. {their} output goes to {top / SLURM_DIR}.")
    return ids


def check_before_queueing(configs: Sequence[Config]) -> None:
    """Read each data set and build each model here, so that no job waits for hours only to find a mistake."""
    from lockstep.experiments.builders.datasets import build_data
    from lockstep.experiments.builders.modules import model_spec
    from lockstep.experiments.builders.targets import import_target
    from lockstep.experiments.config.conflicts import check

    configs[0].logger.require()
    for config in {repr((config.data, config.model)): config for config in configs}.values():
        data = build_data(config)
        check(config, (list(data.input_shape), len(data.classes)))
        model_spec(config, data.info())()
    for group, section in (item for config in configs for item in config if isinstance(item[1], Target)):
        if section.target:
            import_target(group, section)


def _mark_queued(config: Config, job: str) -> None:
    folder = RunFolder(Path(config.output_dir))
    steps = folder.summary().get("steps", 0)
    folder.begin(config.plain(), {"status": "queued", "steps": steps, "slurm_job": job})


def _targets(values: dict[str, Any]) -> list[str]:
    return [key for key, section in values.items() if isinstance(section, dict) and section.get("_target_")]


def _order(work: Work, config: Config, code: Path, sweep: Path | None) -> dict[str, Any]:
    files = {}
    values = config.plain()
    for key in _targets(values):
        if file := values[key]["file"]:
            files[file] = str(shutil.copy(file, code.absolute() / f"{key}-{Path(file).name}"))
    return {
        "function": f"{work.__module__}.{work.__name__}",
        "configs": [values],
        "own_code": str((code / YOURS).absolute()),
        "files": files,
        "sweep": sweep and str(sweep),
    }


def follow(configs: Sequence[Config]) -> None:
    """Say how the jobs stand whenever that changes, until none is in the queue."""
    said = ""
    try:
        for pause in _pauses():
            queue = slurm.queue(filter(None, map(_job_of, configs)))
            if queue is None:
                time.sleep(pause)
                continue
            outcomes = Outcome.read_all([Path(config.output_dir) for config in configs], queue)
            if count_by_status(outcomes) != said:
                said = count_by_status(outcomes)
                log.info(said)
            if not any(_job_of(config) in queue for config in configs):
                return
            time.sleep(pause)
    except KeyboardInterrupt:
        log.info("The jobs go on. To end them, use scancel.")
        raise


def call_in_queue(work: Work, config: Config, result: Path) -> bool:
    """Queue work that is no training, and wait until it has written `result`. False for a dry run."""
    print_messages()
    launcher = config.launcher
    folder = Path(config.output_dir)
    assert isinstance(launcher, Slurm)
    if launcher.dry_run:
        console.print(_submission(config, folder)[0].script(1), soft_wrap=True)
        return False
    (job,) = submit(work, [config], folder, lambda *_: result.unlink(missing_ok=True))
    for pause in _pauses():
        if (queue := slurm.queue([job])) is not None and job not in queue:
            break
        time.sleep(pause)
    if not result.exists():
        failure = RankStatusDir(folder / SLURM_DIR).first_failure()
        raise failure.error() if failure else RankFailed(f"Job {job} was cancelled or killed.")
    return True


def _pauses() -> Iterator[float]:
    return (min(1 + asked / 20, _LONGEST_PAUSE) for asked in itertools.count())
