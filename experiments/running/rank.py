"""What each rank runs when Lockstep has started it: the frozen order in its status folder. It composes nothing."""

import os
import sys
import threading
import traceback
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.running import ranks
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.schema import Config
from lockstep.launch import slurm
from lockstep.launch.dist_env import dist_env
from lockstep.launch.ranks import LIFELINE, RankStatusDir, heartbeat
from lockstep.runs.folder import RunFolder


def _work(status_dir: RankStatusDir) -> None:
    """Do this rank's part of the order. It raises only if it could not finish; the folder tells how the job went."""
    order = status_dir.order()
    own = dist_env()
    rank = own.rank if own else 0
    status_dir.arrive(rank)
    try:
        configs = [Config.model_validate(values) for values in order["configs"]]
        with heartbeat(status_dir, own, order["configs"][0]["launcher"]["timeout"]):
            ranks.lead_or_follow(lambda: resolve_name(order["function"])(configs))
    except Exception as error:
        mistake = isinstance(error, UserError)
        status_dir.fail(rank, mistake, str(error) if mistake else traceback.format_exc())
        raise
    finally:
        status_dir.leave(rank)


def under_tool() -> None:
    status_dir = RankStatusDir(Path(sys.argv[1]))

    def end_with_the_command() -> None:
        FileLock(status_dir.path / LIFELINE).acquire(poll_interval=0.25)
        os._exit(cli.FAILED)

    threading.Thread(target=end_with_the_command, daemon=True).start()
    errors = os.dup(2)
    os.dup2(1, 2)  # past the tool's log, so that a model's warnings are seen
    with deferred_signals():
        try:
            _work(status_dir)
        finally:
            os.dup2(errors, 2)


def under_slurm(path: str) -> None:
    order = RankStatusDir(Path(path)).order()

    def command() -> None:
        with deferred_signals():  # in place of submitit's handlers, which would not wait for a checkpoint
            from lockstep.modules.spec import COPIES

            COPIES.update(order["files"])
            _work(RankStatusDir(Path(path)))
            if (own := dist_env()) and own.rank:
                return
            if RunFolder(Path(order["configs"][0]["output_dir"])).summary().get("status") == "interrupted":
                slurm.requeue()
            elif order["sweep"]:
                resolve_name(order["after_job"])(Path(order["sweep"]))

    cli.run(command, Path(order["own_code"]))


if __name__ == "__main__":
    cli.run(under_tool)
