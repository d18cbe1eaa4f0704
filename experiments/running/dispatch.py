"""Running a job where its launcher says: in this process, or on ranks that a tool starts on this machine."""

import logging
import shutil
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from lockstep.core.errors import RankFailed, UserError, describe
from lockstep.core.files import append
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.jobs import leave_pages, run_together
from lockstep.experiments.running.resuming import is_done
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.machine import Fused, Tool
from lockstep.launch.dist_env import dist_env
from lockstep.launch.status import RankStatusDir
from lockstep.launch.tools import run_ranks
from lockstep.report.console import print_messages
from lockstep.runs.folder import PAGE, RunFolder, is_vacant, locked

log = logging.getLogger("lockstep.launch")

Work = Callable[[Sequence[Config]], object]  # a function at the top of a module, which the first rank calls


def starts_ranks(config: Config) -> bool:
    """Whether the launcher has anything to do. In a process that is a rank already, it may only agree with that."""
    own = dist_env()
    wanted = config.launcher.ranks
    zero_settings(config, wanted or (own.size if own else 1))  # a conflict in the user's JSON shows before any start
    if own and wanted and (wanted != own.size or config.launcher.name == "slurm"):
        raise UserError(
            f"launcher={config.launcher.name} would start {wanted} ranks, and this is already one of {own.size}. "
            "Drop either launcher."
        )
    return bool(wanted and not own)


def run_job(configs: Sequence[Config]) -> bool:
    """Like `run_together`, under the job's launcher."""
    if not starts_ranks(configs[0]) or all(map(is_done, configs)):
        return run_together(configs)
    folders = [RunFolder(Path(config.output_dir)) for config in configs]
    existed = [folder.path.exists() for folder in folders]
    try:
        ended = on_ranks(run_together, *configs)
        return ended and all(folder.summary().get("status") != "interrupted" for folder in folders)
    except (RankFailed, UserError) as error:
        for config, was_there in zip(configs, existed, strict=True):
            note_failure(config, error, was_there)
        raise


def tell_failure(error: Exception) -> str:
    """Print the error that is being handled, and give it in short."""
    log.warning(str(error) if isinstance(error, UserError | RankFailed) else traceback.format_exc())
    return describe(error)


def note_failure(config: Config, error: Exception, existed: bool) -> None:
    """In the folder of a job whose process could not do so itself."""
    folder = RunFolder(Path(config.output_dir))
    with suppress(UserError), locked(folder.path):  # unless the folder is another process's
        summary = folder.summary()
        if summary.get("status") == "running" or (isinstance(error, RankFailed) and summary.get("error")):
            append(folder.path / "train.log", f"{error}\n")
            folder.summarize(summary | {"status": "failed", "error": describe(error)})
            (folder.path / PAGE).unlink(missing_ok=True)
            leave_pages([config])
        elif not existed and is_vacant(folder.path):  # the first rank was ended before it could clear up
            shutil.rmtree(folder.path)


def on_ranks(work: Work, *configs: Config) -> bool:
    """Call `work` on the first of the ranks that the configs' tool starts. False if a signal came."""
    launcher = configs[0].launcher
    assert isinstance(launcher, Tool | Fused)
    assert launcher.ranks
    tool = "deepspeed" if launcher.name == "deepspeed" else "torchrun"
    order = {"function": f"{work.__module__}.{work.__name__}", "configs": [config.plain() for config in configs]}
    print_messages()
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch, deferred_signals() as stopping:
        status_dir = RankStatusDir(Path(scratch))
        for restarts_left in reversed(range(launcher.max_restarts + 1)):
            status_dir.post(order)
            failure = run_ranks(tool, launcher.ranks, "lockstep.experiments.running.rank", status_dir, stopping)
            if failure is None:
                break
            if failure.mistake or stopping() or not restarts_left:
                raise failure.error()
            log.warning(f"{describe(failure.error())} Starting the ranks again.")
        return not stopping()
