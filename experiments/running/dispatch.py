"""Running a job where its launcher says: in this process, or on ranks that a tool starts on this machine."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from experiments.config.zero_settings import zero_settings
from experiments.running.interruption import deferred_signals
from experiments.running.jobs import leave_pages, run_together
from experiments.running.resuming import is_done
from experiments.schema import Config
from experiments.schema.machine import Tool
from launch.mailbox import Mailbox
from launch.place import place
from launch.tools import run_ranks
from lockstep.errors import RankFailed, UserError, describe
from lockstep.report.console import print_messages
from lockstep.report.pages import PAGE
from lockstep.runs.files import append
from lockstep.runs.folder import RunFolder, is_vacant, locked

log = logging.getLogger("lockstep.launch")

Work = Callable[[Sequence[Config]], object]  # a function at the top of a module, which the first rank calls


def starts_ranks(config: Config) -> bool:
    """Whether the launcher has anything to do. In a process that is a rank already, it may only agree with that."""
    own, wanted = place(), config.launcher.ranks
    zero_settings(config, wanted or (own.size if own else 1))  # a conflict in the user's JSON shows before any start
    if own and wanted and (wanted != own.size or config.launcher.name == "slurm"):
        raise UserError(
            f"launcher={config.launcher.name} would start {wanted} ranks, and this is already one of {own.size}. "
            "Drop either launcher."
        )
    return bool(wanted and not own)


def run_job(configs: Sequence[Config]) -> bool:
    """Like `run_together`, under the job's launcher."""
    config, folder = configs[0], RunFolder(Path(configs[0].output_dir))
    if not starts_ranks(config) or is_done(config):
        return run_together(configs)
    existed = folder.path.exists()
    try:
        return on_ranks(run_together, config) and folder.summary().get("status") != "interrupted"
    except (RankFailed, UserError) as error:
        with suppress(UserError), locked(folder.path):  # unless the folder is another process's
            summary = folder.summary()
            if summary.get("status") == "running" or (isinstance(error, RankFailed) and summary.get("error")):
                append(folder.path / "train.log", f"{error}\n")
                folder.summarize(summary | {"status": "failed", "error": describe(error)})
                (folder.path / PAGE).unlink(missing_ok=True)
                leave_pages([config])
            elif not existed and is_vacant(folder.path):  # the first rank was ended before it could clear up
                shutil.rmtree(folder.path)
        raise


def on_ranks(work: Work, config: Config) -> bool:
    """Call `work` on the first of the ranks that the config's tool starts. False if a signal came."""
    launcher = config.launcher
    assert isinstance(launcher, Tool)
    print_messages()
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch, deferred_signals() as stopping:
        mailbox = Mailbox(Path(scratch))
        for restarts_left in reversed(range(launcher.max_restarts + 1)):
            mailbox.post({"function": f"{work.__module__}.{work.__name__}", "config": config.plain()})
            failure = run_ranks(launcher.name, launcher.nproc, "experiments.running.rank", mailbox, stopping)
            if failure is None:
                break
            if failure.mistake or stopping() or not restarts_left:
                raise failure.error()
            log.warning(f"{describe(failure.error())} Starting the ranks again.")
        return not stopping()
